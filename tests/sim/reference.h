/* The job as one process would train it, in double precision. Of the product it uses only an epoch's order.
 */
#pragma once

#include "tests/sim/job.h"

/* The job after some steps. */
struct sim_reference {
    uint64_t step, epoch;
    uint32_t position, stream_positions[SIM_MAX_WORKERS];
    double parameters[SIM_MAX_PARAMETERS], moment1[SIM_MAX_PARAMETERS], moment2[SIM_MAX_PARAMETERS];
    unsigned updates[SIM_MAX_TENSORS];

    /* The last of those steps. */
    uint64_t samples; /* A bit for each. */
    double rate, weight, loss, grad_norm;
    bool skipped, used[SIM_MAX_TENSORS];
    float mean[SIM_MAX_PARAMETERS]; /* The gradient, clipped, of the tensors that were used. */
};

void sim_reference_begin(struct sim_reference *r);
bool sim_reference_has_ended(const struct sim_reference *r);

bool sim_reference_has_used_stream(const struct sim_reference *r, unsigned stream); /* To its end. */

/* Takes the next step from `parameters`, which stand for `r->parameters` as fp32 has rounded them. Streams
 * and a `micro_steps` boundary leave it to the workers how many samples a step has, so then that is taken
 * from `proposed`, a set like `r->samples`. Which they are is never theirs to say. */
void sim_reference_step(struct sim_reference *r, const float *parameters, uint64_t proposed, double rate);
