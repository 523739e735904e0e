/* Sums by name. A worker adds up those of its share, and the head those of the step. */
#pragma once

#include "proto/frame.h"

#define DSP_METRIC_NAME_LIMIT 100

/* Start them as DSP__METRICS__INIT. A failure, for a bad name or one too many, changes nothing. */
enum dsp_status dsp_metrics_add(Dsp__Metrics *m, const char *name, double value, struct dsp_error *err);

/* Leaves them empty, and fit for use. */
void dsp_metrics_clear(Dsp__Metrics *m);
