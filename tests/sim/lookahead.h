/* Looks ahead between two batches, with dsp_worker_is_ready() and dsp_worker_peek(), and checks that the next
 * batch bears that out. */
#pragma once

#include "tests/sim/worker.h"

#define SIM_MOST_PEEKS 4

struct sim_lookahead {
    uint64_t ready_step; /* The step of which another micro-batch is ready, or 0. */
    size_t count;
    struct dsp_batch peeked[SIM_MOST_PEEKS];
    uint64_t samples[SIM_MOST_PEEKS]; /* A bit for each. */
};

/* `last_step` is that of the last micro-batch that the worker trained on. */
struct sim_lookahead sim_look_ahead(struct sim_worker *w, uint64_t last_step);

/* For the next batch, if the worker has not had to join again for it. */
void sim_lookahead_check(const struct sim_lookahead *l, const struct dsp_batch *batch);
