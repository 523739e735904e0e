/* The library's event loop. It runs on the caller's thread during a call, and on a progress thread between
 * calls.
 *
 * So the library is single-threaded code under one lock, a call costs no switch of threads, and yet
 * heartbeats and transfers go on while the caller computes. */
#pragma once

#include <uv.h>

#include "common/device.h"

struct dsp_progress {
    uv_loop_t loop;
    uv_async_t wake_thread;
    uv_prepare_t before_sleep;
    uv_timer_t deadline; /* Of a wait. */
    bool (*wait_is_over)(void *context);
    void *wait_context;
    uv_thread_t thread;
    uv_mutex_t lock;
    bool stopping;
    const struct dsp_device *gpu; /* If set, it is bound to each thread that takes the loop. */
};

enum dsp_status dsp_progress_start(struct dsp_progress *p, struct dsp_error *err);

/* Between these two, the caller has the loop and all that hangs on it. SIGPIPE is held off meanwhile. */
void dsp_progress_enter(struct dsp_progress *p);
void dsp_progress_leave(struct dsp_progress *p);

/* Handles what is ready, without waiting. */
void dsp_progress_turn(struct dsp_progress *p);

/* Runs the loop until `is_over`, which is asked before every sleep, or for `timeout_s`, which may be
 * INFINITY. More events may be handled after `is_over` has said yes. */
void dsp_progress_wait(struct dsp_progress *p, bool (*is_over)(void *context), void *context,
                       double timeout_s);

/* Instead of leaving: runs until the handles, which the caller has closed, are gone, and frees the rest. */
void dsp_progress_stop(struct dsp_progress *p);
