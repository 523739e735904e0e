/* The caller's side of a step: waiting for a batch. The parameters change only here, inside the caller's own
 * calls. Each function does what dsparam.h says of the call of that name, and needs the lock. */
#pragma once

#include "worker/lib/worker.h"

/* The last commit, as far as the caller is to know. */
static inline uint64_t dsp_step_committed(const struct dsp_worker *w)
{
    if (dsp_rounds_are_on(&w->rounds))
        return w->rounds.step;
    return w->follower.state == DSP_FOLLOWER_OFF ? w->committed.step : w->follower.step;
}

enum dsp_status dsp_step_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err);
bool dsp_step_is_ready(const struct dsp_worker *w);
struct dsp_batch dsp_step_describe(const struct dsp_worker *w, const struct dsp_leased_batch *leased);

enum dsp_status dsp_step_hold(struct dsp_worker *w, bool hold, struct dsp_error *err);
enum dsp_status dsp_step_attend(struct dsp_worker *w, struct dsp_error *err);
