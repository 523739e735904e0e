#pragma once

#include "server/ledger/data.h"

/* Call the first when a worker joins, and the second for each of its reports on `tokens` tokens. */
void dsp_cost_begin(struct dsp_ledger_worker *w, struct dsp_transfer_times transfers);
void dsp_cost_add_report(struct dsp_ledger_worker *w, const struct dsp_report *r, uint64_t tokens);

/* Works out by how much each worker would delay `step`, and which of the slow ones are to have a trial in it.
 */
void dsp_cost_assess(struct dsp_ledger *l, const struct dsp_step *step);

/* Whether the worker is to have no share in `step`, unless no other can do the work. */
static inline bool dsp_cost_is_too_high(const struct dsp_ledger_worker *w, uint64_t step)
{
    return w->cost.delay_s > 0 && w->cost.trial_step < step;
}
