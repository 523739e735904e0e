#pragma once

#include "server/ledger/data.h"

/* Turns the open step's plan, shares and norm into the ledger's `commit`. It may set `failure`. */
void dsp_ledger_decide(struct dsp_ledger *l);
void dsp_commit_free(struct dsp_commit *c);
