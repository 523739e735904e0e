/* From the job's config to a task whose tensors live in libdsparam's buffers. */
#pragma once

#include "dsparam.h"
#include "worker/models/task.h"

/* Opens the job's task on `d`, declares its tensors in the groups that "dsparam.model.no_decay" asks for, and
 * gives them the worker's buffers. `*out` is set once there is a task to close, even if the rest then fails.
 * `stream` is a path to train on instead of the config's data, or NULL. */
enum dsp_status dsp_declare_task(struct dsp_worker *w, const char *stream, struct dsp_device *d,
                                 struct dsp_task **out, struct dsp_error *err);
