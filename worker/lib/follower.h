/* Where a follower's caller stands among the job's steps.
 *
 * The caller lags behind the head: a step that is committed is not over for it until it has run its own code
 * for that step. With the update on the workers, this module also keeps what the worker needs to show a new
 * head which training state it has. */
#pragma once

#include <jansson.h>

#include "worker/lib/session.h"

enum dsp_follower_state {
    DSP_FOLLOWER_OFF, /* The worker is no follower. */
    DSP_FOLLOWER_BETWEEN,
    DSP_FOLLOWER_INSIDE,    /* The caller has begun the step after `step`. */
    DSP_FOLLOWER_ABANDONED, /* It has begun a step that the job is no longer in. */
    DSP_FOLLOWER_ENDING,    /* It has had the end of `step`, and owes a report. */
    DSP_FOLLOWER_LEAVING,   /* The same, for a step that was abandoned. */
};

struct dsp_follower {
    struct dsp_session *session;
    enum dsp_follower_state state;
    uint64_t step;
    uint64_t begun_step; /* The last that the caller has begun. */
    uint64_t open_step;  /* The last that the head has let it begin. */
    Dsp__StepEnd *news;  /* Of the step after `step`, or NULL. */
    Dsp__StepEnd *ended; /* That of `step`, to which the caller may have pointers. */

    Dsp__Position *position; /* Of the caller's training state. NULL unless that is the job's, or has been. */
    bool is_half_loaded;     /* A load has begun to overwrite that state, and has not ended. */
    json_t *records;         /* The last ones, oldest first. */
    size_t record_bytes;
};

void dsp_follower_free(struct dsp_follower *f);

/* Adds what a head needs to go on from the caller's training state. Release `join->records` with free(). */
void dsp_follower_fill_join(const struct dsp_follower *f, Dsp__Join *join);

/* The worker has joined a job that stands at `step`, with its own state or else as a newcomer. */
void dsp_follower_on_joined(struct dsp_follower *f, uint64_t step, bool is_newcomer);

/* Takes a copy. NULL says that the caller's state is no longer any that the job has had. */
void dsp_follower_set_position(struct dsp_follower *f, const Dsp__Position *position);

void dsp_follower_begin_load(struct dsp_follower *f);

enum dsp_status dsp_follower_on_step_end(struct dsp_follower *f, uint64_t step, const Dsp__StepEnd *news,
                                         struct dsp_error *err);

/* The caller is given a step's beginning, and its end; and then it reports. The end is that of a
 * step that was abandoned, unless it is `committed`. */
void dsp_follower_begin(struct dsp_follower *f);
void dsp_follower_end(struct dsp_follower *f, bool committed);
void dsp_follower_finish(struct dsp_follower *f, uint64_t digest, double digest_s);

static inline bool dsp_follower_owes_report(const struct dsp_follower *f)
{
    return f->state == DSP_FOLLOWER_ENDING || f->state == DSP_FOLLOWER_LEAVING;
}
