#include "common/file.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <link.h>
#include <sys/stat.h>

enum dsp_status dsp_file_read(const char *path, size_t limit, char **text, size_t *size,
                              struct dsp_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", path);

    char *bytes = NULL;
    size_t used = 0, capacity = 0;
    ssize_t got;
    do {
        bytes = dsp_reserve(bytes, &capacity, used + 4096, 1);
        got = TEMP_FAILURE_RETRY(read(fd, bytes + used, capacity - used - 1));
        used += got > 0 ? (size_t)got : 0;
    } while (got > 0 && used <= limit);
    int fault = errno;
    close(fd);

    if (got != 0) {
        free(bytes);
        if (got < 0)
            return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %s", path, strerror(fault));
        return dsp_fail(err, DSP_ERR_INPUT, "%s is larger than the limit of %zu bytes", path, limit);
    }
    bytes[used] = '\0';
    *text = bytes;
    if (size)
        *size = used;
    return DSP_OK;
}

int dsp_write_all(int fd, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, (const char *)bytes + done, size - done));
        if (written < 0)
            return errno;
        done += (size_t)written;
    }
    return 0;
}

enum dsp_status dsp_draft_open(struct dsp_draft *d, const char *path, mode_t mode, struct dsp_error *err)
{
    DSP_AUTOFREE char *temporary = dsp_format("%s.tmp", path);
    unlink(temporary); /* A leftover would keep its old mode. */
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot write %s: %m", path);
    *d = (struct dsp_draft){.path = dsp_strdup(path), .temporary = dsp_strdup(temporary), .fd = fd};
    return DSP_OK;
}

void dsp_draft_write(struct dsp_draft *d, const void *bytes, size_t size)
{
    if (!d->fault)
        d->fault = dsp_write_all(d->fd, bytes, size);
}

/* Failures are ignored, because some file systems cannot sync a directory. */
void dsp_directory_sync_entry(const char *path)
{
    DSP_AUTOFREE char *copy = dsp_strdup(path);
    int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

enum dsp_status dsp_draft_publish(struct dsp_draft *d, struct dsp_error *err)
{
    if (!d->fault && (fsync(d->fd) != 0 || rename(d->temporary, d->path) != 0))
        d->fault = errno;
    enum dsp_status status = DSP_OK;
    if (d->fault)
        status = dsp_fail(err, DSP_ERR_SYSTEM, "cannot write %s: %s", d->path, strerror(d->fault));
    else
        dsp_directory_sync_entry(d->path);
    dsp_draft_discard(d);
    return status;
}

void dsp_draft_discard(struct dsp_draft *d)
{
    close(d->fd);
    unlink(d->temporary);
    free(d->temporary);
    free(d->path);
}

enum dsp_status dsp_file_write(const char *path, mode_t mode, const char *text, struct dsp_error *err)
{
    struct dsp_draft draft;
    DSP_TRY(dsp_draft_open(&draft, path, mode, err));
    dsp_draft_write(&draft, text, strlen(text));
    return dsp_draft_publish(&draft, err);
}

enum dsp_status dsp_directory_make(const char *path, struct dsp_error *err)
{
    DSP_AUTOFREE char *prefix = dsp_strdup(path);
    int cause = ENOENT; /* Of a parent's being missing. */
    for (char *slash = strchr(prefix, '/'); slash; slash = strchr(slash + 1, '/')) {
        if (strncmp(slash, "/../", 4) == 0 || strcmp(slash, "/..") == 0)
            continue;
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && errno != EEXIST && errno != ENOENT)
            cause = errno; /* A failure that matters makes the last mkdir() fail too. */
        *slash = '/';
    }
    if (mkdir(path, 0777) == 0 || errno == EEXIST)
        return DSP_OK;
    cause = errno == ENOENT ? cause : errno;
    dsp_error_set(err, DSP_ERR_SYSTEM, "cannot create the directory %s: %s", path, strerror(cause));
    errno = cause;
    return DSP_ERR_SYSTEM;
}

static int remove_entry(const char *path, const struct stat *found, int kind, struct FTW *place)
{
    (void)found, (void)kind, (void)place;
    remove(path);
    return 0;
}

void dsp_directory_remove(const char *path)
{
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* An NFS client remembers which names a directory has and lacks until it sees the directory's mtime change,
 * and caches that for up to a minute. Opening the directory makes it ask the server. The directory's own name
 * may be remembered as missing too. */
enum dsp_status dsp_directory_check(const char *path, struct dsp_error *err)
{
    DSP_AUTOFREE char *inside = dsp_format("%s/.", path);
    return path[0] && access(inside, X_OK) == 0 ? DSP_OK
                                                : dsp_fail(err, DSP_ERR_INPUT, "cannot look in '%s': %s",
                                                           path, strerror(path[0] ? errno : ENOENT));
}

void dsp_directory_revalidate(const char *directory)
{
    int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        close(fd);
    } else if (errno == ENOENT) {
        DSP_AUTOFREE char *copy = dsp_strdup(directory);
        const char *parent = dirname(copy);
        if (strcmp(parent, directory) != 0)
            dsp_directory_revalidate(parent);
    }
}

bool dsp_error_is_no_room(const struct dsp_error *err)
{
    return err->code == DSP_ERR_SYSTEM &&
           (strstr(err->text, strerror(ENOSPC)) || strstr(err->text, strerror(EDQUOT)));
}

char *dsp_directory_of(const char *file)
{
    char *path = realpath(file, NULL);
    char *slash = path ? strrchr(path, '/') : NULL;
    if (slash)
        *slash = '\0';
    return path;
}

char *dsp_directory_of_library(void)
{
    static const char here;
    Dl_info about;
    struct link_map *library;
    if (!dladdr1(&here, &about, (void **)&library, RTLD_DL_LINKMAP) || !library->l_name[0])
        return NULL;
    return dsp_directory_of(library->l_name);
}
