#pragma once

#include "server/ledger/data.h"

/* Begins to score the committed parameters, if the job validates at all and has not scored them yet. */
void dsp_validation_begin(struct dsp_ledger *l);

/* The same, but only at the steps that dsparam.eval_every names. */
void dsp_validation_begin_if_due(struct dsp_ledger *l);

/* Gives a validation lease to every free worker, and emits the score of each set that is done. */
void dsp_validation_assign(struct dsp_ledger *l);
bool dsp_validation_is_running(const struct dsp_ledger *l); /* Whether some worker has such a lease. */
void dsp_validation_report(struct dsp_ledger *l, struct dsp_ledger_worker *w,
                           const struct dsp_report *report);
