/* Carries out the ledger's findings on a worker's sum or speed, and puts them into words. */
#pragma once

#include "server/head/workers.h"
#include "server/ledger/data.h"

/* Each performs the action of that name. */
void dsp_findings_drop_sum(const struct dsp_workers *all, struct dsp_worker_entry *w,
                           const struct dsp_action *a);
void dsp_findings_blame(struct dsp_workers *all, struct dsp_worker_entry *w, const struct dsp_action *a);
void dsp_findings_convict(struct dsp_worker_entry *w, const struct dsp_action *a);

/* Why the worker has no share, or NULL if it may have one. Release it with free(). */
char *dsp_findings_why_left_out(const struct dsp_ledger_worker *w);
