/* Scales and rounds values on their way to the host. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/kernel.cuh"

namespace narrow
{

/* One access of a 16-bit vector, and two of an fp32 one. */
constexpr unsigned LANES = ACCESS_BYTES / sizeof(__half);
constexpr size_t TILE = BLOCK_THREADS * LANES;

struct args {
    void *to;
    const float *from;
    size_t count;
    float scale;
};

template <typename Rounded, typename Stored>
__global__ void __launch_bounds__(BLOCK_THREADS) kernel(const args a)
{
    size_t at = blockIdx.x * TILE + threadIdx.x * LANES;
    if (at >= a.count)
        return;
    pack<float, LANES> values = load<LANES>(a.from + at, a.count - at);
    pack<Stored, LANES> rounded;
    for (unsigned i = 0; i < LANES; i++)
        rounded.at[i] = Stored(Rounded(a.scale * values.at[i]));
    store(static_cast<Stored *>(a.to) + at, a.count - at, rounded);
}

} // namespace narrow

cudaError_t dsp_cuda_launch_narrow(cudaStream_t stream, void *to, dsp_dtype type, bool widened,
                                   const float *from, size_t count, float scale)
{
    using narrow::kernel;
    DSP_ASSERT(type != DSP_BINNED);
    auto *to_bf16 = widened ? kernel<__nv_bfloat16, float> : kernel<__nv_bfloat16, __nv_bfloat16>;
    auto *to_f16 = widened ? kernel<__half, float> : kernel<__half, __half>;
    auto *to_16_bits = type == DSP_BF16 ? to_bf16 : to_f16;
    return launch(type == DSP_F32 ? kernel<float, float> : to_16_bits, dsp_ceil_div(count, narrow::TILE),
                  stream, narrow::args{to, from, count, scale});
}
