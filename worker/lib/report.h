/* What the caller says of a batch that it has been given. These are the bodies of dsp_worker_report(),
 * dsp_worker_out_of_memory() and dsp_worker_drop_sum(), and need the lock. */
#pragma once

#include "worker/lib/worker.h"

enum dsp_status dsp_report_result(struct dsp_worker *w, const struct dsp_result *result,
                                  struct dsp_error *err);
enum dsp_status dsp_report_out_of_memory(struct dsp_worker *w, struct dsp_error *err);
enum dsp_status dsp_report_spoilt_sum(struct dsp_worker *w, struct dsp_error *err);
