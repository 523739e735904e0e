/* The GPU's layers. Each only enqueues: none allocates, and none waits. */
#include "cuda/device.h"
#include "cuda/gpu.h"

#define LAUNCH(d, launcher, ...)                             \
    do {                                                     \
        struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue; \
        DSP_CUDA_CALL(q, launcher, q->stream, __VA_ARGS__);  \
    } while (0)

static void embed(struct dsp_device *d, const struct dsp_embedding *e, const float *skip, float *out)
{
    LAUNCH(d, dsp_cuda_launch_embed, e, skip, out);
}

static void embed_backward(struct dsp_device *d, const struct dsp_embedding *e, const float *d_out)
{
    LAUNCH(d, dsp_cuda_launch_embed_backward, e, d_out);
}

static void waves(struct dsp_device *d, const struct dsp_waves *w, float *out)
{
    DSP_ASSERT(w->width % 4 == 0);
    LAUNCH(d, dsp_cuda_launch_waves, w, out);
}

static void norm(struct dsp_device *d, const struct dsp_norm *n, float *out)
{
    LAUNCH(d, dsp_cuda_launch_norm, n, out);
}

static void norm_backward(struct dsp_device *d, const struct dsp_norm *n, const float *d_out,
                          const float *d_skip, float *d_in)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    dsp_gpu_add_columns(g, &(struct dsp_cuda_columns){n->rows, n->width, d_out, .sums = n->bias.gradient});
    dsp_gpu_add_columns(
        g, &(struct dsp_cuda_columns){n->rows, n->width, d_out, n->gain.gradient, n->in, n->saved});
    LAUNCH(d, dsp_cuda_launch_norm_backward, n, d_out, d_skip, d_in);
}

static void gelu(struct dsp_device *d, size_t count, const float *in, float *out)
{
    LAUNCH(d, dsp_cuda_launch_gelu, count, in, out);
}

static void gelu_backward(struct dsp_device *d, size_t count, const float *in, float *gradient)
{
    LAUNCH(d, dsp_cuda_launch_gelu_backward, count, in, gradient);
}

static void attention(struct dsp_device *d, const struct dsp_attention *a)
{
    LAUNCH(d, dsp_cuda_launch_attention, a);
}

static void attention_backward(struct dsp_device *d, const struct dsp_attention *a, const float *d_out,
                               float *d_qkv)
{
    LAUNCH(d, dsp_cuda_launch_attention_backward, a, d_out, d_qkv);
}

static void average(struct dsp_device *d, const struct dsp_average *a, float *out)
{
    LAUNCH(d, dsp_cuda_launch_average, a, out);
}

static void average_backward(struct dsp_device *d, const struct dsp_average *a, const float *d_out,
                             float *d_in)
{
    LAUNCH(d, dsp_cuda_launch_average_backward, a, d_out, d_in);
}

static void cross_entropy(struct dsp_device *d, const struct dsp_cross_entropy *c)
{
    LAUNCH(d, dsp_cuda_launch_cross_entropy, c);
}

static const struct dsp_layer_ops layers = {
    .slice_logits = (size_t)1 << 27,
    .embed = embed,
    .embed_backward = embed_backward,
    .waves = waves,
    .norm = norm,
    .norm_backward = norm_backward,
    .linear_workspace = dsp_gpu_linear_workspace,
    .linear = dsp_gpu_linear,
    .linear_backward = dsp_gpu_linear_backward,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .attention = attention,
    .attention_backward = attention_backward,
    .average = average,
    .average_backward = average_backward,
    .cross_entropy = cross_entropy,
};

enum dsp_status dsp_gpu_add_layers(struct dsp_device *d, struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    DSP_TRY(dsp_cuda_blas_open(&g->blas, &g->queue, err));
    d->layers = &layers;
    return DSP_OK;
}
