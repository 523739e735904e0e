/* The processes that dsrun keeps on this node: any head, its other daemons and its workers. The table starts,
 * counts and signals them by role. The supervisor decides when. */
#pragma once

#include "server/ctl/launch.h"
#include "server/ctl/restarts.h"

#define DSP_GRACE_S 5 /* Between SIGTERM and SIGKILL. */

/* Roles are bits, so that a call can name several. */
enum dsp_process_role {
    DSP_PROCESS_HEAD = 1,
    DSP_PROCESS_SHARD = 2,
    DSP_PROCESS_WORKER = 4,
    DSP_PROCESS_RELAY = 8, /* A daemon without a shard. The job goes on without it, if more slowly. */
    DSP_PROCESS_BUT_HEAD = DSP_PROCESS_SHARD | DSP_PROCESS_WORKER | DSP_PROCESS_RELAY,
    DSP_PROCESS_ANY = DSP_PROCESS_HEAD | DSP_PROCESS_BUT_HEAD,
};

struct dsp_process {
    enum dsp_process_role role;
    uint32_t shard, index; /* As for dsp_launch_daemon(). */
    char name[32];         /* For messages. */
    struct dsp_child child;
    struct dsp_restarts restarts;
    double started_s;   /* This and all other times are dsp_awake_s()'s. */
    double restart_s;   /* When it is to be started again; 0 if it runs, or is not to be. */
    pid_t joined_pid;   /* The process of its group that the job lists; 0 until it has been seen there. */
    double dropped_s;   /* When the job ceased to list that process; 0 if it has not. */
    char *failure;      /* What a script's worker has said of its failure, until that is shown; or NULL. */
    char *last_failure; /* The one before. */
    bool was_evicted;   /* By an operator, so it is not started again. */
};

struct dsp_processes {
    const struct dsp_launch *launch;
    struct dsp_process *items; /* They never move. The first is the head, whether or not it runs here. */
    size_t count;
    bool has_daemons; /* Their entries have been made, if there are any. */
    int next_signal;  /* 0 until dsp_processes_terminate(). */
    double next_signal_s;
};

/* Makes an entry for each process that `launch` asks of this node, and starts none. `launch` is borrowed. */
struct dsp_processes dsp_processes_make(const struct dsp_launch *launch);

/* Adds this node's daemons for a job of so many shards, if `launch` has left that to the head. Others have
 * started `here` of those on this machine. */
void dsp_processes_add_daemons(struct dsp_processes *t, uint32_t shards, uint32_t replicas, uint32_t here);

/* Adds what this node lacks of the daemons that only replicas need: the second of a job with one shard, and
 * an extra one if the node would have none, as when its head has moved. */
void dsp_processes_add_for_replicas(struct dsp_processes *t, uint32_t shards, uint32_t replicas);
void dsp_processes_free(struct dsp_processes *t);

/* Starts a process that is not running, for the first time or again. */
enum dsp_status dsp_processes_start(struct dsp_processes *t, struct dsp_process *p, struct dsp_error *err);

size_t dsp_processes_running(const struct dsp_processes *t, unsigned roles);
size_t dsp_processes_awaiting_restart(const struct dsp_processes *t, unsigned roles);
void dsp_processes_signal(const struct dsp_processes *t, unsigned roles, int number);

/* Marks them as yet to join, so that their absence from the job does not count as having been dropped. */
void dsp_processes_expect_rejoin(struct dsp_processes *t, unsigned roles);

/* Has all but the head sent SIGTERM, and later SIGKILL, by dsp_processes_send_due_signals(). */
void dsp_processes_terminate(struct dsp_processes *t);
void dsp_processes_send_due_signals(struct dsp_processes *t);
