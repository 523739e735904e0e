/* The kernels, as the C side sees them. Every vector here is in device memory, even one that device.h marks
 * otherwise. A launch only enqueues, on a stream of the calling thread's current GPU; it has taken what it
 * needs from its argument structs and arrays when it returns. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "common/layers.h"

#define DSP_CUDA_MAX_PARTS 8
#define DSP_CUDA_NORM_TERMS 1024
#define DSP_CUDA_MAX_COPIES 8
#define DSP_CUDA_MAX_SPANS 50 /* About as many as a kernel's parameters have room for. */
#define DSP_CUDA_SPAN_TERMS 256

/* Takes up to DSP_CUDA_MAX_PARTS parts and ignores `squared_norm`. Instead, unless `norm_terms` is NULL, it
 * adds each new element's square to one of those DSP_CUDA_NORM_TERMS doubles. Which one, and in what order,
 * depends on the element's index alone: not on the GPU, the alignment or the timing. */
cudaError_t dsp_cuda_launch_reduce(cudaStream_t stream, const struct dsp_reduce *r, double *norm_terms);

/* Takes one part at most. */
cudaError_t dsp_cuda_launch_merge(cudaStream_t stream, const struct dsp_merge *m);

/* Takes up to DSP_CUDA_MAX_SPANS spans, and adds the norms of each to its own DSP_CUDA_SPAN_TERMS of `terms`,
 * in an order that is fixed in the same way. */
cudaError_t dsp_cuda_launch_lamb_norms(cudaStream_t stream, const struct dsp_update *u,
                                       struct dsp_norms *terms);

/* Writes the first DSP_CUDA_MAX_COPIES copies in the same pass, and takes another for each as many more. */
cudaError_t dsp_cuda_launch_update(cudaStream_t stream, const struct dsp_update *u);

/* Multiplies by `scale`, rounds to `type`, and stores the values as that or, if `widened`, as fp32. */
cudaError_t dsp_cuda_launch_narrow(cudaStream_t stream, void *to, enum dsp_dtype type, bool widened,
                                   const float *from, size_t count, float scale);

/* Succeeds if this build has code that the current GPU can run, and says what for: 80 for sm_80. */
cudaError_t dsp_cuda_probe_kernels(int *architecture);

/* The layers of the same names. */
cudaError_t dsp_cuda_launch_embed(cudaStream_t stream, const struct dsp_embedding *e, const float *skip,
                                  float *out);
cudaError_t dsp_cuda_launch_embed_backward(cudaStream_t stream, const struct dsp_embedding *e,
                                           const float *d_out);
cudaError_t dsp_cuda_launch_waves(cudaStream_t stream, const struct dsp_waves *w, float *out);
cudaError_t dsp_cuda_launch_average(cudaStream_t stream, const struct dsp_average *a, float *out);
cudaError_t dsp_cuda_launch_average_backward(cudaStream_t stream, const struct dsp_average *a,
                                             const float *d_out, float *d_in);
cudaError_t dsp_cuda_launch_gelu(cudaStream_t stream, size_t count, const float *in, float *out);
cudaError_t dsp_cuda_launch_gelu_backward(cudaStream_t stream, size_t count, const float *in,
                                          float *gradient);
cudaError_t dsp_cuda_launch_attention(cudaStream_t stream, const struct dsp_attention *a);
cudaError_t dsp_cuda_launch_attention_backward(cudaStream_t stream, const struct dsp_attention *a,
                                               const float *d_out, float *d_qkv);
cudaError_t dsp_cuda_launch_cross_entropy(cudaStream_t stream, const struct dsp_cross_entropy *c);
cudaError_t dsp_cuda_launch_norm(cudaStream_t stream, const struct dsp_norm *n, float *out);

/* Leaves the weights' gradients to dsp_cuda_launch_column_sums(). */
cudaError_t dsp_cuda_launch_norm_backward(cudaStream_t stream, const struct dsp_norm *n, const float *d_out,
                                          const float *d_skip, float *d_in);

/* sums[column] += the sum of that column of `values`, in an order that the sizes fix. */
struct dsp_cuda_columns {
    size_t rows, width;
    const float *values;
    float *sums;
    const float *norm_in,
        *norm_saved; /* If set, each value is first multiplied by that norm's standardized input. */
};
cudaError_t dsp_cuda_launch_column_sums(cudaStream_t stream, const struct dsp_cuda_columns *c, float *scratch,
                                        size_t scratch_count);

/* Tensor cores want a 16-bit matrix's sizes to be multiples of this. */
#define DSP_CUDA_PAD 8

/* Rounds a matrix to a 16-bit `type`, and pads it with zeros both ways. */
cudaError_t dsp_cuda_launch_pad(cudaStream_t stream, void *to, enum dsp_dtype type, const float *from,
                                size_t rows, size_t columns);

/* out = bias + skip + padded, of which any may be NULL. `skip` may be `out`. */
struct dsp_cuda_terms {
    size_t rows, columns;
    const float *bias, *skip;
    const float *padded; /* Its rows are padded as above. */
    float *out;
};
cudaError_t dsp_cuda_launch_add_terms(cudaStream_t stream, const struct dsp_cuda_terms *t);

#ifdef __cplusplus
}
#endif
