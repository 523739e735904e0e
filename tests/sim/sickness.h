/* A worker whose machine is bad for a long time, and not only for the length of a fault. A job has at most
 * one, and only if it has another worker too. */
#pragma once

#include "tests/sim/cluster.h"

enum sim_sickness {
    SIM_HEALTHY,
    SIM_HALF_OPEN, /* Its data goes nowhere, in one direction or both, while its control connection works. */
    SIM_SLOW_LINK, /* Its data moves, but a transfer may take longer than worker_timeout_s. */
    SIM_HANGS,     /* In every micro-batch, until it is killed and started again. */
    SIM_CRASHES,   /* In every micro-batch. */
    SIM_RETURNS_NAN, /* In some micro-batches, or all. */
};

/* Call it after the cluster has begun. Returns whether the seed is to have no other fault. */
bool sim_sickness_begin(void);

/* What ails that worker now. */
enum sim_sickness sim_sickness_of(unsigned worker);

/* Whether nothing that has happened could be held against that worker, or against any sample. */
bool sim_is_blameless(unsigned worker);
bool sim_only_sickness_disturbs(void);

/* Call it in each micro-batch, which it may not survive. It returns what to add to the gradient. */
float sim_sickness_strike(unsigned worker);
