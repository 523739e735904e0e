/* Whether a worker's model is the job's. */
#pragma once

#include "proto/frame.h"

/* Fails with DSP_ERR_MISMATCH, and names the first difference. Both must have passed dsp_layout_make(). */
enum dsp_status dsp_manifest_match(const Dsp__Manifest *job, const Dsp__Manifest *worker,
                                   struct dsp_error *err);
