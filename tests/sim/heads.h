/* Follows which process is the head, and checks that there are never two: one that has been replaced writes
 * nothing in the job directory, and lets nobody see a step that its successor lacks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tests/sim/world/kernel.h"

/* `on_new_head` is called, in that process, when a head has got the job directory. */
void sim_heads_begin(void (*on_new_head)(void));
/* The last that has, or NULL. */
const struct sim_process *sim_heads_current(void);
uint64_t sim_heads_current_term(void);
/* Whether the running process had it before that one. */
bool sim_head_is_replaced(void);

/* Call it when the running head has decided after which step the job goes on, or ends. */
void sim_heads_on_loaded(void);
/* Whether a later head than that one has. What it decides then does not count. */
bool sim_head_is_superseded(const struct sim_process *head);

/* Call it when the running head's ledger commits a step, which nobody may see yet in a job with replicas. */
void sim_heads_on_commit(void);

/* For sim_disk. */
void sim_heads_check_rename(const char *path);
void sim_heads_check_write(int fd);
