/* Takes checkpoints without stopping the job.
 *
 * The shards' vectors are copied to a draft while workers compute the next step, and only that step's commit
 * waits for the copy. Syncing and checksums then go on in the background. They are on the disk queue, and so
 * come after the lines of the steps that are saved. */
#pragma once

#include "server/head/steps.h"
#include "server/head/transfer.h"

struct dsp_checkpointer {
    struct dsp_steps *steps;
    struct dsp_transfers *transfers;
    struct dsp_save *current; /* The checkpoint that is being written, or NULL. */
    struct dsp_save *next;    /* One that is waiting to be, or NULL. */

    uint64_t saved_step;    /* Of the newest checkpoint, or DSP_NO_VERSION. */
    struct dsp_error error; /* Of the last try. */
    double last_try_s;
};

/* Has the last committed step saved, which leads to a DSP_HEAD_CHECKPOINT_SAVED. If that step is saved
 * already, nothing happens. */
void dsp_checkpointer_request(struct dsp_checkpointer *c);

/* Call it when a step has been applied. If a checkpoint is due, it is taken once the main worker is done with
 * that step. */
void dsp_checkpointer_after_step(struct dsp_checkpointer *c);

/* Starts the next checkpoint if it can start, and tells the ledger whether a commit must wait. Returns
 * whether it told the ledger anything. */
bool dsp_checkpointer_advance(struct dsp_checkpointer *c);

/* Fails the checkpoint that has not started, if there is one. */
void dsp_checkpointer_cancel(struct dsp_checkpointer *c, const struct dsp_error *why);

/* Whether a checkpoint has yet to read the shards' vectors. */
bool dsp_checkpointer_needs_shards(const struct dsp_checkpointer *c);

static inline bool dsp_checkpointer_is_up_to_date(const struct dsp_checkpointer *c)
{
    return c->saved_step == c->steps->ledger.committed;
}
