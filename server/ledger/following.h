/* The rules for followers: workers that run code of their own before and after every step, as all must if the
 * update is on the workers.
 *
 * A step is begun only once the leader is done with the last, so whatever it does between two steps, such as
 * stopping the job, finds nobody inside the next. That is also when it hands over its training state. The
 * other followers may be later: only the pushes wait for them, since a push overwrites what they pull. */
#pragma once

#include "server/ledger/data.h"

/* The main worker, if it follows. Failing that, it is any worker but a guest if the update is on the workers,
 * or NULL. */
const struct dsp_ledger_worker *dsp_following_leader(const struct dsp_ledger *l);

/* Whether all of them are done with the last commit. */
bool dsp_following_all_done(const struct dsp_ledger *l);

/* Whether the job may go on from the last commit, to another step or to its end. */
bool dsp_following_may_go_on(const struct dsp_ledger *l);

/* Whether the workers are between two steps, or inside one that has come to a halt. */
bool dsp_following_is_at_rest(const struct dsp_ledger *l);

/* Whether the head keeps the open step as it is. That may be for workers that are coming back to it, without
 * whom it must not be sealed. */
static inline bool dsp_following_is_held(const struct dsp_ledger *l)
{
    return l->config->update_on_workers && l->open.begun && l->awaits_checkpoint;
}

/* Whether the update is on the workers, and none that has the training state means to stay. */
bool dsp_following_all_leave(const struct dsp_ledger *l);

/* For a draining follower: whether it may go now, and whether it may be given more of the open step. */
bool dsp_following_may_release(const struct dsp_ledger *l, const struct dsp_ledger_worker *w);
bool dsp_following_may_assign(const struct dsp_ledger *l, const struct dsp_ledger_worker *w);

/* How the job waits for a follower that is not done with the last commit. */
enum dsp_awaited dsp_following_awaited(const struct dsp_ledger *l, const struct dsp_ledger_worker *w);

/* For how long it waits in DSP_AWAITED_LAGGARD. */
double dsp_following_patience_s(const struct dsp_ledger *l, const struct dsp_ledger_worker *w);

/* These change the ledger. Call the last once the waits are marked. */
void dsp_following_begin_step(struct dsp_ledger *l);
void dsp_following_on_done(struct dsp_ledger *l, struct dsp_ledger_worker *w, uint64_t step);
void dsp_following_note_halt(struct dsp_ledger *l);
