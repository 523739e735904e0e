/* A shard's way into the vectors of a worker on its machine: from GPU to GPU if both have one, and otherwise
 * through the worker's region. Both calls use the device, so they belong on the lane. */
#pragma once

#include "common/device.h"
#include "proto/region.h"

struct dsp_reach {
    Dsp__DataPath place;
    float *params; /* The slice of each vector. NULL if the place is nowhere. */
    const void *gradient;

    void *inbox, *attached_gradient; /* On the GPU. */
    struct dsp_mapping mapping;      /* On the host. */
    bool pinned;
};

/* Takes the best way that works. If there should have been a better one, `remark` says why not. */
void dsp_reach_open(struct dsp_reach *r, struct dsp_device *d, const Dsp__Region *offer, size_t total,
                    bool binned, struct dsp_extent slice, struct dsp_error *remark);
void dsp_reach_close(struct dsp_reach *r, struct dsp_device *d); /* Takes a zeroed one. */
