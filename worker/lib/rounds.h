/* A worker's way through the rounds of a job with local steps.
 *
 * The caller runs micro-batches as in any job. Where the leases go on to a later local step, the library
 * makes the update of the last one. When the head asks for the push, it writes the weighted change since the
 * round's beginning as its sum, and from there on a round is like any step.
 *
 * The head has no followers in such a job. A follower's steps are the local ones, which the library begins
 * and ends by itself. It gets every one, even if it has no samples there, so that its own counts stay the
 * job's. */
#pragma once

#include "worker/lib/local_step.h"
#include "worker/lib/sum.h"

struct dsp_rounds {
    struct dsp_sum *sum; /* NULL unless the job has local steps. */
    struct dsp_inner inner;
    struct dsp_local_step open;

    uint64_t base;       /* The version from which the caller's parameters set out, or DSP_NO_VERSION. */
    uint64_t generation; /* As in struct dsp_standing. */
    bool is_dirty;       /* The caller may have written to the gradient since it was cleared. */
    unsigned applied, not_finite; /* How many local steps have been, since `base`. */

    uint64_t committed; /* As the caller may have seen it. A head that has less has gone back. */
    uint64_t last_step; /* Of the round of the last lease. */
    uint64_t step;      /* The last that the caller is done with. */
    double reported_s;  /* When it last reported, put forward by its waits since. */

    enum dsp_rounds_state {
        DSP_ROUNDS_UNFOLLOWED,
        DSP_ROUNDS_BETWEEN,
        DSP_ROUNDS_INSIDE,    /* The caller has begun the step after `step`. */
        DSP_ROUNDS_ABANDONED, /* The same, but the job has gone back. */
        DSP_ROUNDS_ENDING,    /* It has had the end of `step`, and owes a report. */
        DSP_ROUNDS_CLOSING,   /* The same, and it is to write its parameters first. */
        DSP_ROUNDS_CLOSED,    /* It has, and waits for the round's end. */
    } state;
    char *record; /* Of the step that it has ended last. */
};

static inline bool dsp_rounds_are_on(const struct dsp_rounds *r)
{
    return r->sum;
}

static inline bool dsp_rounds_owe_report(const struct dsp_rounds *r)
{
    return r->state == DSP_ROUNDS_ENDING || r->state == DSP_ROUNDS_CLOSING;
}

/* It needs no lock. Close it either way. */
enum dsp_status dsp_rounds_open(struct dsp_rounds *r, struct dsp_sum *sum, const struct dsp_layout *layout,
                                const Dsp__Manifest *manifest, uint32_t gpu, struct dsp_error *err);
void dsp_rounds_close(struct dsp_rounds *r); /* Takes a zeroed one. */

/* The head has said that the job stands at `step`. */
void dsp_rounds_on_commit(struct dsp_rounds *r, uint64_t step);

/* The step in which a lease is run. That is later than its own if the caller is past that. */
uint64_t dsp_rounds_step_of(const struct dsp_rounds *r, const Dsp__Lease *lease);

/* The rest are for the caller's thread. The progress thread may have the loop meanwhile, and those without an
 * `err` end the worker if its device fails. */

/* Gives the worker's vectors the caller's initial parameters. */
void dsp_rounds_offer_parameters(struct dsp_rounds *r);

/* Forgets the local steps since `base`, whose sum is committed or dropped. */
void dsp_rounds_forget(struct dsp_rounds *r);

/* Gives the caller the parameters of `version`, which the worker's vectors have, unless it has set out from
 * them already. */
void dsp_rounds_set_out(struct dsp_rounds *r, uint64_t version);

/* The job has ended at `version`. */
void dsp_rounds_finish(struct dsp_rounds *r, uint64_t version);

void dsp_rounds_begin_lease(struct dsp_rounds *r, const Dsp__Lease *lease);

/* Adds the running micro-batch to the open step, and says so in its report. */
enum dsp_status dsp_rounds_add(struct dsp_rounds *r, const Dsp__Lease *lease, const struct dsp_result *result,
                               Dsp__Report *report, struct dsp_error *err);

void dsp_rounds_decide_step(struct dsp_rounds *r);
void dsp_rounds_push_change(struct dsp_rounds *r);

/* A follower is given a step's beginning, and its end; and then it reports. It may be given the round's end
 * after that. `last_step` is that of the round in which it is. */
void dsp_rounds_begin_step(struct dsp_rounds *r, uint64_t last_step);
void dsp_rounds_end_step(struct dsp_rounds *r, bool ends_round, uint64_t epoch);
void dsp_rounds_abandon_step(struct dsp_rounds *r);
void dsp_rounds_finish_step(struct dsp_rounds *r);
void dsp_rounds_end_round(struct dsp_rounds *r);
