/* dsworker's reports to systemd, from a thread of their own. A worker may wait for its job for any length of
 * time, so the watchdog is fed unless the worker stays in one micro-batch, as it does on a GPU that hangs. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "common/service.h"

struct dsp_worker_watchdog {
    /* The trainer sets these, under systemd or not. */
    _Atomic enum {
        DSP_WATCHDOG_CONNECTING,
        DSP_WATCHDOG_JOINING,
        DSP_WATCHDOG_WAITING,
        DSP_WATCHDOG_COMPUTING
    } phase;
    _Atomic uint64_t step, batches_run;

    bool has_thread;
    struct dsp_service service;
    pthread_t thread;
    sem_t stop;
};

/* `w` must be zeroed. Outside systemd, no thread is started. */
void dsp_worker_watchdog_start(struct dsp_worker_watchdog *w);
void dsp_worker_watchdog_stop(struct dsp_worker_watchdog *w, const char *last_status);
