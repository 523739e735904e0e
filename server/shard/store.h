/* A slice of the master parameters, their optimizer state and the step's sum, on a device.
 *
 * Nothing here knows of tensors, workers or the network. Calls come from one thread at a time, and only
 * enqueue their work, as the device's own do. */
#pragma once

#include "common/device.h"
#include "proto/slice.h"

/* The vectors that outlast a step. The values travel between daemons. */
enum dsp_vector {
    DSP_VECTOR_PARAMETERS = 0,
    DSP_VECTOR_MOMENT1 = 1,
    DSP_VECTOR_MOMENT2 = 2,
    DSP_VECTOR_AVERAGE = 3,
    DSP_VECTOR_COUNT,
    DSP_VECTOR_SUM = DSP_VECTOR_COUNT, /* Only dsp_store_put() and dsp_store_get() take this. */
};

struct dsp_store_shape {
    size_t count;
    unsigned moments;
    bool averaged;
    size_t
        norm_block; /* 0 unless the job is reproducible: its sum is binned, and normed a block at a time. */
    bool sum_only; /* The update is on the workers. The sum is scaled in place, and stands for the parameters.
                    */
};

/* A sum has a squared norm for each stretch of this length: each norm block or, without those, each stripe.
 */
static inline size_t dsp_store_norm_length(size_t norm_block, const struct dsp_slice *slice)
{
    return norm_block ? norm_block : slice->stripe;
}

bool dsp_store_has(struct dsp_store_shape shape, enum dsp_vector vector);

struct dsp_store {
    struct dsp_device *device;
    float *vectors[DSP_VECTOR_COUNT]; /* NULL for those that it does not have. */
    float *sum;
    struct dsp_binned *bins; /* Only in a reproducible job. */
    void *scratch;           /* A chunk, for a relay. It is taken now, since a worker may take the rest. */
    uint8_t *delta;          /* In host memory. It belongs to delta.c. */
    size_t delta_capacity;
    struct dsp_store_shape shape;
};

/* The device is borrowed until close. A failure leaves a store that can only be closed. */
enum dsp_status dsp_store_open(struct dsp_store *s, struct dsp_device *device, struct dsp_store_shape shape,
                               struct dsp_error *err);
void dsp_store_close(struct dsp_store *s); /* Takes a zeroed store. */

/* In these, `values` holds the stretch's elements only. */
void dsp_store_put(struct dsp_store *s, enum dsp_vector vector, struct dsp_stretch at, const float *values);
void dsp_store_get(struct dsp_store *s, enum dsp_vector vector, struct dsp_stretch at, float *values);

/* Sets the parameters, and starts their average there. `values` is host memory unless `on_device`. */
void dsp_store_init_parameters(struct dsp_store *s, struct dsp_stretch at, const float *values,
                               bool on_device);

/* Gets the parameters rounded to `type`: as elements of that type or, if `widened`, as fp32. */
void dsp_store_read(struct dsp_store *s, struct dsp_stretch at, enum dsp_dtype type, bool widened,
                    void *values);

/* Adds parts to a stretch of the sum, as in struct dsp_reduce. The sum is never cleared: the first addition
 * to each stretch does not `accumulate`. `squared_norms` may be NULL, and must be unless the stretch is a
 * stripe. */
void dsp_store_add(struct dsp_store *s, struct dsp_stretch at, bool accumulate, const struct dsp_part *parts,
                   size_t part_count, double *squared_norms);

/* Fills in the vectors of `update`, and makes it; or with `norms`, makes only Lamb's first pass. */
void dsp_store_update(struct dsp_store *s, struct dsp_update update, struct dsp_norms *norms);

/* Of the parameters. The slices' digests add up to the same for any cut. This one waits for the device. */
enum dsp_status dsp_store_digest(struct dsp_store *s, const struct dsp_slice *slice, uint64_t *digest,
                                 struct dsp_error *err);
