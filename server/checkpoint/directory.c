#include "server/checkpoint/directory.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <sodium.h>

#include "common/file.h"
#include "common/log.h"
#include "server/checkpoint/user_state_file.h"

#define STATES_FILE "workers.safetensors"
#define SUMS_FILE "B2SUMS" /* As b2sum writes it, so that `b2sum -c` can check a copy. */
#define READ_SIZE (1 << 20)
#define WRITE_BACK_SIZE (32 << 20)

char *dsp_checkpoint_dir_path(const char *root, uint64_t step)
{
    return dsp_format("%s/step-%" PRIu64, root, step);
}

char *dsp_checkpoint_dir_vectors_path(const char *root, uint64_t step)
{
    return dsp_format("%s/step-%" PRIu64 "/" DSP_VECTORS_FILE, root, step);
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
        uint64_t step = strncmp(entry->d_name, "step-", 5) == 0 ? strtoull(entry->d_name + 5, NULL, 10) : 0;
        DSP_AUTOFREE char *canonical = dsp_format("step-%" PRIu64, step);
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

/* Reports errno. Only a missing file counts as damage: a denied or failed read may succeed later, so it is no
 * reason to go back to an older checkpoint. */
static enum dsp_status refuse_unreadable(const char *name, struct dsp_error *err)
{
    enum dsp_status code = errno == ENOENT ? DSP_ERR_INPUT : DSP_ERR_SYSTEM;
    return dsp_fail(err, code, "cannot read %s: %m", name);
}

/* Gives the file's line for SUMS_FILE. Release it with free(). `queue` is told of the progress, or is NULL.
 */
static enum dsp_status sum_file(const char *directory, const char *name, struct dsp_work_queue *queue,
                                char **line, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return refuse_unreadable(name, err);

    crypto_generichash_state state;
    uint8_t sum[crypto_generichash_BYTES_MAX];
    DSP_AUTOFREE uint8_t *buffer = dsp_alloc(READ_SIZE, 1);
    ssize_t got;
    crypto_generichash_init(&state, NULL, 0, sizeof sum);
    while ((got = TEMP_FAILURE_RETRY(read(fd, buffer, READ_SIZE))) > 0) {
        crypto_generichash_update(&state, buffer, (size_t)got);
        dsp_work_queue_note_progress(queue);
    }
    enum dsp_status status = got < 0 ? refuse_unreadable(name, err) : DSP_OK;
    close(fd);
    DSP_TRY(status);

    char hex[2 * sizeof sum + 1];
    crypto_generichash_final(&state, sum, sizeof sum);
    *line = dsp_format("%s  %s\n", sodium_bin2hex(hex, sizeof hex, sum, sizeof sum), name);
    return DSP_OK;
}

static enum dsp_status write_in(const char *directory, const char *name, const char *text,
                                struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    return dsp_file_write(path, 0666, text, err);
}

static enum dsp_status read_in(const char *directory, const char *name, char **text, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    if (access(path, R_OK) != 0)
        return refuse_unreadable(name, err);
    return dsp_file_read(path, DSP_MANIFEST_LIMIT, text, NULL, err);
}

static enum dsp_status write_sums(const char *directory, const char *of_vectors, struct dsp_work_queue *queue,
                                  struct dsp_error *err)
{
    DSP_AUTOFREE char *of_manifest = NULL, *of_states = NULL;
    DSP_TRY(sum_file(directory, DSP_MANIFEST_FILE, queue, &of_manifest, err));
    DSP_TRY(sum_file(directory, STATES_FILE, queue, &of_states, err));
    DSP_AUTOFREE char *sums = dsp_format("%s%s%s", of_manifest, of_vectors, of_states);
    return write_in(directory, SUMS_FILE, sums, err);
}

static enum dsp_status check_sum(const char *directory, const char *name, const char *sums,
                                 struct dsp_work_queue *queue, struct dsp_error *err)
{
    DSP_AUTOFREE char *line = NULL;
    DSP_TRY(sum_file(directory, name, queue, &line, err));
    DSP_ASSERT(sums && line);
    return strstr(sums, line) ? DSP_OK : dsp_fail(err, DSP_ERR_INPUT, "%s does not have its checksum", name);
}

/* Writing. */

void dsp_checkpoint_dir_discard(const char *root)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_DRAFT_DIR, root);
    dsp_directory_remove(path);
}

/* The checkpoint is first renamed to the draft, so that a half-removed one is never seen under its name. */
void dsp_checkpoint_dir_remove(const char *root, uint64_t step)
{
    DSP_AUTOFREE char *path = dsp_checkpoint_dir_path(root, step);
    DSP_AUTOFREE char *draft = dsp_format("%s/" DSP_DRAFT_DIR, root);
    if (rename(path, draft) == 0)
        dsp_checkpoint_dir_discard(root);
}

enum dsp_status dsp_checkpoint_dir_begin(const char *root, struct dsp_error *err)
{
    dsp_checkpoint_dir_discard(root);
    DSP_AUTOFREE char *draft = dsp_format("%s/" DSP_DRAFT_DIR, root);
    enum dsp_status status = dsp_directory_make(draft, err);
    dsp_directory_sync_entry(root);
    return status;
}

/* One fsync() of a large file can take longer than a disk that hangs is waited for. So most of the work is
 * done in parts. A failure is kept here, since the kernel reports each only once. */
enum dsp_status dsp_checkpoint_dir_seal(struct dsp_safetensors_writer *vectors, struct dsp_work_queue *queue,
                                        char **checksum, struct dsp_error *err)
{
    struct dsp_draft *file = &vectors->draft;
    DSP_AUTOFREE char *path = dsp_strdup(file->path);
    off_t size = lseek(file->fd, 0, SEEK_CUR);
    for (off_t at = 0; at + WRITE_BACK_SIZE < size && !file->fault; at += WRITE_BACK_SIZE) {
        unsigned flags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
        if (sync_file_range(file->fd, at, WRITE_BACK_SIZE, flags) != 0 && errno != ENOSYS && errno != EINVAL)
            file->fault = errno;
        dsp_work_queue_note_progress(queue);
    }
    DSP_TRY(dsp_safetensors_publish(vectors, err));
    const char *name = strrchr(path, '/') + 1;
    return sum_file(dirname(path), name, queue, checksum, err);
}

/* It is a worker that has written a training state, and a bad one must not displace a good checkpoint. */
static enum dsp_status check_training_state(const char *draft, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_VECTORS_FILE, draft);
    DSP_SCOPED(dsp_safetensors_close) struct dsp_safetensors file = {0};
    if (dsp_safetensors_open(&file, path, err) != DSP_OK)
        return dsp_wrap(err, "the training state that a worker gave is not a whole safetensors file");
    return DSP_OK;
}

enum dsp_status dsp_checkpoint_dir_commit(const char *root, const struct dsp_checkpoint *c,
                                          const char *checksums, struct dsp_work_queue *queue,
                                          struct dsp_error *err)
{
    DSP_AUTOFREE char *draft = dsp_format("%s/" DSP_DRAFT_DIR, root);
    DSP_AUTOFREE char *states = dsp_format("%s/" STATES_FILE, draft);
    DSP_AUTOFREE char *manifest = dsp_checkpoint_encode(c);
    if (c->spec->manifest->update_on_workers)
        DSP_TRY(check_training_state(draft, err));
    DSP_TRY(dsp_user_states_write(&c->states, states, err));
    DSP_TRY(write_in(draft, DSP_MANIFEST_FILE, manifest, err));
    DSP_TRY(write_sums(draft, checksums, queue, err));

    DSP_AUTOFREE char *path = dsp_checkpoint_dir_path(root, c->position.step);
    if (rename(draft, path) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make %s: %m", path);
    dsp_directory_sync_entry(path);
    return DSP_OK;
}

void dsp_checkpoint_dir_prune(const char *root, size_t keep)
{
    size_t count;
    DSP_AUTOFREE uint64_t *steps = list_steps(root, &count);
    for (size_t i = keep; i < count; i++)
        dsp_checkpoint_dir_remove(root, steps[i]);
}

/* Reading. */

/* The manifest goes first, because a later format may have other files. A failure may leave `out` partly
 * filled. */
static enum dsp_status read_files(const char *directory, uint64_t step, bool checks_vectors,
                                  struct dsp_work_queue *queue, struct dsp_checkpoint *out,
                                  struct dsp_error *err)
{
    DSP_AUTOFREE char *sums = NULL;
    DSP_AUTOFREE char *manifest = NULL;
    DSP_TRY(read_in(directory, SUMS_FILE, &sums, err));
    DSP_TRY(check_sum(directory, DSP_MANIFEST_FILE, sums, queue, err));
    DSP_TRY(read_in(directory, DSP_MANIFEST_FILE, &manifest, err));
    DSP_TRY(dsp_checkpoint_decode(out, manifest, err));

    DSP_AUTOFREE char *states = dsp_format("%s/" STATES_FILE, directory);
    for (size_t part = 0; checks_vectors && part < out->cut.shard_count; part++)
        DSP_TRY(check_sum(directory, dsp_part_name(part, out->cut.shard_count).text, sums, queue, err));
    DSP_TRY(check_sum(directory, STATES_FILE, sums, queue, err));
    DSP_TRY(dsp_user_states_read(&out->states, states, err));
    if (out->position.step != step)
        return dsp_fail(err, DSP_ERR_INPUT, "it holds step %" PRIu64, out->position.step);
    return DSP_OK;
}

static enum dsp_status read_step(const char *root, uint64_t step, bool checks_vectors,
                                 struct dsp_work_queue *queue, struct dsp_checkpoint *out,
                                 struct dsp_error *err)
{
    DSP_AUTOFREE char *directory = dsp_checkpoint_dir_path(root, step);
    *out = (struct dsp_checkpoint){0};
    if (read_files(directory, step, checks_vectors, queue, out, err) == DSP_OK)
        return DSP_OK;
    dsp_checkpoint_free(out);
    return dsp_wrap(err, "the checkpoint %s %s", directory,
                    err->code == DSP_ERR_INPUT ? "is damaged" : "cannot be used");
}

static void set_aside(const char *root, uint64_t step)
{
    DSP_AUTOFREE char *path = dsp_checkpoint_dir_path(root, step);
    DSP_AUTOFREE char *aside = dsp_format("%s.damaged-XXXXXX", path);
    if (!mkdtemp(aside) || rename(path, aside) != 0)
        dsp_warn("cannot set %s aside: %m", path);
}

enum dsp_status dsp_checkpoint_dir_find(const char *root, struct dsp_work_queue *queue,
                                        struct dsp_checkpoint *out, struct dsp_error *err)
{
    size_t count, tried = 0;
    DSP_AUTOFREE uint64_t *steps = list_steps(root, &count);
    enum dsp_status status = dsp_fail(err, DSP_ERR_INPUT, "%s holds no checkpoint", root);
    while (status == DSP_ERR_INPUT && tried < count) {
        if (tried > 0)
            dsp_warn("%s; trying the one before", err->text);
        status = read_step(root, steps[tried++], true, queue, out, err);
    }
    for (size_t i = 0; status == DSP_OK && i + 1 < tried; i++)
        set_aside(root, steps[i]);
    return status == DSP_ERR_INPUT ? dsp_fail(err, DSP_ERR_SYSTEM, "%s; there is none before it", err->text)
                                   : status;
}

enum dsp_status dsp_checkpoint_dir_peek(const char *root, struct dsp_checkpoint *out, struct dsp_error *err)
{
    size_t count;
    DSP_AUTOFREE uint64_t *steps = list_steps(root, &count);
    if (count > 0 && read_step(root, steps[0], false, NULL, out, &(struct dsp_error){0}) == DSP_OK)
        return DSP_OK;
    return dsp_checkpoint_dir_find(root, NULL, out, err);
}
