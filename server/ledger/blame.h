#pragma once

#include "server/ledger/data.h"

/* Call it before removing a worker that crashed or hung. It may set the ledger's `failure`. */
void dsp_blame_crash(struct dsp_ledger *l, const struct dsp_ledger_worker *w);

/* Call it for a lease that was run to its end. */
void dsp_blame_clear(struct dsp_ledger *l, const struct dsp_lease *lease);

/* If `batch` has a sample that is suspect, puts all its other samples back among the pending ones. */
void dsp_blame_isolate(const struct dsp_ledger *l, enum dsp_lease_kind kind, struct dsp_samples *batch,
                       struct dsp_samples *pending);
