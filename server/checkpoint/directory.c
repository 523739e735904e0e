#include "server/checkpoint/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "server/checkpoint/user_state_file.h"

#define DRAFT "draft"
#define MANIFEST_FILE "manifest.json"
#define STATES_FILE "workers.safetensors"
#define SUMS_FILE "B2SUMS" /* As b2sum writes it, so that `b2sum -c` can check a copy. */
#define MANIFEST_LIMIT (256 << 20)
#define READ_SIZE (1 << 20)

static const char *const summed_files[] = {MANIFEST_FILE, DSP_VECTORS_FILE, STATES_FILE};

static char *step_path(const char *root, uint64_t step)
{
    return dsp_format("%s/step-%" PRIu64, root, step);
}

char *dsp_checkpoint_dir_vectors_path(const char *root, uint64_t step)
{
    return dsp_format("%s/step-%" PRIu64 "/" DSP_VECTORS_FILE, root, step);
}

char *dsp_checkpoint_dir_draft_vectors_path(const char *root)
{
    return dsp_format("%s/" DRAFT "/" DSP_VECTORS_FILE, root);
}

/* Listing. */

static int newest_first(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a < b) - (a > b);
}

/* Release the result with free(). */
static uint64_t *list_steps(const char *root, size_t *count)
{
    size_t capacity = 0;
    uint64_t *steps = dsp_reserve(NULL, &capacity, 1, sizeof *steps);
    *count = 0;
    DIR *directory = opendir(root);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        char canonical[32];
        uint64_t step = strncmp(entry->d_name, "step-", 5) == 0 ? strtoull(entry->d_name + 5, NULL, 10) : 0;
        snprintf(canonical, sizeof canonical, "step-%" PRIu64, step);
        if (strcmp(canonical, entry->d_name) == 0) {
            steps = dsp_reserve(steps, &capacity, *count + 1, sizeof *steps);
            steps[(*count)++] = step;
        }
    }
    if (directory)
        closedir(directory);
    qsort(steps, *count, sizeof *steps, newest_first);
    return steps;
}

bool dsp_checkpoint_dir_is_empty(const char *root)
{
    size_t count;
    free(list_steps(root, &count));
    return count == 0;
}

/* Checksums. */

/* Only a missing file is damage. A denied or failed read may pass, and is no reason to go back. */
static enum dsp_status refuse_unreadable(const char *name, int fault, struct dsp_error *err)
{
    enum dsp_status code = DSP_ERR_SYSTEM;
    if (fault == ENOENT)
        code = DSP_ERR_INPUT;
    return dsp_fail(err, code, "cannot read %s: %s", name, strerror(fault));
}

static enum dsp_status sum_file(const char *directory, const char *name, char **line, struct dsp_error *err)
{
    char *path = dsp_format("%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    if (fd < 0)
        return refuse_unreadable(name, errno, err);

    crypto_generichash_state state;
    uint8_t *buffer = dsp_alloc(READ_SIZE, 1), sum[crypto_generichash_BYTES_MAX];
    ssize_t got;
    crypto_generichash_init(&state, NULL, 0, sizeof sum);
    while ((got = TEMP_FAILURE_RETRY(read(fd, buffer, READ_SIZE))) > 0)
        crypto_generichash_update(&state, buffer, (size_t)got);
    int fault = got < 0 ? errno : 0;
    crypto_generichash_final(&state, sum, sizeof sum);
    free(buffer);
    close(fd);
    if (fault)
        return refuse_unreadable(name, fault, err);

    char hex[2 * sizeof sum + 1];
    *line = dsp_format("%s  %s\n", sodium_bin2hex(hex, sizeof hex, sum, sizeof sum), name);
    return DSP_OK;
}

static enum dsp_status write_in(const char *directory, const char *name, const char *text,
                                struct dsp_error *err)
{
    char *path = dsp_format("%s/%s", directory, name);
    enum dsp_status status = dsp_file_write(path, 0666, text, err);
    free(path);
    return status;
}

static enum dsp_status read_in(const char *directory, const char *name, char **text, struct dsp_error *err)
{
    char *path = dsp_format("%s/%s", directory, name);
    enum dsp_status status = access(path, R_OK) != 0 ? refuse_unreadable(name, errno, err)
                                                     : dsp_file_read(path, MANIFEST_LIMIT, text, NULL, err);
    free(path);
    return status;
}

static enum dsp_status write_sums(const char *directory, struct dsp_error *err)
{
    char sums[1024] = "";
    for (size_t i = 0; i < DSP_COUNT_OF(summed_files); i++) {
        char *line;
        DSP_TRY(sum_file(directory, summed_files[i], &line, err));
        snprintf(sums + strlen(sums), sizeof sums - strlen(sums), "%s", line);
        free(line);
    }
    return write_in(directory, SUMS_FILE, sums, err);
}

static enum dsp_status check_sum(const char *directory, const char *name, const char *sums,
                                 struct dsp_error *err)
{
    char *line = NULL;
    DSP_TRY(sum_file(directory, name, &line, err));
    bool listed = line && strstr(sums, line);
    free(line);
    return listed ? DSP_OK : dsp_fail(err, DSP_ERR_INPUT, "%s does not have its checksum", name);
}

/* Writing. */

void dsp_checkpoint_dir_discard(const char *root)
{
    char *path = dsp_format("%s/" DRAFT, root);
    DIR *directory = opendir(path);
    for (const struct dirent *entry; directory && (entry = readdir(directory));)
        unlinkat(dirfd(directory), entry->d_name, 0);
    if (directory)
        closedir(directory);
    rmdir(path);
    free(path);
}

/* It becomes the draft first, so that no half of it is ever seen under its name. */
void dsp_checkpoint_dir_remove(const char *root, uint64_t step)
{
    char *path = step_path(root, step), *draft = dsp_format("%s/" DRAFT, root);
    if (rename(path, draft) == 0)
        dsp_checkpoint_dir_discard(root);
    free(draft);
    free(path);
}

enum dsp_status dsp_checkpoint_dir_begin(const char *root, struct dsp_error *err)
{
    dsp_checkpoint_dir_discard(root);
    char *draft = dsp_format("%s/" DRAFT, root);
    enum dsp_status status = dsp_directory_make(draft, err);
    dsp_directory_sync_entry(root);
    free(draft);
    return status;
}

static enum dsp_status seal(const char *draft, const char *path, const char *manifest, struct dsp_error *err)
{
    DSP_TRY(write_in(draft, MANIFEST_FILE, manifest, err));
    DSP_TRY(write_sums(draft, err));
    if (rename(draft, path) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make %s: %m", path);
    dsp_directory_sync_entry(path);
    return DSP_OK;
}

enum dsp_status dsp_checkpoint_dir_commit(const char *root, const struct dsp_checkpoint *c, size_t keep,
                                          struct dsp_error *err)
{
    char *draft = dsp_format("%s/" DRAFT, root), *path = step_path(root, c->position.step);
    char *manifest = dsp_checkpoint_encode(c);
    char *states = dsp_format("%s/" STATES_FILE, draft);
    enum dsp_status status = dsp_user_states_write(&c->states, states, err);
    if (status == DSP_OK)
        status = seal(draft, path, manifest, err);
    free(states);
    free(manifest);
    free(path);
    free(draft);
    DSP_TRY(status);

    size_t count;
    uint64_t *steps = list_steps(root, &count);
    for (size_t i = keep; i < count; i++)
        dsp_checkpoint_dir_remove(root, steps[i]);
    free(steps);
    return DSP_OK;
}

/* Reading. */

static enum dsp_status read_rest(const char *directory, const char *sums, struct dsp_checkpoint *out,
                                 struct dsp_error *err)
{
    DSP_TRY(check_sum(directory, DSP_VECTORS_FILE, sums, err));
    DSP_TRY(check_sum(directory, STATES_FILE, sums, err));
    char *path = dsp_format("%s/" STATES_FILE, directory);
    enum dsp_status status = dsp_user_states_read(&out->states, path, err);
    free(path);
    return status;
}

/* The manifest goes first, because a later format may have other files. */
static enum dsp_status read_checked(const char *directory, const char *sums, struct dsp_checkpoint *out,
                                    struct dsp_error *err)
{
    char *text;
    DSP_TRY(check_sum(directory, MANIFEST_FILE, sums, err));
    DSP_TRY(read_in(directory, MANIFEST_FILE, &text, err));
    enum dsp_status status = dsp_checkpoint_decode(out, text, err);
    free(text);
    if (status == DSP_OK && (status = read_rest(directory, sums, out, err)) != DSP_OK)
        dsp_checkpoint_free(out);
    return status;
}

static enum dsp_status read_step(const char *root, uint64_t step, struct dsp_checkpoint *out,
                                 struct dsp_error *err)
{
    char *directory = step_path(root, step), *sums = NULL;
    enum dsp_status status = read_in(directory, SUMS_FILE, &sums, err);
    if (status == DSP_OK)
        status = read_checked(directory, sums, out, err);
    if (status == DSP_OK && out->position.step != step) {
        status = dsp_fail(err, DSP_ERR_INPUT, "it holds step %" PRIu64, out->position.step);
        dsp_checkpoint_free(out);
    }
    if (status != DSP_OK)
        dsp_error_prefix(err, "the checkpoint %s %s", directory,
                         status == DSP_ERR_INPUT ? "is damaged" : "cannot be used");
    free(sums);
    free(directory);
    return status;
}

static void set_aside(const char *root, uint64_t step)
{
    char *path = step_path(root, step), *aside = dsp_format("%s.damaged-XXXXXX", path);
    if (!mkdtemp(aside) || rename(path, aside) != 0)
        dsp_warn("cannot set %s aside: %m", path);
    free(aside);
    free(path);
}

enum dsp_status dsp_checkpoint_dir_find(const char *root, struct dsp_checkpoint *out, struct dsp_error *err)
{
    size_t count, tried = 0;
    uint64_t *steps = list_steps(root, &count);
    enum dsp_status status = dsp_fail(err, DSP_ERR_INPUT, "%s holds no checkpoint", root);
    while (status == DSP_ERR_INPUT && tried < count) {
        if (tried > 0)
            dsp_warn("%s; trying the one before", err->text);
        status = read_step(root, steps[tried++], out, err);
    }
    for (size_t i = 0; status == DSP_OK && i + 1 < tried; i++)
        set_aside(root, steps[i]);
    free(steps);
    return status == DSP_ERR_INPUT ? dsp_fail(err, DSP_ERR_SYSTEM, "%s; there is none before it", err->text)
                                   : status;
}
