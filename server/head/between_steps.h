/* With the update on the workers, they have the only copies of the training state, and can give or load it
 * only between two steps. These are the rules for all that waits for such a moment, and keeps the next step
 * from beginning: handovers, checkpoints, pauses and stops. None of them moves the job to another state. */
#pragma once

#include "server/head/job.h"

/* Whether the job would lose steps if it stopped now, and will not if it waits. */
bool dsp_between_steps_delays_stop(const struct dsp_head_job *j);

/* Whether no worker in the job has the last step's training state, and no checkpoint is getting it. */
bool dsp_between_steps_has_lost_state(const struct dsp_head_job *j);

/* Whether the job is to be loaded again now: for that reason, or because its layout must grow. */
bool dsp_between_steps_needs_reload(const struct dsp_head_job *j);

/* Does what is due, and tells the ledger whether the next step must wait. Returns whether it did anything. */
bool dsp_between_steps_advance(struct dsp_head_job *j);
