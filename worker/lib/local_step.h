/* The local step that a worker is taking: what its micro-batches add up to, and how it is decided. This does
 * for one worker what the head does for a step of the whole job. No call needs the lock. */
#pragma once

#include <jansson.h>

#include "common/loss_scale.h"
#include "dsparam.h"
#include "proto/metrics.h"
#include "worker/lib/inner.h"

struct dsp_local_step {
    struct dsp_inner *inner;
    const Dsp__Manifest *manifest;
    bool own_optimizer;

    /* As the head last said. */
    struct dsp_optimizer *groups;
    bool rates_are_set;
    double clip_norm;

    /* These outlast a step. */
    struct dsp_loss_scale loss_scale;
    json_t *options; /* What the caller has set in this round, which the head puts into effect after it. */
    double last_loss;

    uint64_t number; /* 0 unless it has a micro-batch and is not decided. */
    uint64_t samples;
    double weight, loss_sum;
    Dsp__Metrics metrics;
    bool *used; /* By tensor. Once the step is decided, it says which have a gradient. */

    enum dsp_local_verdict {
        DSP_LOCAL_UNDECIDED,
        DSP_LOCAL_NO_TARGETS,
        DSP_LOCAL_APPLIED,
        DSP_LOCAL_OVERFLOWED, /* The loss scale explains it. */
        DSP_LOCAL_NOT_FINITE,
    } verdict;
    double grad_norm;
};

void dsp_local_step_init(struct dsp_local_step *s, struct dsp_inner *inner, const Dsp__Manifest *manifest,
                         bool own_optimizer);
void dsp_local_step_free(struct dsp_local_step *s); /* Takes a zeroed one. */

enum dsp_status dsp_local_step_take_settings(struct dsp_local_step *s, const Dsp__LocalSettings *settings,
                                             struct dsp_error *err);

/* Adds a micro-batch of step `number`. A failure changes nothing that counts. */
enum dsp_status dsp_local_step_add(struct dsp_local_step *s, uint64_t number, size_t samples,
                                   const struct dsp_result *result, struct dsp_error *err);

/* Makes the update or, for a caller with its own optimizer, the mean gradient. */
enum dsp_status dsp_local_step_decide(struct dsp_local_step *s, struct dsp_error *err);

/* As a line of steps.jsonl, for one that is decided or empty. Release it with free(). */
char *dsp_local_step_record(const struct dsp_local_step *s, uint64_t number, uint64_t epoch);

/* Makes it empty, and clears the gradient. */
enum dsp_status dsp_local_step_clear(struct dsp_local_step *s, struct dsp_error *err);
