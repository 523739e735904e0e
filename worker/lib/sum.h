/* The worker's sum: what its gradient buffer holds, from the first micro-batch of a step to the commit.
 *
 * The caller adds each micro-batch's gradient to the buffer itself, so this module only keeps track of what
 * is in there, pushes it and clears it. The sum is kept until the commit. A void attempt therefore costs
 * another push, and no computing. */
#pragma once

#include "proto/metrics.h"
#include "worker/lib/exchange.h"
#include "worker/lib/leases.h"
#include "worker/lib/local_states.h"

enum dsp_sum_state {
    DSP_SUM_EMPTY,
    DSP_SUM_LOCAL, /* With local steps: the caller has run micro-batches, whose change is not in it yet. */
    DSP_SUM_ACCUMULATING, /* It has micro-batches that have not been pushed. */
    DSP_SUM_PUSHED,
    DSP_SUM_COMMITTED, /* It is to be cleared, inside the caller's next call. */
    DSP_SUM_DROPPED, /* The same, but others redo its samples: its session is over, or the head doubts it. */
};

struct dsp_sum {
    struct dsp_exchange *exchange;
    const struct dsp_leases *leases;
    struct dsp_local_states *states;

    enum dsp_sum_state state;
    uint64_t step; /* 0 if it is empty or dropped. */
    double weight;
    Dsp__Metrics metrics;

    struct dsp_stamp requested; /* Of the push that the head waits for. Its step is 0 if there is none. */
    bool buffers_requested;
    struct dsp_stamp early; /* Of a push that has begun during the running micro-batch; likewise. */
};

/* Notes that the caller has added a micro-batch of `step` to the buffer. */
void dsp_sum_on_micro_batch(struct dsp_sum *s, uint64_t step, double weight, bool is_local);

/* Notes that the buffer has the change of all local steps so far, and pushes that. */
void dsp_sum_on_change(struct dsp_sum *s);

/* Pushes if the head has requested that, and the worker has run all its leases of the step. The request
 * usually comes first, so call this after both a request and a report. */
void dsp_sum_push_if_due(struct dsp_sum *s);

/* As dsp_worker_push_early(), for the gradient from that element on, and dsp_worker_retract_push(). */
bool dsp_sum_push_early(struct dsp_sum *s, size_t ready_from, double weight);
void dsp_sum_retract_push(struct dsp_sum *s);

/* Answers the head's request for the norm of what was pushed under `stamp`. */
enum dsp_status dsp_sum_send_norm(struct dsp_sum *s, struct dsp_stamp stamp, struct dsp_error *err);

enum dsp_status dsp_sum_on_commit(struct dsp_sum *s, uint64_t step, struct dsp_error *err);
void dsp_sum_drop(struct dsp_sum *s);

static inline bool dsp_sum_needs_clearing(const struct dsp_sum *s)
{
    return s->state == DSP_SUM_COMMITTED || s->state == DSP_SUM_DROPPED;
}

/* Zeroes the gradient, whatever has been written there since the sum was pushed. Frames may be handled
 * meanwhile, so that heartbeats go on. */
void dsp_sum_clear(struct dsp_sum *s);
