/* The model that a worker trains by itself during a round of local steps, and its optimizer.
 *
 * These are the buffers that the caller sees. The worker's vectors are then in host memory, and have only
 * what it exchanges: the parameters from which the round set out, and the change since.
 *
 * Only the caller's thread uses this, so no call needs the lock. Each has finished with the GPU when it
 * returns. */
#pragma once

#include "common/optimizer.h"
#include "proto/layout.h"

struct dsp_inner {
    const struct dsp_layout *layout;
    struct dsp_device *cpu, *device; /* The second is the first, or a GPU. */
    struct dsp_device *home;         /* Of `params`. A caller with its own optimizer has them on the host. */
    float *params, *gradient, *moments[2];
    uint64_t *tensor_steps;
};

/* `gpu` is as in struct dsp_model. Close it either way. */
enum dsp_status dsp_inner_open(struct dsp_inner *in, const struct dsp_layout *layout, uint32_t gpu,
                               bool own_optimizer, struct dsp_error *err);
void dsp_inner_close(struct dsp_inner *in); /* Takes a zeroed one. */

/* Makes the moments that those optimizers need, unless it has them. */
enum dsp_status dsp_inner_reserve(struct dsp_inner *in, const struct dsp_optimizer *groups,
                                  size_t group_count, struct dsp_error *err);

/* These copy the parameters from the host, and to it. */
enum dsp_status dsp_inner_load(struct dsp_inner *in, const float *from, struct dsp_error *err);
enum dsp_status dsp_inner_store(struct dsp_inner *in, float *to, struct dsp_error *err);

enum dsp_status dsp_inner_squared_norm(struct dsp_inner *in, double *out, struct dsp_error *err);
enum dsp_status dsp_inner_scale_gradient(struct dsp_inner *in, float scale, struct dsp_error *err);
enum dsp_status dsp_inner_clear_gradient(struct dsp_inner *in, struct dsp_error *err);

/* Steps the tensors that are `used`, with the gradient multiplied by `scale`. */
enum dsp_status dsp_inner_update(struct dsp_inner *in, const Dsp__Manifest *manifest,
                                 const struct dsp_optimizer *groups, const bool *used, float scale,
                                 struct dsp_error *err);
