/* What dsrun's files share:
 *
 *     dsrun.c   starting processes, signals, and the loop
 *     roll.c    what the head says of the job, and of our processes in it
 *     exits.c   what follows when one of them exits
 *
 * The node that runs the head decides the job's fate. Any other is a follower: it learns from the head how
 * the job goes, and fails only if the job cannot go on, so that Slurm may end every node when one fails. */
#pragma once

#include "server/client.h"
#include "server/ctl/launch.h"
#include "server/ctl/screen.h"

#define DSP_GRACE_S 5 /* Between SIGTERM and SIGKILL. */

struct dsp_slot {
    struct dsp_child child;
    uint32_t restarts;
    pid_t member;     /* The process of a worker's group that joined the job, once that is known. */
    double dropped_s; /* Since when the job has no longer listed that; 0 if it does. */
};

struct dsp_run {
    const struct dsp_launch *launch;
    struct dsp_target target;
    struct dsp_screen screen;
    int signals;

    /* The head, this node's other shards and its workers, as far as they have been started. A follower's
     * first stays empty. */
    struct dsp_slot *slots;
    size_t slot_count, first_worker, others_alive, workers_alive;
    pid_t daemon_pid;

    /* What the head has said. */
    bool reachable, training, ended, streams, rewinds;
    double moving_s;      /* When it was last not waiting for a worker that will never come. */
    double doubt_until_s; /* For a follower: till when an end may be that of an earlier run. */

    int exit_status;   /* That of the first failure. */
    bool late_failure; /* A worker's command failed after the job's end. */
    bool interrupted, muted;
    int next_signal; /* For those that outstay a failure. */
    double next_signal_s;
    double remind_s; /* When to say that workers outlast the job; 0 for never. */
};

/* Whether processes may still be started. */
static inline bool dsp_run_goes_on(const struct dsp_run *r)
{
    return !r->ended && !r->interrupted && r->exit_status == 0 &&
           (r->launch->follows || r->slots[0].child.pid);
}

/* dsrun.c */

/* Returns false after giving up. */
bool dsp_run_start(struct dsp_run *r, size_t index);
void dsp_run_give_up(struct dsp_run *r, int exit_status, const char *why);

/* All but the head get SIGTERM, and later SIGKILL. */
void dsp_run_end_others(struct dsp_run *r);

/* roll.c */

/* Asks for the status, and acts on it. That includes starting the shards and the workers. */
void dsp_roll_call(struct dsp_run *r);

/* The slots from `first` on are no longer expected to be in the job, until they have been seen there again.
 */
void dsp_roll_forget(struct dsp_run *r, size_t first);

/* Has the head drain this node's workers. Any that it cannot gets SIGTERM. */
void dsp_roll_drain(struct dsp_run *r);

/* exits.c */

void dsp_run_on_exit(struct dsp_run *r, size_t index);
