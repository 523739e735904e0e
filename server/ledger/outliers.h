#pragma once

#include "server/ledger/data.h"

/* The size and the measures of one worker's sum, or of a whole step's. The gradient's is a norm, without the
 * loss scale. */
struct dsp_sum_measures {
    struct dsp_amount amount;
    double values[DSP_MEASURES];
};

struct dsp_sum_measures dsp_measure_share(const struct dsp_ledger *l, const struct dsp_share *t);
struct dsp_sum_measures dsp_measure_step(const struct dsp_ledger *l); /* The open one, once it is reduced. */

/* Whether the open step's sums are worth comparing. */
bool dsp_outliers_are_possible(const struct dsp_ledger *l);

/* Compares the sums that have no finding yet, and gives one to each that is far from its peers'. Returns how
 * many it has compared. */
size_t dsp_outliers_find(struct dsp_ledger *l);
