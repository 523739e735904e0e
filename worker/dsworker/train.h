/* Working for a job, from finding its head to its end. */
#pragma once

#include "common/device.h"
#include "dsparam.h"

struct dsp_train_options {
    struct dsp_worker_options worker; /* dsp_train() sets its `log`. */
    uint32_t max_tokens, micro_batch; /* 0 for the config's. */
    const char *stream;               /* A path to train on instead of the config's data, or NULL. */
    double slowdown;                  /* Each micro-batch takes this many times as long; at least 1. */
};

/* Returns DSP_DONE when the job has ended, and never DSP_OK. A fault in the stream only ends the stream, so
 * that the samples before it count; it is returned instead of DSP_DONE. */
enum dsp_status dsp_train(const struct dsp_train_options *options, struct dsp_device *d,
                          struct dsp_error *err);
