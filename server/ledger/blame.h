#pragma once

#include "server/ledger/data.h"

/* Call it when the worker says that it has begun to run suspects. */
void dsp_blame_begin(const struct dsp_ledger *l, struct dsp_ledger_worker *w);

/* Call it before removing a worker that crashed or hung. It may set the ledger's `failure`. */
void dsp_blame_crash(struct dsp_ledger *l, struct dsp_ledger_worker *w);

/* Call it for a lease that was run to its end. */
void dsp_blame_clear(struct dsp_ledger *l, struct dsp_ledger_worker *w, const struct dsp_lease *lease);

/* Moves a micro-batch for the worker out of `suspects`; perhaps an empty one. */
struct dsp_samples dsp_blame_cut(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                 enum dsp_lease_kind kind, struct dsp_samples *suspects, double budget);
