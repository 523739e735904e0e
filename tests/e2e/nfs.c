/* For LD_PRELOAD: a model of how an NFS client caches lookups, from nfs(5). A name that was found missing
 * stays missing until its directory is opened. A real client also forgets after up to a minute, and this one
 * never does. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local char missing[16][512];

static void forget_names_in(const char *directory)
{
    for (size_t i = 0; i < 16; i++) {
        const char *slash = strrchr(missing[i], '/');
        if (slash && strlen(directory) == (size_t)(slash - missing[i]) &&
            strncmp(missing[i], directory, strlen(directory)) == 0)
            missing[i][0] = '\0';
    }
}

/* Looks up each directory on the way, and then the file. */
static int is_missing(const char *path)
{
    for (size_t size = 1; size <= strlen(path) && size < sizeof *missing; size++) {
        if (path[size] && path[size] != '/')
            continue;
        char name[sizeof *missing] = "", *vacant = NULL;
        memcpy(name, path, size);
        for (size_t i = 0; i < 16; i++) {
            if (strcmp(missing[i], name) == 0)
                return 1;
            vacant = missing[i][0] ? vacant : missing[i];
        }
        if (access(name, F_OK) != 0 && vacant) {
            memcpy(vacant, name, sizeof name);
            return 1;
        }
    }
    return 0;
}

int open64(const char *path, int flags, ...) /* NOLINT(readability-inconsistent-declaration-parameter-name) */
{
    va_list args;
    va_start(args, flags);
    int mode = va_arg(args, int);
    va_end(args);
    const char *mount = getenv("NFS_MOUNT");
    if (mount && strncmp(path, mount, strlen(mount)) == 0 && is_missing(path)) {
        errno = ENOENT;
        return -1;
    }
    forget_names_in(path);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
