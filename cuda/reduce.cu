/* Adds parts to a sum and squares the result, in one pass. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/kernel.cuh"

namespace reduce
{

/* One access of a 16-bit part, and two of an fp32 vector. */
constexpr unsigned LANES = ACCESS_BYTES / sizeof(__half);
constexpr size_t TILE = BLOCK_THREADS * LANES;
using floats = pack<float, LANES>;

struct args {
    float *sum;
    size_t count;
    bool accumulate;
    double *norm_terms;
    unsigned part_count;
    dsp_part parts[DSP_CUDA_MAX_PARTS];
};

template <typename T> __device__ void add_part(floats &sum, const dsp_part &part, size_t at, size_t left)
{
    pack<T, LANES> values = load<LANES>(static_cast<const T *>(part.values) + at, left);
    for (unsigned i = 0; i < LANES; i++)
        sum.at[i] += part.scale * float(values.at[i]);
}

static __device__ floats add_parts(const args &a, size_t at)
{
    size_t left = a.count - at;
    floats sum = a.accumulate ? load<LANES>(a.sum + at, left) : floats{};
    for (unsigned i = 0; i < a.part_count; i++) {
        switch (a.parts[i].type) {
        case DSP_F32:
            add_part<float>(sum, a.parts[i], at, left);
            break;
        case DSP_BF16:
            add_part<__nv_bfloat16>(sum, a.parts[i], at, left);
            break;
        case DSP_F16:
            add_part<__half>(sum, a.parts[i], at, left);
            break;
        default:
            break;
        }
    }
    if (a.part_count > 0 || !a.accumulate)
        store(a.sum + at, left, sum);
    return sum;
}

/* Each block owns one term of the norm, so there are no atomics for the scheduler to reorder. */
static __global__ void __launch_bounds__(BLOCK_THREADS) kernel(const args a)
{
    double squares = 0; /* No finite float overflows a double when squared. */
    for (size_t at = blockIdx.x * TILE + threadIdx.x * LANES; at < a.count; at += gridDim.x * TILE) {
        floats sum = add_parts(a, at);
        if (a.norm_terms)
            for (double value : sum.at)
                squares += value * value;
    }
    if (a.norm_terms)
        add_block(&a.norm_terms[blockIdx.x], squares);
}

} // namespace reduce

cudaError_t dsp_cuda_launch_reduce(cudaStream_t stream, const dsp_reduce *r, double *norm_terms)
{
    DSP_ASSERT(r->part_count <= DSP_CUDA_MAX_PARTS);
    reduce::args a = {r->sum, r->count, r->accumulate, norm_terms, unsigned(r->part_count), {}};
    for (size_t i = 0; i < r->part_count; i++)
        a.parts[i] = r->parts[i];
    size_t tiles = dsp_ceil_div(r->count, reduce::TILE);
    return launch(reduce::kernel, DSP_MIN(tiles, DSP_CUDA_NORM_TERMS), stream, a);
}

/* All kernels are built for the same architectures, so one speaks for them. */
cudaError_t dsp_cuda_probe_kernels(int *architecture)
{
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(reduce::kernel));
    *architecture = attributes.ptxVersion;
    return status;
}
