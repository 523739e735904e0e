/* Fills the head's disk for a while, and checks what the job promises then. That the job ends as it would
 * have, with whole logs and the right export, is checked for every run by cluster.c. */
#pragma once

#include "tests/sim/cluster.h"
#include "tests/sim/requests.h"

void sim_full_disk_begin(void);

/* The fault, on which the operator may try to stop the job. The slot plays no part in it. */
void sim_full_disk_inject(struct sim_slot *s, double until_s);

/* Call these when the ledger commits a step, and when it ends. The second fills some runs' disks. */
void sim_full_disk_on_commit(void);
void sim_full_disk_on_end(void);

/* Whether `error` is a fair reply to a change or a stop, because the disk has been full, has stalled, or is
 * closed to a head that has been replaced. */
bool sim_full_disk_explains(const struct sim_request *r, const char *error);
