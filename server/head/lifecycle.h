/* The job's life, as the head leads it. docs/architecture.md has the diagram, and job.c makes every move. */
#pragma once

#include "common/error.h"

enum dsp_head_state {
    DSP_HEAD_AWAIT_SHARDS, /* Some shard has no daemon. */
    DSP_HEAD_RESTORING,    /* A checkpoint's vectors are being copied to the shards. */
    DSP_HEAD_AWAIT_FIRST_WORKER,
    DSP_HEAD_LOADING,  /* The first worker is sending the samples' lengths and, to a new job, the parameters.
                        */
    DSP_HEAD_TRAINING, /* The ledger runs the job. */

    DSP_HEAD_ROLLBACK_PENDING, /* A shard was lost, and a checkpoint that was under way has yet to end. */
    DSP_HEAD_RECOVERING,       /* The job has replicas, and is being taken up from the daemons' copies. */
    DSP_HEAD_ROLLING_BACK,     /* The newest checkpoint is being found and checked. */

    /* A job ends in this order, so that whoever hears of the end finds every file in place. */
    DSP_HEAD_FINAL_SAVE,
    DSP_HEAD_EXPORTING,
    DSP_HEAD_WRITING_STATUS,
    DSP_HEAD_AWAIT_DISK, /* One of those three has failed, and they are about to be tried again. */
    DSP_HEAD_RELEASING,  /* Workers are pulling the final parameters. */
    DSP_HEAD_LINGERING,  /* Peers that are between two tries to connect get the time to hear of the end. */
    DSP_HEAD_EXITING,
};

struct dsp_lifecycle {
    enum dsp_head_state state;
    double since_s; /* Of the last move. */

    /* Why the job is to end, even if it must roll back first. The code is DSP_OK if nothing has asked for
     * that, DSP_DONE for a plain stop, and DSP_ERR_LOST for a signal. */
    struct dsp_error stop;
    bool stopped_on_request;
    int signal; /* The first that came, or 0. */

    /* How far the operator is with ending a job that cannot write its files. SIGTERM has no say in that,
     * since Slurm and dsrun may each send one. */
    enum { DSP_PATIENT, DSP_INTERRUPTED, DSP_GIVEN_UP } patience;

    struct dsp_error device_error; /* Of the head's own shard. */
    struct dsp_error outcome;      /* From DSP_HEAD_FINAL_SAVE on. */
};

void dsp_lifecycle_move(struct dsp_lifecycle *life, enum dsp_head_state state);

/* What a peer is told when it is turned away from a job that has ended. */
enum dsp_status dsp_lifecycle_end_reason(const struct dsp_lifecycle *life, struct dsp_error *why);

/* No further step will be trained, unless a shard is lost before the last one is saved. */
static inline bool dsp_lifecycle_is_ending(const struct dsp_lifecycle *life)
{
    return life->state >= DSP_HEAD_FINAL_SAVE;
}

/* The job's files are complete, and anyone may be told how it ended. */
static inline bool dsp_lifecycle_has_ended(const struct dsp_lifecycle *life)
{
    return life->state >= DSP_HEAD_RELEASING;
}

static inline bool dsp_lifecycle_is_rolling_back(const struct dsp_lifecycle *life)
{
    return life->state >= DSP_HEAD_ROLLBACK_PENDING && life->state <= DSP_HEAD_ROLLING_BACK;
}
