#pragma once

#include "server/ledger/data.h"

/* Does all that the facts call for. */
void dsp_advance(struct dsp_ledger *l);

/* A shortcut after a worker's report, which only gives that worker more leases. Returns false if the report
 * may call for more than that, such as the last report of a step does. Call dsp_advance() then. */
bool dsp_advance_reporter(struct dsp_ledger *l, uint32_t worker);

/* Whether the main worker has yet to acknowledge the last commit, or to enter the open step's epoch. */
bool dsp_ledger_awaits_main(const struct dsp_ledger *l);
