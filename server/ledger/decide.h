#pragma once

#include <float.h>

#include "server/ledger/data.h"

/* A mean gradient counts as not finite if its square is beyond fp32, in which optimizers keep their moments.
 */
static inline bool dsp_norm_overflows(double norm)
{
    return !(norm * norm <= FLT_MAX);
}

/* Turns the open step's plan, shares and norm into the ledger's `commit`. It may set `failure`. */
void dsp_ledger_decide(struct dsp_ledger *l);
void dsp_commit_free(struct dsp_commit *c);
