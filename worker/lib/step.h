/* The caller's side of a step: waiting for a micro-batch, and reporting on it. The parameters change and the
 * gradient is cleared only here, inside the caller's own calls. Each function does what dsparam.h says of the
 * call of that name, and needs the lock. */
#pragma once

#include "worker/lib/worker.h"

enum dsp_status dsp_step_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err);
bool dsp_step_is_ready(const struct dsp_worker *w);
struct dsp_batch dsp_step_describe(const struct dsp_worker *w, const struct dsp_leased_batch *leased);

enum dsp_status dsp_step_report(struct dsp_worker *w, const struct dsp_result *result, struct dsp_error *err);
enum dsp_status dsp_step_out_of_memory(struct dsp_worker *w, struct dsp_error *err);
enum dsp_status dsp_step_drop_sum(struct dsp_worker *w, struct dsp_error *err);

enum dsp_status dsp_step_hold(struct dsp_worker *w, bool hold, struct dsp_error *err);
enum dsp_status dsp_step_attend(struct dsp_worker *w, struct dsp_error *err);
