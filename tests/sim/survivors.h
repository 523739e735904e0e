/* Checks that a job whose update is on the workers goes on from the newest training state that it could have
 * had, whenever it is loaded again, and says so if that is not its last step. */
#pragma once

#include "tests/sim/replica.h"
#include "tests/sim/world/kernel.h"

void sim_survivors_begin(void);

/* The running worker has this training state now, or none. */
void sim_survivors_note(unsigned worker, const struct sim_replica *r);

/* A head has started, or still has its ledger. It begins to look for survivors after the last of these. */
void sim_survivors_on_head_started(void);
void sim_survivors_on_ledger_event(uint64_t ended_step);

/* A fault may keep a worker from the head until then. */
void sim_survivors_excuse(double until_s);

/* A second SIGTERM ends a shard server at once. */
void sim_survivors_on_second_sigterm(void);

/* Whether some fault has ended a process, or cut it off, without the time to hand anything over. */
bool sim_survivors_may_be_lost(void);

/* The running head has loaded the job, and goes on after `step`. Call it before the oracle hears of that. */
void sim_survivors_on_loaded(uint64_t step);
