/* A worker's program: the job's model on libdsparam, driven as dsworker or the Python engine would drive it.
 * It shows the oracle every parameter that it uses. */
#pragma once

#include "common/error.h"
#include "tests/sim/requests.h"

/* It lasts from one of the worker's processes to the next. */
struct sim_trainer {
    unsigned number; /* Of its stream. */
    uint32_t max_tokens, micro_batch;
    bool padded, watches, follows, by_epochs, guesses, pushes_early;
    double batch_s; /* How long a micro-batch usually takes. */

    /* What will happen in its next micro-batch. */
    double hang_s;
    bool out_of_memory;

    struct sim_request request; /* What it will soon ask of the head, unless that is only the status. */

    uint64_t samples_run;
};

void sim_trainer_draw(struct sim_trainer *t, unsigned number);

/* On a process's first thread. Returns what ended it: DSP_DONE only if it took the final parameters. */
enum dsp_status sim_trainer_run(struct sim_trainer *t, struct dsp_error *err);
