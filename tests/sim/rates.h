/* Works out which learning rates a step may have. In one job, either the main worker sets rates or the
 * operator does. Rates go by their number: see sim_rate(). */
#pragma once

#include "common/base.h"

void sim_rates_begin(void);

/* The operator is about to set a rate, and no other client's is still under way. Returns its number, or 0 if
 * the job can have no more. */
unsigned sim_rates_propose(void);

/* The head has accepted it from that step on, or refused it if `from_step` is 0. */
void sim_rates_on_reply(unsigned rate, uint64_t from_step);

/* Whether the head has accepted any. */
bool sim_rates_are_set(void);

/* From here on, a rate that was accepted may also have been forgotten. */
void sim_rates_doubt(void);

/* Returns a bit for each rate that `step` may have. `last_set` is the last record on which the main worker's
 * rate is sure to be in force, or 0. */
uint32_t sim_rates_on_commit(uint64_t step, uint64_t last_set);
