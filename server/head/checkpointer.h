/* Takes checkpoints without stopping the job.
 *
 * The shards' vectors are copied to a draft while workers compute the next step, and only that step's commit
 * waits for the copy. Syncing and checksums then go on in the background. They are on the disk queue, and so
 * come after the lines of the steps that are saved. A checkpoint that fails is tried again soon, and
 * one that the disk keeps waiting is given up, so that training goes on.
 *
 * If the update is on the workers, what is copied is the leader's training state, and it is the next step's
 * beginning that waits. */
#pragma once

#include "server/head/handover.h"
#include "server/head/parts.h"

struct dsp_checkpointer {
    struct dsp_steps *steps;
    struct dsp_transfers *transfers;
    struct dsp_handover *handover;
    struct dsp_disk_watch *watch;
    struct dsp_save *current; /* The checkpoint that is being written, or NULL. */
    struct dsp_save *next;    /* One that is waiting to be, or NULL. */
    bool holds_commits;       /* Its owner wants nothing committed until the last step is on disk. */

    uint64_t saved_step;    /* Of the newest checkpoint, or DSP_NO_VERSION. */
    struct dsp_error error; /* Of the last try. */
    double last_try_s;
    double retry_s; /* When to make up for a failure, or 0. */

    double held_since_s; /* When the step that is ready to be committed began to wait for a save, or 0. */
    double held_s;       /* How long steps have waited since the last try ended. */
    double cost_s;       /* How long they waited for the last checkpoint that was saved. */
};

/* Starts afresh from the checkpoint of that step, or from DSP_NO_VERSION. Nothing may be under way. */
void dsp_checkpointer_reset(struct dsp_checkpointer *c, uint64_t saved_step);

/* The time from one checkpoint to the next, or 0 if they are not taken by time. */
double dsp_checkpointer_period_s(const struct dsp_checkpointer *c);

/* Has the last committed step saved, which leads to a DSP_HEAD_CHECKPOINT_SAVED. If that step is saved
 * already, nothing happens. */
void dsp_checkpointer_request(struct dsp_checkpointer *c);

/* Call it when a step has been applied. If a checkpoint is due, it is taken once the main worker is done with
 * that step. */
void dsp_checkpointer_after_step(struct dsp_checkpointer *c);

/* Starts the next checkpoint if it can start, and tells the ledger whether a commit must wait for the disk.
 * Returns whether it told the ledger anything. */
bool dsp_checkpointer_advance(struct dsp_checkpointer *c);

/* Whether the job must stay at its last commit for a checkpoint's sake. */
bool dsp_checkpointer_holds_job(const struct dsp_checkpointer *c);

/* Fails the checkpoint that has not started, if there is one. */
void dsp_checkpointer_cancel(struct dsp_checkpointer *c, const struct dsp_error *why);

/* Whether a checkpoint has yet to read the shards' vectors; and whether it has also started. */
bool dsp_checkpointer_needs_shards(const struct dsp_checkpointer *c);
bool dsp_checkpointer_is_copying(const struct dsp_checkpointer *c);

/* The parts that are being written, or NULL. */
struct dsp_parts *dsp_checkpointer_parts(const struct dsp_checkpointer *c);

static inline bool dsp_checkpointer_is_up_to_date(const struct dsp_checkpointer *c)
{
    return c->saved_step == c->steps->ledger.committed;
}
