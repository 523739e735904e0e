/* What the head tells followers of each step. With the update on the workers, that includes the job's
 * position, so that any of them can show a new head where the job stands. */
#pragma once

#include "server/head/main_role.h"
#include "server/head/step_log.h"

/* A position goes to every worker in every step, so it leaves out blobs that come to more than this. */
#ifndef DSP_POSITION_BLOB_BYTES /* The simulator makes it small. */
#define DSP_POSITION_BLOB_BYTES ((size_t)1 << 20)
#endif

struct dsp_followers {
    struct dsp_workers *workers;
    const struct dsp_ledger *ledger;
    const struct dsp_step_log *log;
    const struct dsp_main_role *main_role;

    uint64_t saved_step;                 /* Of the newest checkpoint, or DSP_NO_VERSION; */
    struct dsp_user_states saved_states; /* and the blobs in it. */

    uint64_t origin, resumed_at_ms; /* As in a Position, for the step that the ledger last committed. */
    uint64_t adopted_step;          /* That of the worker from which the job last went on, or 0. */
    bool layout_requested;
    struct {
        uint64_t invitation, step, count; /* The last two are the job's at the time. */
    } guests_request;                     /* The last for a layout. */
};

/* A worker is to train a frozen tensor. The new layout comes from a worker with the job's key, so it fails
 * for a guest that has asked before in vain. `count` is that of the present layout. */
enum dsp_status dsp_followers_on_layout_request(struct dsp_followers *f, const struct dsp_worker_entry *w,
                                                uint64_t count, struct dsp_error *err);

/* Takes note of the newest checkpoint. `c` is NULL if there is none. */
void dsp_followers_on_saved(struct dsp_followers *f, const struct dsp_checkpoint *c);

/* The job's position. If its blobs exceed `blob_bytes` it has none, and needs a checkpoint of its own step.
 * Release it with dsp_message_free(). */
Dsp__Position *dsp_followers_position(const struct dsp_followers *f, size_t blob_bytes);

/* Whether a worker that is joining has the job's training state. */
bool dsp_followers_is_current(const struct dsp_followers *f, const struct dsp_worker_entry *w);

/* Whether such a worker is still on its way in, after the job was loaded. */
bool dsp_followers_are_returning(const struct dsp_followers *f);

/* Both go to every follower, unless the first is given `only`. The second needs the log's complete record. */
void dsp_followers_send_begin(const struct dsp_followers *f, const struct dsp_worker_entry *only);
void dsp_followers_send_end(struct dsp_followers *f, bool wants_digests);
