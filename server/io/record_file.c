#include "server/io/record_file.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>

#include "common/file.h"
#include "common/log.h"

#define SYNC_EVERY_BYTES (1 << 20)

/* Replaces any descriptor that the file has. Returns 0 or an errno, as the next function does. */
static int reopen(struct dsp_record_file *f)
{
    DSP_AUTOFREE char *path = dsp_strdup(f->path);
    int fd;
    if (dsp_directory_make(dirname(path), &(struct dsp_error){0}) != DSP_OK ||
        (fd = open(f->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return errno;
    if (f->fd >= 0)
        close(f->fd);
    f->fd = fd;
    return 0;
}

static int open_file(struct dsp_record_file *f)
{
    if (f->fd >= 0)
        return 0;
    int fault = reopen(f);
    off_t end = fault ? 0 : lseek(f->fd, 0, SEEK_END);
    f->base = DSP_MAX(end, 0);
    return fault;
}

/* Someone else may have cut the file short, as logrotate does. The tail then follows what is left. */
static void notice_truncation(struct dsp_record_file *f)
{
    struct stat file;
    if (f->fd >= 0 && fstat(f->fd, &file) == 0 && S_ISREG(file.st_mode) &&
        file.st_size < f->base + (off_t)f->written) {
        f->base = DSP_MIN(f->base, file.st_size);
        f->written = 0;
    }
}

enum dsp_status dsp_record_file_open(struct dsp_record_file *f, struct dsp_error *err)
{
    f->fault = open_file(f);
    return dsp_record_file_check(f, err);
}

enum dsp_status dsp_record_file_check(const struct dsp_record_file *f, struct dsp_error *err)
{
    return f->fault ? dsp_fail(err, DSP_ERR_SYSTEM, "cannot write %s: %s", f->path, strerror(f->fault))
                    : DSP_OK;
}

/* Writing. */

/* Removes whatever follows the records that are written. Returns 0 or an errno; a pipe has nothing to cut. */
static int cut(const struct dsp_record_file *f)
{
    return ftruncate(f->fd, f->base + (off_t)f->written) == 0 || errno == EINVAL ? 0 : errno;
}

/* A failure may have cost what was written before it, so the next try writes all of the tail again. It does
 * so through a new descriptor, since NFS may have made the old one stale. */
static int write_tail(struct dsp_record_file *f)
{
    int fault = f->fault && f->fd >= 0 ? reopen(f) : open_file(f);
    notice_truncation(f);
    if (fault || (f->fault && (fault = cut(f))))
        return fault;
    size_t from = f->fault ? 0 : f->written;
    lseek(f->fd, f->base + (off_t)from, SEEK_SET);
    if ((fault = dsp_write_all(f->fd, f->tail + from, f->size - from)))
        cut(f);
    else
        f->written = f->size;
    return fault;
}

/* A head that has been replaced still has its descriptor, but no longer the way to the directory (term.h).
 * Its records must not count as safe. */
void dsp_record_file_sync(struct dsp_record_file *f)
{
    if ((f->fd < 0 && f->size == 0) || (f->fault = write_tail(f)))
        return;
    DSP_AUTOFREE char *path = dsp_strdup(f->path);
    if ((fsync(f->fd) != 0 && errno != EINVAL) || access(dirname(path), F_OK) != 0) {
        f->fault = errno;
        return;
    }
    f->base += (off_t)f->size;
    f->size = f->written = 0;
}

void dsp_record_file_append(struct dsp_record_file *f, const void *bytes, size_t size)
{
    f->tail = dsp_reserve(f->tail, &f->capacity, f->size + size, 1);
    memcpy(f->tail + f->size, bytes, size);
    f->size += size;
    if (!f->fault && f->size < SYNC_EVERY_BYTES)
        f->fault = write_tail(f);
    else if (!f->fault)
        dsp_record_file_sync(f);
}

void dsp_record_file_append_line(struct dsp_record_file *f, char *text)
{
    DSP_AUTOFREE char *line = dsp_format("%s\n", text);
    free(text);
    dsp_record_file_append(f, line, strlen(line));
}

/* Rewinding. */

/* Returns the size of the whole lines up to `step` among the first `limit` bytes, and adds to `*count` those
 * that are of that step. It leaves a copy of the last in `*last`. A line with zeros in it, which a write that
 * was lost leaves, is not whole. It closes the stream. */
static size_t measure(FILE *lines, size_t limit, uint64_t step, size_t *count, char **last)
{
    static const char start[] = "{\"step\":";
    DSP_AUTOFREE char *line = NULL;
    size_t capacity = 0, total = 0;
    for (ssize_t size; total < limit && (size = getline(&line, &capacity, lines)) > 0;
         total += (size_t)size) {
        uint64_t number =
            strncmp(line, start, strlen(start)) == 0 ? strtoull(line + strlen(start), NULL, 10) : 0;
        if (number > step || !strchr(line, '\n'))
            break;
        *count += number == step;
        free(*last);
        *last = dsp_strdup(line);
    }
    fclose(lines);
    return total;
}

size_t dsp_record_file_rewind(struct dsp_record_file *f, uint64_t step)
{
    size_t count = 0;
    free(f->last_kept);
    f->last_kept = NULL;
    notice_truncation(f);
    if (access(f->path, F_OK) == 0) {
        FILE *file = open_file(f) == 0 ? fopen(f->path, "re") : NULL;
        if (!file)
            dsp_warn("cannot rewind %s, so some steps may be in it twice: %m", f->path);
        off_t kept = file ? (off_t)measure(file, (size_t)f->base, step, &count, &f->last_kept) : f->base;
        f->size = kept < f->base ? 0 : f->size;
        f->base = kept;
    }
    /* A head that has been replaced has read nothing, so it must not add to the file that it has open. */
    if (f->fd >= 0 && access(f->path, F_OK) != 0)
        f->fault = errno;
    FILE *tail = f->size > 0 ? fmemopen(f->tail, f->size, "r") : NULL;
    f->size = tail ? measure(tail, f->size, step, &count, &f->last_kept) : 0;
    f->written = DSP_MIN(f->written, f->size);
    if (f->fd < 0 && f->size == 0)
        f->fault = 0;
    else if (!f->fault)
        f->fault = cut(f);
    return count;
}

void dsp_record_file_close(struct dsp_record_file *f)
{
    if (f->fd >= 0)
        close(f->fd);
    free(f->path);
    free(f->tail);
    free(f->last_kept);
}
