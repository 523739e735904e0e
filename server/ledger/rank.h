#pragma once

#include "server/ledger/data.h"

#define DSP_STEPS_TO_TRUST 10

/* Each says whether the worker may take from that list, in the step of `plan`. It may unless a better worker
 * is there that can run all of them. */
bool dsp_rank_may_take(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                       const struct dsp_plan *plan, const struct dsp_samples *pending);
bool dsp_rank_may_take_suspects(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                const struct dsp_plan *plan, const struct dsp_samples *suspects);

static inline bool dsp_rank_is_known_healthy(const struct dsp_ledger_worker *w)
{
    return w->health.sound_steps >= DSP_STEPS_TO_TRUST;
}

static inline bool dsp_rank_is_on_probation(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return l->committed < w->health.probation_until;
}
