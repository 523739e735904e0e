#include "server/io/term.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "common/file.h"

#define PREFIX "term-"
#define TERM_PATH "%s/" PREFIX "%" PRIu64
#define REPLACEABLE_FILE "replaceable"

/* Moving the directory ends the term at once, whatever is in it. Returns 0 or an errno. */
static int take_away(const char *job_dir, uint64_t term)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH, job_dir, term), *aside = dsp_format("%s.ended", path);
    if (rename(path, aside) != 0)
        return errno == ENOENT || errno == ESTALE ? 0 : errno;
    dsp_directory_remove(aside);
    return 0;
}

/* Returns the latest term there, and takes away those before `first_kept`. If one of them cannot be taken
 * away, `*fault` gets the errno. */
static uint64_t scan(const char *job_dir, uint64_t first_kept, int *fault)
{
    uint64_t latest = 0;
    DIR *directory = opendir(job_dir);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        char *end = NULL;
        bool is_term = strncmp(entry->d_name, PREFIX, strlen(PREFIX)) == 0;
        uint64_t term = is_term ? strtoull(entry->d_name + strlen(PREFIX), &end, 10) : 0;
        if (term == 0 || *end)
            continue;
        latest = DSP_MAX(latest, term);
        if (term < first_kept && !*fault)
            *fault = take_away(job_dir, term);
    }
    if (directory)
        closedir(directory);
    return latest;
}

uint64_t dsp_term_latest(const char *job_dir)
{
    return scan(job_dir, 0, &(int){0});
}

char *dsp_term_root(const char *job_dir, uint64_t term)
{
    return dsp_format(TERM_PATH "/..", job_dir, term);
}

enum dsp_status dsp_term_allow_successor(const char *job_dir, uint64_t term, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH "/" REPLACEABLE_FILE, job_dir, term);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot write %s: %m", path);
    close(fd);
    return DSP_OK;
}

enum dsp_status dsp_term_forbid_successor(const char *job_dir, uint64_t term, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH "/" REPLACEABLE_FILE, job_dir, term);
    if (unlink(path) == 0)
        return DSP_OK;
    enum dsp_status code = errno == ENOENT || errno == ESTALE ? DSP_ERR_LOST : DSP_ERR_SYSTEM;
    return dsp_fail(err, code, "cannot remove %s: %m", path);
}

enum dsp_status dsp_term_end(const char *job_dir, uint64_t term, struct dsp_error *err)
{
    enum dsp_status status = dsp_term_forbid_successor(job_dir, term, err);
    if (status != DSP_ERR_LOST)
        return status;
    return dsp_fail(
        err, DSP_ERR_SYSTEM,
        "the job cannot be taken over: its head has the only copy of a shard, or is being replaced "
        "already; to give up that copy, make sure that the head is down, and remove %s/head.lock",
        job_dir);
}

/* A head that was slow may find its number free, because a later head has ended that term too. */
enum dsp_status dsp_term_begin(const char *job_dir, uint64_t term, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH, job_dir, term);
    bool is_made = mkdir(path, 0777) == 0;
    if (!is_made && errno != EEXIST)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot create the directory %s: %m", path);
    if (is_made && dsp_term_allow_successor(job_dir, term, err) != DSP_OK && dsp_term_latest(job_dir) == term)
        return dsp_error_code(err);
    int fault = 0;
    if (is_made && scan(job_dir, term, &fault) == term) {
        if (fault)
            return dsp_fail(err, DSP_ERR_SYSTEM, "cannot rename an earlier term's directory in %s: %s",
                            job_dir, strerror(fault));
        dsp_directory_sync_entry(path);
        return DSP_OK;
    }
    if (is_made)
        dsp_directory_remove(path);
    return dsp_fail(err, DSP_ERR_SYSTEM, "another dsparamd has just become the head of the job in %s",
                    job_dir);
}

void dsp_term_show_life(const char *job_dir, uint64_t term)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH, job_dir, term);
    utimensat(AT_FDCWD, path, NULL, 0);
}

uint64_t dsp_term_last_sign(const char *job_dir, uint64_t term)
{
    DSP_AUTOFREE char *path = dsp_format(TERM_PATH, job_dir, term);
    struct stat found;
    dsp_directory_revalidate(path);
    return stat(path, &found) == 0
               ? (uint64_t)found.st_mtim.tv_sec * 1000000000 + (uint64_t)found.st_mtim.tv_nsec
               : 0;
}
