/* Prepares the data paths of a worker whose vectors are on a GPU. Each shard's slice travels by the first of
 * these that works:
 *
 *     CUDA IPC            the shard reads the gradient where it is, and writes to the staging buffer
 *     shared memory       through the worker's region, which is pinned
 *     messages            that UCX takes from the GPU, and puts there
 *     staged messages     through the region, a chunk at a time
 */
#pragma once

#include "worker/lib/vectors.h"

/* The handles that a Join carries, with the storage that they point to. */
struct dsp_gpu_handles {
    Dsp__GpuHandles message;
    struct dsp_memory_handle staging, gradient;
    struct dsp_error failure;
};

/* If it cannot make them, the message says why. */
void dsp_gpu_handles_make(struct dsp_gpu_handles *h, struct dsp_vectors *v);

/* Gets ready for the paths that the shards have chosen, and logs any that is slow. The session may close
 * meanwhile. */
void dsp_gpu_paths_prepare(struct dsp_vectors *v, const Dsp__Routes *reply);
