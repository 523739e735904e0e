#include "tests/sim/world/disk.h"

#include <errno.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/sim/world/kernel.h"

struct sim_lock {
    SLIST_ENTRY(sim_lock) next;
    const struct sim_process *owner;
    ino_t inode;
    int fd; /* -1 once it is closed. */
};

struct sim_disk sim_disk;

bool sim_disk_is_full(void)
{
    return sim_now_s() < sim_disk.full_until_s;
}

static int fail_for_room(void)
{
    errno = ENOSPC;
    return -1;
}

static void wait_for_disk(void)
{
    sim_moment();
    sim_sleep(sim_delay_s(sim_delays.disk_s));
}

/* Returns whether the descriptor was marked before. */
static bool mark_lost(int fd, bool lost)
{
    DSP_ASSERT(fd >= 0 && (size_t)fd / 64 < DSP_COUNT_OF(sim_disk.lost));
    uint64_t *word = &sim_disk.lost[fd / 64], bit = UINT64_C(1) << fd % 64;
    bool was = *word & bit;
    *word = lost ? *word | bit : *word & ~bit;
    return was;
}

/* Only daemons write files. Their first thread does so only while the daemon starts, which it is right to
 * refuse on a full disk, so the disk has room for that. */
static bool is_short_of(size_t size)
{
    return sim_disk_is_full() && size > sim_disk.room && sim_self() && !sim_is_first_thread();
}

__typeof__(write) __wrap_write, __real_write;
ssize_t __wrap_write(int fd, const void *bytes, size_t size)
{
    if (sim_self())
        sim_disk.on_write(fd);
    if (is_short_of(size) && sim_disk.fails_late) {
        DSP_AUTOFREE char *zeros = dsp_alloc(size, 1);
        mark_lost(fd, true);
        sim_disk.on_lost_write();
        return __real_write(fd, zeros, size);
    }
    if (is_short_of(size) && (size = sim_disk.room) == 0)
        return fail_for_room();
    sim_disk.room -= DSP_MIN(size, sim_disk.room);
    return __real_write(fd, bytes, size);
}

__typeof__(mkdir) __wrap_mkdir, __real_mkdir;
int __wrap_mkdir(const char *path, mode_t mode)
{
    return is_short_of(1) && access(path, F_OK) != 0 && sim_one_in(2) ? fail_for_room()
                                                                      : __real_mkdir(path, mode);
}

__typeof__(fsync) __wrap_fsync;
int __wrap_fsync(int fd)
{
    wait_for_disk();
    return mark_lost(fd, false) ? fail_for_room() : 0;
}

/* A killed process's descriptors stay open until the run ends, and would keep a real lock. */
__typeof__(flock) __wrap_flock;
int __wrap_flock(int fd, DSP_UNUSED int operation)
{
    struct stat file;
    DSP_ASSERT(fstat(fd, &file) == 0);
    struct sim_lock *lock;
    SLIST_FOREACH(lock, &sim_disk.locks, next)
    if (lock->fd >= 0 && lock->inode == file.st_ino && lock->owner != sim_self() && lock->owner->alive &&
        sim_disk.keeps_locks) {
        errno = EWOULDBLOCK;
        return -1;
    }
    lock = DSP_NEW(struct sim_lock);
    *lock = (struct sim_lock){.owner = sim_self(), .inode = file.st_ino, .fd = fd};
    SLIST_INSERT_HEAD(&sim_disk.locks, lock, next);
    return 0;
}

__typeof__(close) __wrap_close, __real_close;
int __wrap_close(int fd)
{
    if (fd >= 0)
        mark_lost(fd, false);
    struct sim_lock *lock;
    SLIST_FOREACH(lock, &sim_disk.locks, next)
    lock->fd = lock->fd == fd ? -1 : lock->fd;
    return __real_close(fd);
}

__typeof__(rename) __wrap_rename, __real_rename;
int __wrap_rename(const char *from, const char *to)
{
    wait_for_disk();
    int result = __real_rename(from, to);
    if (result == 0)
        sim_disk.on_renamed(to);
    return result;
}
