/* A trial is a function that makes some buffers on a device and runs operations on them. It is run on two
 * devices with the same random numbers, and every buffer must then agree: the inputs too, and the guard
 * values on each side. */
#pragma once

#include "common/layers.h"

#define DSP_TRIAL_BUFFERS 12

struct dsp_trial {
    struct dsp_device *device;
    enum dsp_dtype type;      /* The type that the check is about. */
    enum dsp_dtype precision; /* The same, if this device's layers take it. */
    double tolerance;         /* Of later buffers, as a share of the largest value in each, or of 1. */

    uint64_t random;
    struct dsp_error fault;
    size_t count;
    struct dsp_trial_buffer {
        const char *name; /* NULL if its contents may differ between devices. */
        float *memory;    /* From the first guard on. */
        size_t count;
        double tolerance;
    } buffers[DSP_TRIAL_BUFFERS];
};

/* These return device memory, which lasts until the end of the trial. If there is none to be had, they return
 * NULL and set `fault`; run nothing then. */

/* Uniform in [-scale, scale], and exact in the trial's type. */
float *dsp_trial_random(struct dsp_trial *t, const char *name, size_t count, float scale);
/* A copy of `count` host elements of 4 bytes each. */
void *dsp_trial_copy(struct dsp_trial *t, const char *name, const void *values, size_t count);

typedef void dsp_trial_fn(struct dsp_trial *t, const size_t shape[3]);

/* Fails with the first value in which `d` differs from `twin`. A NaN differs from everything. */
enum dsp_status dsp_trial_compare(dsp_trial_fn *run, const size_t shape[3], enum dsp_dtype type,
                                  struct dsp_device *d, struct dsp_device *twin, struct dsp_error *err);
