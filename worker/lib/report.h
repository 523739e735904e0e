/* What the caller says of a batch that it has been given. Each function does what dsparam.h says of the call
 * of that name, and needs the lock. */
#pragma once

#include "worker/lib/worker.h"

enum dsp_status dsp_step_report(struct dsp_worker *w, const struct dsp_result *result, struct dsp_error *err);
enum dsp_status dsp_step_out_of_memory(struct dsp_worker *w, struct dsp_error *err);
enum dsp_status dsp_step_drop_sum(struct dsp_worker *w, struct dsp_error *err);
