/* Runs the self-test's cases. A case is a function that makes some buffers on a device and runs operations on
 * them. It is run with the same random numbers on the device under test and on a reference. Every buffer must
 * then agree, including the inputs and the guard values on each side. */
#pragma once

#include "common/layers.h"

#define DSP_CASE_BUFFERS 12

struct dsp_case {
    struct dsp_device *device;
    enum dsp_dtype type;      /* The type that the check is about. */
    enum dsp_dtype precision; /* The same, if this device's layers take it. */
    bool variant;             /* The layer is to be of its other kind: tied, or causal. */
    double tolerance;         /* Of later buffers, as a share of the largest value in each, or of 1. */

    uint64_t random;
    struct dsp_error fault;
    size_t count;
    struct dsp_case_buffer {
        const char *name; /* NULL if its contents may differ between devices. */
        float *memory;    /* From the first guard on. */
        size_t count;
        double tolerance;
    } buffers[DSP_CASE_BUFFERS];
};

/* These return device memory, which lasts until the end of the case. If there is none to be had, they return
 * NULL and set `fault`; run nothing then. */

/* Uniform in [-scale, scale], and exact in the case's type. */
float *dsp_case_random(struct dsp_case *t, const char *name, size_t count, float scale);
/* A copy of `count` host elements of 4 bytes each. */
void *dsp_case_copy(struct dsp_case *t, const char *name, const void *values, size_t count);

typedef void dsp_case_fn(struct dsp_case *t, struct dsp_device *d, const size_t shape[3]);

/* Fails with the first value in which `d` differs from `reference`. A NaN differs from everything. */
enum dsp_status dsp_case_compare(dsp_case_fn *run, const size_t shape[3], enum dsp_dtype type, bool variant,
                                 struct dsp_device *d, struct dsp_device *reference, struct dsp_error *err);
