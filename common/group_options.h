/* The options of parameter groups that a worker's script changes while the job runs. They travel and are
 * stored as a JSON list with an object for each group, such as [{"lr": 0.1}, {"beta1": 0.8, "eps": 1e-6}]. */
#pragma once

#include <jansson.h>

#include "common/optimizer.h"

/* `options` may come from anywhere. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_group_options_check(json_t *options, size_t group_count, struct dsp_error *err);

/* Overrides `o` with what `options`, which is checked or NULL, has for that group. */
void dsp_group_options_apply(const json_t *options, size_t group, struct dsp_optimizer *o);
