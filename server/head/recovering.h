/* How long a job waits for its recovery, and what it does when that fails. recovery.h has the recovery
 * itself, and job.c makes the moves. */
#pragma once

#include "server/head/job.h"

/* Whether the job has been in its present state for worker_timeout_s. */
bool dsp_recovering_has_lasted(const struct dsp_head_job *j);

/* Whether a worker that asks for the job must wait, because the head does not know yet where that stands. */
bool dsp_recovering_defers_workers(const struct dsp_head_job *j);

/* Whether the job is to end without the daemons' copies. */
bool dsp_recovering_gives_up(const struct dsp_head_job *j);

/* Ends a recovery that has failed or is given up, so that the job can roll back. */
void dsp_recovering_fall_back(struct dsp_head_job *j, bool gives_up);
