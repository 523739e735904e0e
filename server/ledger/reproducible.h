#pragma once

#include "server/ledger/data.h"

/* Cuts a step into micro-batches, once all of its samples are pending. */
void dsp_reproducible_cut(const struct dsp_ledger *l, struct dsp_step *step);

/* As dsp_pending_cut(), but it takes one whole micro-batch or nothing. `pending` must not be empty. */
struct dsp_samples dsp_reproducible_take(struct dsp_samples *pending, const struct dsp_caps *caps,
                                         double budget);
struct dsp_outcome dsp_reproducible_total(const struct dsp_step *step);
