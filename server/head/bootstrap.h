/* Gets a model into the shards, and the samples' lengths into the ledger.
 *
 * A new job takes its spec and its parameters from its first worker. A job that has a checkpoint takes both
 * from there, and only the lengths from its first worker. A rollback is the same as a restart, so it needs no
 * protocol of its own: workers join again as if they were new.
 *
 * If the update is on the workers, the shards need nothing from a checkpoint. A first worker that has a newer
 * training state then gives the job its position too. */
#pragma once

#include "server/head/checkpointer.h"
#include "server/head/survivors.h"

struct dsp_bootstrap {
    struct dsp_steps *steps;
    struct dsp_checkpointer *checkpointer;

    const struct dsp_checkpoint *from;    /* NULL for a new job. */
    struct dsp_checkpoint found;          /* What `from` points to after a rollback. */
    struct dsp_error error;               /* Of looking for that. */
    const struct dsp_checkpoint *checked; /* One that is known to be the newest and whole, or NULL. */
    bool validated;                       /* Its step has all its scores. */
    uint32_t returning;                   /* How many workers are likely to come back. */
    struct dsp_survivors survivors;
    bool keeps_logs;       /* The daemons' copies may yet have the steps after the checkpoint. */
    uint64_t reached_step; /* The last that the job is known to have got to, before it was loaded again. */
    uint64_t reloads,
        steps_lost; /* How often this head has loaded the job again, and what going back has cost. */

    struct dsp_worker_entry *worker; /* The first one, until it has sent everything. */
    size_t parts_due;                /* Of its initial parameters and user state. */
};

/* Notes where the job stands, and how many workers it has, before it drops its ledger. */
void dsp_bootstrap_remember(struct dsp_bootstrap *b);

/* Finds the newest checkpoint and rewinds the logs to it, on the disk queue. It ends in
 * DSP_HEAD_CHECKPOINT_FOUND, with `from` set if that succeeded. */
void dsp_bootstrap_find_checkpoint(struct dsp_bootstrap *b);

/* The rewinding alone, for a head that has been given its checkpoint. */
void dsp_bootstrap_rewind_logs(struct dsp_bootstrap *b, const struct dsp_checkpoint *to);

/* Puts the head back to where `from` has it. */
enum dsp_status dsp_bootstrap_restore_head(struct dsp_bootstrap *b, struct dsp_error *err);

/* The same for a state that the shards have already, and no checkpoint. It takes that over as `from`. */
enum dsp_status dsp_bootstrap_recover(struct dsp_bootstrap *b, struct dsp_checkpoint *state, bool validated,
                                      struct dsp_error *err);

/* The `init` for the spec, without a shard's number. */
Dsp__Init dsp_bootstrap_describe_model(const struct dsp_steps *s);

/* Copies the vectors of `from` to the shards. It ends in DSP_HEAD_CHECKPOINT_RESTORED. */
void dsp_bootstrap_restore_shards(struct dsp_bootstrap *b);

/* Makes a queued worker the first. `config_at_fault` is as in dsp_spec_build(). */
enum dsp_status dsp_bootstrap_begin(struct dsp_bootstrap *b, struct dsp_worker_entry *w,
                                    bool *config_at_fault, struct dsp_error *err);

/* Starts the ledger and returns true, if the first worker has sent everything. A worker that has
 * thereby proved unfit is sent away. */
bool dsp_bootstrap_finish(struct dsp_bootstrap *b);

/* Forgets the first worker and all that it has brought. */
void dsp_bootstrap_abandon(struct dsp_bootstrap *b);

/* As dsp_survivors_choose(). Only a job that resumes with the update on the workers has survivors. */
struct dsp_worker_entry *dsp_bootstrap_choose_survivor(const struct dsp_bootstrap *b, double *until_s);

/* Whether the job had got further than its checkpoint, so that only a survivor has its last step. */
static inline bool dsp_bootstrap_lacks_steps(const struct dsp_bootstrap *b)
{
    return b->from && b->survivors.logged_step > b->from->position.step;
}
