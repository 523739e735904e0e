/* A daemon's view of the vectors of a worker on its machine: from GPU to GPU if both have one, and otherwise
 * through the worker's region. Either way it holds a reference of its own, so the memory outlives the worker.
 * Both calls use the device, so they belong on the work queue. */
#pragma once

#include "common/device.h"
#include "proto/region.h"

struct dsp_peer_memory {
    Dsp__DataPath path;
    float *params;    /* The whole of each vector. NULL if the path is by messages. */
    const char *sums; /* The gradient or, in a reproducible job, the bins. */
    void *window;     /* As in struct dsp_region_shape. It is host memory on any mapped path. */

    struct dsp_shared_memory gpu_params, gpu_sums;
    struct dsp_mapping mapping;
    bool pinned;
};

struct dsp_memory_offer {
    const Dsp__Region *handle;
    const int *gpu_fds; /* What its lender gave, or NULL. */
    struct dsp_region_shape shape;
    size_t daemon; /* The number of the one that takes it. */
};

/* Takes the fastest path that works. If there should have been a better one, `fallback_reason` says why not.
 */
void dsp_peer_memory_open(struct dsp_peer_memory *m, struct dsp_device *d,
                          const struct dsp_memory_offer *offer, struct dsp_error *fallback_reason);
void dsp_peer_memory_close(struct dsp_peer_memory *m, struct dsp_device *d); /* Takes a zeroed one. */

/* The worker's sum from that element on, as a part of a larger one. */
static inline struct dsp_part dsp_peer_memory_part(const struct dsp_peer_memory *m, bool binned,
                                                   size_t in_vector)
{
    enum dsp_dtype type = binned ? DSP_BINNED : DSP_F32;
    return (struct dsp_part){m->sums + in_vector * dsp_dtype_size(type), type, 1};
}
