/* dsrun's decisions: when to start, restart and end this node's processes, and with which status to exit.
 *
 * The node that runs the head decides the job's fate. Any other is a follower: it learns from the head how
 * the job goes, and fails only if the job cannot go on, so that Slurm may end every node when one fails. With
 * replicas, the two can change places (succession.h). */
#pragma once

#include "server/ctl/head_watch.h"
#include "server/ctl/progress_bar.h"
#include "server/ctl/succession.h"

enum dsp_run_state {
    DSP_RUN_AWAITING_HEAD, /* No shard server or worker has been started. */
    DSP_RUN_STARTING,      /* They have. One that exits before training begins fails the run. */
    DSP_RUN_TRAINING,      /* A process that dies is restarted. */
    DSP_RUN_INTERRUPTED,   /* A signal has come, and the job is being saved or left. */
    DSP_RUN_ENDED,         /* The job has ended. Workers' commands may take as long as they like. */
    DSP_RUN_FAILED,        /* The exit status is fixed, and the processes are being ended. */
};

/* The loop reads the fields, reaps the children and writes above the bar. Only these functions change the
 * rest. */
struct dsp_supervisor {
    enum dsp_run_state state;
    struct dsp_processes processes;
    struct dsp_status_poll poll;
    struct dsp_head_watch watch;
    struct dsp_succession succession;
    struct dsp_progress_bar bar;
    int exit_status;
    unsigned signal_count;
    bool muted;           /* The children's output would only repeat a failure that has been shown. */
    bool has_idle_script; /* One has ended without training, and the others should too. */
    char *failure;        /* A script's latest traceback, which ends the output of a run that fails. */
    double moving_s;      /* When the job was last seen not to be stalled. */
    double reminder_s;    /* When to say that workers outlast the job; 0 for never. */
};

/* Starts the head, if this node has it. `launch` is borrowed, and `s` must not move until it is closed. */
void dsp_supervisor_open(struct dsp_supervisor *s, struct dsp_launch *launch);
void dsp_supervisor_close(struct dsp_supervisor *s);

/* Whether nothing runs, and nothing is left to start. */
bool dsp_supervisor_is_done(const struct dsp_supervisor *s);

/* Asks for the job's status, and acts on it. That includes starting the shard servers and the workers,
 * for the first time or again, and killing a head that is frozen. */
void dsp_supervisor_poll(struct dsp_supervisor *s);

/* For SIGINT, SIGTERM and SIGHUP. */
void dsp_supervisor_on_signal(struct dsp_supervisor *s, int number);

/* For a process that has just been reaped. */
void dsp_supervisor_on_exit(struct dsp_supervisor *s, struct dsp_process *p);

/* Call it on every turn of the loop. */
void dsp_supervisor_check_deadlines(struct dsp_supervisor *s);
