/* Applies optimizer rules. Most of a model's tensors are too small to repay a launch of their own, so one
 * launch takes a batch of spans, and each block finds the span that it belongs to. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/kernel.cuh"

#define DSP_REAL float
#define DSP_SQRT(x) sqrtf(x)
#define DSP_SIGN(x) float(((x) > 0) - ((x) < 0))
#define DSP_INLINE static __device__ __forceinline__
#include "common/rules.h"

namespace update
{

constexpr unsigned LANES = ACCESS_BYTES / sizeof(float);
constexpr size_t TILE = 4 * BLOCK_THREADS * LANES;
using floats = pack<float, LANES>;

struct batch {
    float *params, *moment1, *moment2, *average;
    const float *sum;
    dsp_norms *terms;
    float scale, average_gain;
    float *copies[DSP_CUDA_MAX_COPIES];
    dsp_dtype copy_type;
    unsigned copy_count, span_count;
    unsigned first_block[DSP_CUDA_MAX_SPANS + 1]; /* Of each span, and then the number of blocks. */
    dsp_span spans[DSP_CUDA_MAX_SPANS];
};

static __device__ unsigned span_of_block(const batch &b, unsigned block)
{
    unsigned low = 0, high = b.span_count;
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        if (b.first_block[middle] <= block)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static __device__ void follow(const batch &b, const floats &p, size_t at, size_t left)
{
    floats average = load<LANES>(b.average + at, left);
    for (unsigned i = 0; i < LANES; i++)
        average.at[i] = dsp_rule_average(average.at[i], b.average_gain, p.at[i]);
    store(b.average + at, left, average);
}

static __device__ void write_copies(const batch &b, floats p, size_t at, size_t left)
{
    for (float &value : p.at) {
        if (b.copy_type == DSP_BF16)
            value = float(__nv_bfloat16(value));
        else if (b.copy_type == DSP_F16)
            value = float(__half(value));
    }
    for (unsigned i = 0; i < b.copy_count; i++)
        store(b.copies[i] + at, left, p);
}

template <dsp_rule_kind KIND>
__device__ void apply(const batch &b, const dsp_rule rule, size_t begin, size_t end)
{
    const unsigned moments = dsp_rule_moments(KIND);
    const bool takes_gradient = dsp_rule_takes_gradient(KIND);
    for (size_t at = begin + threadIdx.x * LANES; at < end; at += BLOCK_THREADS * LANES) {
        size_t left = end - at;
        floats p = load<LANES>(b.params + at, left);
        floats sum = takes_gradient ? load<LANES>(b.sum + at, left) : floats{};
        floats m = moments >= 1 ? load<LANES>(b.moment1 + at, left) : floats{};
        floats v = moments >= 2 ? load<LANES>(b.moment2 + at, left) : floats{};
        for (unsigned i = 0; i < LANES; i++)
            p.at[i] = dsp_rule_apply(KIND, &rule, p.at[i], b.scale * sum.at[i], &m.at[i], &v.at[i]);
        if (KIND != DSP_RULE_KEEP)
            store(b.params + at, left, p);
        if (takes_gradient && moments >= 1)
            store(b.moment1 + at, left, m);
        if (takes_gradient && moments >= 2)
            store(b.moment2 + at, left, v);
        if (b.average)
            follow(b, p, at, left);
        if (b.copy_count > 0)
            write_copies(b, p, at, left);
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS) apply_kernel(const batch b)
{
    unsigned index = span_of_block(b, blockIdx.x);
    const dsp_span &span = b.spans[index];
    size_t begin = span.offset + (blockIdx.x - b.first_block[index]) * TILE;
    size_t end = DSP_MIN(begin + TILE, span.offset + span.count);
    switch (span.rule.kind) {
    case DSP_RULE_KEEP:
        return apply<DSP_RULE_KEEP>(b, span.rule, begin, end);
    case DSP_RULE_SGD:
        return apply<DSP_RULE_SGD>(b, span.rule, begin, end);
    case DSP_RULE_MOMENTUM:
        return apply<DSP_RULE_MOMENTUM>(b, span.rule, begin, end);
    case DSP_RULE_NESTEROV:
        return apply<DSP_RULE_NESTEROV>(b, span.rule, begin, end);
    case DSP_RULE_ADAM:
        return apply<DSP_RULE_ADAM>(b, span.rule, begin, end);
    case DSP_RULE_LION:
        return apply<DSP_RULE_LION>(b, span.rule, begin, end);
    case DSP_RULE_ADAGRAD:
        return apply<DSP_RULE_ADAGRAD>(b, span.rule, begin, end);
    case DSP_RULE_LAMB:
        return apply<DSP_RULE_LAMB>(b, span.rule, begin, end);
    }
}

/* A span's blocks take its elements in turns, and each owns one of its terms. */
static __global__ void __launch_bounds__(BLOCK_THREADS) lamb_norms_kernel(const batch b)
{
    unsigned index = span_of_block(b, blockIdx.x), turn = blockIdx.x - b.first_block[index];
    const dsp_span span = b.spans[index];
    size_t stride = (b.first_block[index + 1] - b.first_block[index]) * BLOCK_THREADS * LANES;
    size_t end = span.offset + span.count;
    dsp_norms squares = {};
    for (size_t at = span.offset + (turn * BLOCK_THREADS + threadIdx.x) * LANES; at < end; at += stride) {
        size_t left = end - at;
        floats p = load<LANES>(b.params + at, left), sum = load<LANES>(b.sum + at, left);
        floats m = load<LANES>(b.moment1 + at, left), v = load<LANES>(b.moment2 + at, left);
        for (unsigned i = 0; i < LANES; i++) {
            double d = dsp_rule_lamb_moments(&span.rule, p.at[i], b.scale * sum.at[i], &m.at[i], &v.at[i]);
            squares.params += double(p.at[i]) * p.at[i];
            squares.direction += i < left ? d * d : 0; /* Past the end it may be 0 / 0. */
        }
        store(b.moment1 + at, left, m);
        store(b.moment2 + at, left, v);
    }
    dsp_norms *term = &b.terms[index * DSP_CUDA_SPAN_TERMS + turn];
    add_block(&term->params, squares.params);
    add_block(&term->direction, squares.direction);
}

static batch empty_batch(const dsp_update *u, dsp_norms *terms)
{
    return {u->params,       u->moment1, u->moment2,   u->average, u->sum, terms, u->scale,
            u->average_gain, {},         u->copy_type, 0,          0,      {},    {}};
}

static void append(batch &b, const dsp_span &span, size_t blocks)
{
    b.spans[b.span_count] = span;
    b.first_block[b.span_count + 1] = b.first_block[b.span_count] + blocks;
    b.span_count++;
}

static void append_tiles(batch &b, const dsp_span &span)
{
    if (span.count > 0 && (span.rule.kind != DSP_RULE_KEEP || b.average || b.copy_count > 0))
        append(b, span, dsp_ceil_div(span.count, TILE));
}

/* Takes up to two places. With the first few elements split off, the rest is aligned for wide accesses. */
static void append_aligned(batch &b, const dsp_span &span)
{
    size_t to_boundary = -(uintptr_t)(b.params + span.offset) % ACCESS_BYTES / sizeof(float);
    size_t head = DSP_MIN(to_boundary, span.count);
    append_tiles(b, {span.offset, head, span.rule});
    append_tiles(b, {span.offset + head, span.count - head, span.rule});
}

/* Only the pass that starts at the first copy applies the rules. */
static cudaError_t launch_pass(cudaStream_t stream, const dsp_update *u, size_t first_copy)
{
    batch empty = empty_batch(u, nullptr);
    for (size_t i = first_copy; i < u->copy_count && empty.copy_count < DSP_CUDA_MAX_COPIES; i++)
        empty.copies[empty.copy_count++] = u->copies[i];
    if (first_copy > 0)
        empty.average = nullptr;

    cudaError_t status = cudaSuccess;
    for (size_t next = 0; next < u->span_count && status == cudaSuccess;) {
        batch b = empty;
        while (next < u->span_count && b.span_count + 2 <= DSP_CUDA_MAX_SPANS) {
            dsp_span span = u->spans[next++];
            if (first_copy > 0)
                span.rule.kind = DSP_RULE_KEEP;
            append_aligned(b, span);
        }
        status = launch(apply_kernel, b.first_block[b.span_count], stream, b);
    }
    return status;
}

} // namespace update

cudaError_t dsp_cuda_launch_lamb_norms(cudaStream_t stream, const dsp_update *u, dsp_norms *terms)
{
    DSP_ASSERT(u->span_count <= DSP_CUDA_MAX_SPANS);
    update::batch b = update::empty_batch(u, terms);
    for (size_t i = 0; i < u->span_count; i++) {
        const dsp_span &span = u->spans[i];
        size_t tiles = span.rule.kind == DSP_RULE_LAMB ? dsp_ceil_div(span.count, update::TILE) : 0;
        update::append(b, span, DSP_MIN(tiles, DSP_CUDA_SPAN_TERMS));
    }
    return launch(update::lamb_norms_kernel, b.first_block[b.span_count], stream, b);
}

cudaError_t dsp_cuda_launch_update(cudaStream_t stream, const dsp_update *u)
{
    cudaError_t status = update::launch_pass(stream, u, 0);
    for (size_t i = DSP_CUDA_MAX_COPIES; i < u->copy_count && status == cudaSuccess; i += DSP_CUDA_MAX_COPIES)
        status = update::launch_pass(stream, u, i);
    return status;
}
