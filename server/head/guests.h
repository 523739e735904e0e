/* What a guest may ask of the head: to train, and to hear how the job goes.
 *
 * It may spoil its own sums, as any worker may. It may not steer the job, hold a shard, become the main
 * worker or supply state, which others would load and might run. Every frame of a guest's is checked here
 * before anything else sees it, against a list of what is allowed, so a new kind of frame is refused until it
 * is added. admin.c has the commands that a guest may give. */
#pragma once

#include "server/head/workers.h"

#define DSP_ONLY_TRAINS "a guest may only train, so it cannot "

/* Fails with what the guest may not do. Close its connection then. */
enum dsp_status dsp_guest_check_frame(const struct dsp_conn *c, const Dsp__Frame *frame,
                                      struct dsp_error *err);

/* Warns, once for each worker, when a step leaves the job's user state behind its guests'. Call it on a
 * commit.
 */
void dsp_guests_warn_of_withheld_state(const struct dsp_workers *all, const struct dsp_commit *c);
