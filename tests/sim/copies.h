/* The promise of a job with replicas: no step that anyone has seen is undone while a copy of each shard
 * lives.
 *
 * A copy counts once the head has listed it in the job directory, which is when status begins to count it.
 * It lives until its process dies, or another is started in that one's place, whatever the head has it do. So
 * that a head cannot keep the promise by listing little, a job that is left in peace must have two of each.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tests/sim/coverage.h"
#include "tests/sim/world/kernel.h"

void sim_copies_begin(void);

/* A worker or the operator has been shown that this step is committed. */
void sim_copies_on_seen(uint64_t step);
/* The process has died, or has been given up for dead. */
void sim_copies_on_gone(const struct sim_process *p);
/* Call it whenever a file has been renamed to `path`, which may be the list. */
void sim_copies_on_renamed(const char *path);
/* The job goes on after this step, or has finished after it. */
void sim_copies_check_kept(uint64_t step);
/* The caller has taken the job from this head, which still had the lock. */
void sim_copies_check_take_over(const struct sim_process *head);
/* Whether some shard has ever been without a copy. Until then, the job has only one history. */
bool sim_copies_were_ever_lost(void);

/* It is false of every point until a step has been seen. */
bool sim_copies_job_is_at(enum sim_point point);
