/* A worker's vectors on a GPU. Each shard's slice of them travels by the first of these ways that works:
 *
 *     CUDA IPC            the shard reads the gradient where it is, and writes parameters to the inbox
 *     in place            through the worker's region, which is pinned
 *     messages            that UCX takes from the GPU, and puts there
 *     staged messages     through the region, a chunk at a time
 *
 * No daemon ever reaches the parameters themselves. Their address must stay, and IPC cannot put new memory
 * at an old address, so they could not be taken back from a daemon that has been replaced. The inbox can.
 *
 * Every call has finished with the GPU when it returns. Those with no `err` end the worker if it fails, and
 * do nothing for a worker without a GPU. */
#pragma once

#include "common/device.h"
#include "proto/layout.h"

struct dsp_worker;

struct dsp_worker_gpu {
    struct dsp_device *device; /* NULL if the vectors are the region's. */
    float *params, *gradient;
    struct dsp_binned *bins; /* Of a reproducible job. They always go through the region. */
    float *inbox;            /* Laid out like `params`. NULL unless it is on offer or in use. */

    Dsp__GpuHandles offer;
    struct dsp_memory_handle inbox_handle, gradient_handle;
    struct dsp_error no_offer;

    bool pinned; /* The region. */
    enum { DSP_UCX_UNTRIED, DSP_UCX_STAGED, DSP_UCX_DIRECT } messages;
};

/* gpu.c */

/* Close them either way, and before the region goes. */
enum dsp_status dsp_gpu_vectors_open(struct dsp_worker_gpu *g, uint32_t index,
                                     const struct dsp_layout *layout, bool share, struct dsp_error *err);
void dsp_gpu_vectors_close(struct dsp_worker *w);

/* For a Join. It lives until the next call of one of these. NULL without a GPU. */
Dsp__GpuHandles *dsp_gpu_offer(struct dsp_worker *w);

/* Gets ready for the ways that the Welcome has chosen, and logs any that is slow. The session may end. */
void dsp_gpu_settle(struct dsp_worker *w);

/* Lets go of all that a daemon might write to. Call it before the region is renewed. */
void dsp_gpu_withdraw(struct dsp_worker *w);

/* Each copies a stretch between the caller's vector and the place where a route of that kind has it. */
void dsp_gpu_put_parameters(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent);
void dsp_gpu_put_gradient(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent);
void dsp_gpu_take_parameters(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent);

/* Only with a GPU. Returns false if it was asked to `check`, and the gradient was not finite. */
bool dsp_gpu_clear_gradient(struct dsp_worker *w, bool check);

/* Only with a GPU. Adds the gradient to the bins, as dsp_fold() does, and clears it. */
void dsp_gpu_fold_gradient(struct dsp_worker *w, bool keep);

/* probe.c */

/* Has UCX send a chunk from the GPU to this same worker, and back onto the GPU. It runs the loop. */
enum dsp_status dsp_gpu_probe_ucx(struct dsp_worker *w, struct dsp_error *err);
