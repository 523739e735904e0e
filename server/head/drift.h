/* Finds workers whose parameters have come to differ from the leader's, in a job whose update is on the
 * workers. They send digests at the end of some steps, and one that differs loads the training state again.
 */
#pragma once

#include "server/head/workers.h"

struct dsp_drift {
    struct dsp_workers *workers;
    const struct dsp_ledger *ledger;

    bool comparing;      /* The digests of the last step are still coming. */
    double comparison_s; /* The longest that one of them took. */
    double next_comparison_s;
};

/* Call it when a step has been committed. Returns whether its digests are wanted. */
bool dsp_drift_begin_comparison(struct dsp_drift *d);

void dsp_drift_take_digest(struct dsp_drift *d, struct dsp_worker_entry *w, uint64_t step,
                           const Dsp__StepDone *done);

/* Once all digests are in, makes a load due for each worker whose own is not the leader's. */
void dsp_drift_compare(struct dsp_drift *d);

/* Says in the log how far such a worker had drifted. Mending it has taken `seconds`. */
void dsp_drift_on_mended(struct dsp_drift *d, struct dsp_worker_entry *w, const Dsp__Loaded *loaded,
                         double seconds);
