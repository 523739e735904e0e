/* What the self-test checks: every operation of a device, at sizes around those where a kernel takes another
 * path. */
#pragma once

#include "worker/dsworker/self_test/harness.h"

struct dsp_check {
    const char *name;
    dsp_case_fn *run;
    const size_t (*shapes)[3]; /* Their meaning is up to `run`. */
    size_t shape_count;
    /* A precision is a type for matrix products, which not every device can vary. */
    enum { DSP_CHECK_FP32, DSP_CHECK_EVERY_TYPE, DSP_CHECK_EVERY_PRECISION } types;
    bool variant; /* As in struct dsp_case. */
};

/* Ends with one that has no name. */
extern const struct dsp_check dsp_checks[];
