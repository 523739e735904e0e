/* The `set`, `pause` and `resume` commands: checks each against the running job, and puts it into effect. The
 * caller has the change log flushed afterwards. */
#pragma once

#include "server/head/job.h"

/* A rate that is set `by_worker` is a result of the training, so it stays out of changes.jsonl, and a
 * rollback undoes it.
 * `*from_step` is the first step of a change that does go there. */
enum dsp_status dsp_set(struct dsp_head_job *j, const char *key, json_t *value, bool by_worker,
                        uint64_t *from_step, struct dsp_error *err);

void dsp_set_paused(struct dsp_head_job *j, bool paused);
