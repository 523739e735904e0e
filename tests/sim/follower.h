/* What a simulated follower does about the beginning and the end of each step. With the update on the
 * workers, that includes applying the mean gradient, and saving and loading its training state. */
#pragma once

#include "tests/sim/worker.h"

struct sim_follower {
    double step_s; /* How long its own code for a step usually takes. */

    bool inside;
    uint64_t step;                     /* The last that it has begun, or at which it has joined or loaded, */
    const struct sim_session *session; /* and in which session that was. */
    double begun_s;
    bool unfrozen[SIM_MAX_TENSORS];
};

void sim_follower_on_joined(struct sim_follower *f, struct sim_worker *w);

/* Checks that a lease or an epoch's end comes where it should among the steps. */
void sim_follower_check_batch(const struct sim_follower *f, const struct dsp_batch *batch);

/* Takes any of the kinds from DSP_BATCH_STEP_BEGIN on, and reports if that is due. */
enum dsp_status sim_follower_take(struct sim_follower *f, struct sim_worker *w, const struct dsp_batch *batch,
                                  struct dsp_error *err);

/* After DSP_DONE. */
void sim_follower_on_done(const struct sim_follower *f, const struct sim_worker *w, uint64_t step);
