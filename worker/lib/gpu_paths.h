/* Prepares the data paths of a worker whose vectors are on a GPU. Each shard's slice travels by the first of
 * these that works:
 *
 *     GPU to GPU          a daemon's kernels read and write the vectors where they are
 *     shared memory       through the worker's region, which is pinned
 *     messages            that UCX takes from the GPU, and puts there
 *     staged messages     through a few pinned buffers
 */
#pragma once

#include "worker/lib/vectors.h"

/* Lends the vectors to any daemon that is given the result. If it cannot, the result says why. */
Dsp__GpuHandles dsp_gpu_paths_offer(struct dsp_vectors *v);

/* Checks a path to a daemon that has mapped the vectors on the GPU. If that daemon's writes do not arrive, it
 * closes the session, and the next one makes no offer. */
void dsp_gpu_paths_check(struct dsp_vectors *v, const Dsp__Route *route);

/* Finds out whether UCX takes the GPU's memory, and logs it. The session may close meanwhile. */
void dsp_gpu_paths_choose_messages(struct dsp_vectors *v);
