#pragma once

#include "server/ledger/data.h"

/* Call it at a commit, before the shares are cleared. */
void dsp_stats_add_step(struct dsp_ledger *l);

/* The worker that others are waiting for, or have been in recent steps; or NULL if none stands out. */
const struct dsp_ledger_worker *dsp_stats_straggler(const struct dsp_ledger *l, double now_s);
