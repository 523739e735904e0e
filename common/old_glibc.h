/* What the wheel's glibc, 2.28, lacks. meson.build puts this before every source file in such a build. */
#pragma once

#include <errno.h>
#include <semaphore.h>
#include <time.h>

/* It polls, since sem_timedwait() follows the wall clock, and would oversleep if that were set back. */
static inline int dsp_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until)
{
    while (sem_trywait(semaphore) != 0) {
        struct timespec now;
        clock_gettime(clock, &now);
        if (now.tv_sec > until->tv_sec || (now.tv_sec == until->tv_sec && now.tv_nsec >= until->tv_nsec)) {
            errno = ETIMEDOUT;
            return -1;
        }
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    return 0;
}
#define sem_clockwait dsp_sem_clockwait
