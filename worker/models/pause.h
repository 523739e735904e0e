/* Spending time without spending the processor. */
#pragma once

#include "common/base.h"

/* Returns once dsp_now_s() has reached `deadline_s`. */
static inline void dsp_pause_until(double deadline_s)
{
    double whole, fraction = modf(deadline_s, &whole);
    struct timespec deadline = {.tv_sec = (time_t)whole, .tv_nsec = (long)(fraction * 1e9)};
    while (dsp_now_s() < deadline_s &&
           clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL) == EINTR)
        continue;
}
