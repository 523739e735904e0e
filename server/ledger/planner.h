/* Which samples each step has. With a `tokens` or `samples` boundary, that depends on the config and the data
 * alone, unless samples are skipped for being too long. */
#pragma once

#include "server/config/config.h"
#include "server/ledger/order.h"
#include "server/ledger/samples.h"

/* A place in the data: all that is needed to go on from it. */
struct dsp_cursor {
    uint64_t epoch;
    uint32_t position;
    uint32_t window_start, window_left;
};

/* Start it zeroed, and free its `samples`. */
struct dsp_plan {
    bool ready;
    uint64_t step;      /* From 1. In a plan that is ready, 0 means that the job has no more. */
    uint64_t last_step; /* The same, unless it is the plan of a round of local steps. */
    uint64_t epoch;
    int64_t quota;
    uint32_t max_length;        /* The curriculum's. The samples' lengths are cut to it already. */
    struct dsp_samples samples; /* In the epoch's order. */
    struct dsp_cursor end;      /* After the last of them. */
    size_t dropped;             /* What drop_last took off the end of the epoch before. */
    uint64_t oversize;          /* Passed over on the way. */
};

/* It is 1 but for a round. */
static inline uint64_t dsp_plan_steps(const struct dsp_plan *plan)
{
    return plan->last_step - plan->step + 1;
}

struct dsp_planner {
    const struct dsp_config *config;
    const uint32_t *lengths;
    struct dsp_order order;
    uint64_t steps, epoch; /* Steps planned so far; the epoch that is being read, from 0. */
    uint32_t position;
    struct dsp_samples window; /* With group_by_length: the next part of the order, sorted by length. */
    uint32_t window_start;
    bool epoch_trained;

    uint32_t
        longest_allowed; /* Under "oversize": "skip", longer samples are passed over. The owner sets it. */
    uint64_t oversize;   /* How many have been. */

    struct dsp_plan ahead; /* With local steps: the one that is to be added to a round next. */
};

/* `config` and `lengths` are borrowed for the planner's life. A job with streams has no samples. */
void dsp_planner_init(struct dsp_planner *p, const struct dsp_config *config, const uint32_t *lengths,
                      uint32_t count);
/* Goes on from the end of `step`. */
void dsp_planner_seek(struct dsp_planner *p, uint64_t step, struct dsp_cursor cursor);
void dsp_planner_free(struct dsp_planner *p);

/* Works on the next step's or round's plan for a few milliseconds at most; call it again until that is ready.
 * With streams or a `micro_steps` boundary the plan starts empty, and in the latter case grows by
 * dsp_planner_take(). */
enum dsp_status dsp_planner_advance(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_error *err);

/* The epoch's next sample, or false at its end: a step never spans two epochs. */
bool dsp_planner_peek(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_sample *sample);
void dsp_planner_take(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_sample peeked);
