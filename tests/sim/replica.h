/* The training state of a simulated worker that makes the update itself: its parameters, and an optimizer of
 * its own. As a safetensors file it takes several pieces, and its size changes with every step. */
#pragma once

#include "tests/sim/job.h"

#define SIM_REPLICA_BYTES 4096 /* No file is larger. */

struct sim_replica {
    float parameters[SIM_MAX_PARAMETERS], momentum[SIM_MAX_PARAMETERS];
    struct sim_replica_tag {
        uint64_t step;
        uint64_t version; /* The oracle's number for that outcome of the step. */
        uint64_t
            drift; /* It bears on nothing but the digest, so the oracle can follow a worker that has some. */
    } tag;
};

void sim_replica_begin(struct sim_replica *r);

/* SGD with momentum. It leaves the tag to the caller. */
void sim_replica_apply(struct sim_replica *r, const float *gradient, const bool *used);

uint64_t sim_replica_digest(const struct sim_replica *r);

/* Checks it against the reference. `current` is as for sim_oracle_see(). */
void sim_replica_show(const struct sim_replica *r, bool current);

/* Returns the size of the file. */
size_t sim_replica_encode(const struct sim_replica *r, uint8_t bytes[SIM_REPLICA_BYTES]);

/* A file's first sim_replica_least_size() bytes tell how many it has. Decoding checks every one of them. */
size_t sim_replica_least_size(void);
size_t sim_replica_size_of(const uint8_t *bytes);
void sim_replica_decode(struct sim_replica *r, const uint8_t *bytes, size_t size);
