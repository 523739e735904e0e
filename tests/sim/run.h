/* One seed, from an empty directory to the last check. */
#pragma once

#include "tests/sim/coverage.h"

struct sim_outcome {
    struct sim_coverage coverage;
    uint64_t events;
    double seconds;     /* Of virtual time. */
    uint64_t signature; /* Two runs that differ anywhere differ in this. */
};

/* Returns only if every promise was kept. Closes all descriptors but the standard three. */
struct sim_outcome sim_run(uint64_t seed, const char *scratch, bool tracing, bool replicated);

/* Leaves the directory itself. */
void sim_scratch_clear(const char *scratch);
