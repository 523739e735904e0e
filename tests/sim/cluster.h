/* The job's processes, and a supervisor that starts each again until the job has trained all that it has. So
 * it runs a job again that was stopped, or that ended without a stream. It fails the seed if a process exits
 * for no good reason. */
#pragma once

#include "tests/sim/job.h"
#include "tests/sim/trainer.h"
#include "tests/sim/world/kernel.h"
#include "tests/sim/world/network.h"

/* A place that one process after another fills. */
struct sim_slot {
    char name[16];
    unsigned machine, node;      /* The node is the slot's index, unless it is the head's and has moved. */
    struct sim_process *process; /* NULL between two. */
    double started_s;
    bool terminated;
    bool retired;               /* Its process saw the job to its end. */
    struct sim_trainer trainer; /* A worker's. */
};

extern struct sim_cluster {
    struct sim_slot
        slots[SIM_MAX_SHARDS + SIM_MAX_RELAYS + SIM_MAX_WORKERS]; /* The head first, and in that order. */
    unsigned slot_count;
    bool has_ended;      /* Some run has finished, or has failed for a good reason. */
    unsigned ended_runs; /* Those that finished, but left something to train. */
} sim_cluster;

/* Starts the processes of `sim_job`, in any order. `config_path` is borrowed. */
void sim_cluster_begin(const char *config_path);
bool sim_cluster_is_over(void); /* It has finished, and every process has gone. */

static inline bool sim_cluster_has_finished(void)
{
    return sim_cluster.slots[0].retired;
}

static inline struct sim_slot *sim_slot_of(const struct sim_process *p)
{
    return &sim_cluster.slots[p->node == SIM_SPARE_NODE ? 0 : p->node];
}

static inline bool sim_slot_is_worker(const struct sim_slot *s)
{
    return s >= sim_cluster.slots + sim_job.daemons;
}

static inline bool sim_slot_only_relays(const struct sim_slot *s)
{
    return s >= sim_cluster.slots + sim_job.holders && !sim_slot_is_worker(s);
}

/* SIGKILL and SIGTERM. The slot must have a process. */
void sim_slot_kill(struct sim_slot *s);
void sim_slot_terminate(struct sim_slot *s);

/* Starts another process in the slot, and leaves the old one alive until then. Without replicas, only a
 * shard's may still run. */
void sim_slot_abandon(struct sim_slot *s, double death_s);
