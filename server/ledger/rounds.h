/* Deals a round of local steps.
 *
 * To the rest of the ledger a round is one step, which bears the number of its first. Each worker goes
 * through the round's step numbers at its own pace, and takes a local step at each. Its batch there, which is
 * called a portion, is what it can still do in this round, spread over the steps that it has left. So all
 * workers take about as many steps, under the same schedule, and finish together. */
#pragma once

#include "server/ledger/data.h"

/* Returns how many tokens of `list` the worker's next lease may have, and moves the worker on to its next
 * local step if need be. `left` is how many it can run before the others are done. In the round's last step
 * the result is INFINITY, since that one takes whatever remains. */
double dsp_rounds_budget(const struct dsp_ledger *l, struct dsp_ledger_worker *w,
                         const struct dsp_samples *list, double left);

/* Makes a lease that is about to be granted a part of the worker's present local step. */
void dsp_rounds_take(struct dsp_ledger_worker *w, struct dsp_lease *lease);

/* Notes in which local step a lease was run, which only its worker knows for sure. */
void dsp_rounds_add_report(const struct dsp_ledger *l, struct dsp_share *t, const struct dsp_lease *lease,
                           const struct dsp_report *r);

/* Gives the commit every worker's local steps, and puts its samples in their order. */
void dsp_rounds_collect(const struct dsp_ledger *l, struct dsp_commit *c);
