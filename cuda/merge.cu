/* Adds one part to a binned sum. Each element is a single 16-byte access. */
#include "cuda/kernel.cuh"

#define DSP_INLINE static __device__ __forceinline__
#include "common/binned.h"

namespace merge
{

struct args {
    dsp_binned *bins;
    float *sum;
    size_t count;
    bool accumulate;
    dsp_part part;
};

static __global__ void __launch_bounds__(BLOCK_THREADS) kernel(const args a)
{
    size_t at = grid_thread();
    if (at >= a.count)
        return;
    dsp_binned total = a.accumulate ? a.bins[at] : dsp_binned{};
    if (a.part.values) {
        total = dsp_binned_add(total, a.part.type == DSP_BINNED
                                          ? static_cast<const dsp_binned *>(a.part.values)[at]
                                          : dsp_binned_of(static_cast<const float *>(a.part.values)[at]));
    }
    a.bins[at] = total;
    if (a.sum)
        a.sum[at] = dsp_binned_value(total);
}

} // namespace merge

cudaError_t dsp_cuda_launch_merge(cudaStream_t stream, const dsp_merge *m)
{
    DSP_ASSERT(m->part_count <= 1);
    merge::args a = {m->bins, m->sum, m->count, m->accumulate, m->part_count ? m->parts[0] : dsp_part{}};
    return launch_threads(merge::kernel, m->count, stream, a);
}
