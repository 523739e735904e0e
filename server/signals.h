/* SIGTERM and SIGINT, as the head and a shard server both take them. */
#pragma once

#include "proto/loop.h"

/* The outcome of a daemon that one of them has ended. main() turns it into the exit status that asks to be
 * run again. */
#define DSP_INTERRUPTION(signal)                                               \
    DSP_ERROR(DSP_ERR_LOST, "interrupted by %s; start the job again to go on", \
              (signal) == SIGINT ? "SIGINT" : "SIGTERM")

static inline void dsp_signals_watch(uv_signal_t signals[2], uv_loop_t *loop, uv_signal_cb came, void *data)
{
    for (int i = 0; i < 2; i++) {
        uv_signal_init(loop, &signals[i]);
        signals[i].data = data;
        uv_signal_start(&signals[i], came, i ? SIGINT : SIGTERM);
    }
}
