/* Comparing two runs by their steps.jsonl. */
#pragma once

#include "common/error.h"

/* Takes two job directories, and prints the first step at which they part, or how far they agree. Returns
 * DSP_ERR_MISMATCH if they part. Timings and workers do not count, nor do steps or fields that only one of
 * them has.
 */
enum dsp_status dsp_diff_jobs(FILE *out, const char *first, const char *second, struct dsp_error *err);
