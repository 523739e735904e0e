/* A shard's view of the vectors of a worker on its machine: from GPU to GPU if both have one, and otherwise
 * through the worker's region. Both calls use the device, so they belong on the work queue. */
#pragma once

#include "common/device.h"
#include "proto/region.h"

struct dsp_peer_memory {
    Dsp__DataPath path;
    float *params; /* The slice of each vector. NULL if the path is by messages. */
    const void *gradient;
    void *window; /* As in struct dsp_region_shape. It is host memory on any mapped path. */

    void *staging, *attached_gradient; /* On the GPU. */
    struct dsp_mapping mapping;        /* On the host. */
    bool pinned;
};

/* Takes the fastest path that works. If there should have been a better one, `fallback_reason` says why not.
 */
void dsp_peer_memory_open(struct dsp_peer_memory *m, struct dsp_device *d, const Dsp__Region *handle,
                          struct dsp_region_shape shape, struct dsp_extent slice,
                          struct dsp_error *fallback_reason);
void dsp_peer_memory_close(struct dsp_peer_memory *m, struct dsp_device *d); /* Takes a zeroed one. */
