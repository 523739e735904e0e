/* The named state that a trainer keeps in the job: one item of each kind. The buffer and the shared blob hold
 * the last step that was trained, and its own blob counts what it has run. */
#pragma once

#include "dsparam.h"

#define SIM_BUFFER_NAME "last step"

struct sim_user_state {
    int64_t step;
    struct {
        uint32_t batches, samples;
    } own;
};

enum dsp_status sim_user_state_set(const struct sim_user_state *k, struct dsp_worker *w,
                                   struct dsp_error *err);

/* Where dsp_worker_get_state() says to. */
void sim_user_state_load(struct sim_user_state *k, struct dsp_worker *w);

/* After DSP_DONE: checks it against steps.jsonl, for a run that ended after `last_step`. */
void sim_user_state_check_final(struct dsp_worker *w, uint64_t last_step);
