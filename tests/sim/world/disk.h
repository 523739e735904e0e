/* The disk that all daemons share. Files are real, in memory. What is simulated is the time that they take,
 * during which a process may be killed, and a lack of room. */
#pragma once

#include <sys/queue.h>

#include "common/base.h"

/* Start it zeroed for each run. */
extern struct sim_disk {
    double full_until_s;
    size_t room; /* How many more bytes it takes until then. */

    /* As NFS does, it takes a write for which it has no room, loses the bytes, and fails the next sync. */
    bool fails_late;
    void (*on_lost_write)(void);
    uint64_t lost[16]; /* A bit for each descriptor whose next sync is to fail. */

    /* Is told of each file or directory that has been given its final name. */
    void (*on_renamed)(const char *path);
    void (*on_write)(int fd);

    /* Otherwise the operator is taken to remove the lock of a process whose host has vanished. */
    bool keeps_locks;
    SLIST_HEAD(, sim_lock) locks;
} sim_disk;

bool sim_disk_is_full(void);
