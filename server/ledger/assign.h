#pragma once

#include "server/ledger/data.h"

/* Gives a lease of `step` to every worker that has room for one, and seals the step once it will not grow. */
void dsp_assign_all(struct dsp_ledger *l, struct dsp_step *step);

/* Gives leases to one worker, sized by the last forecast. */
void dsp_assign_one(struct dsp_ledger *l, uint32_t worker, struct dsp_step *step);
