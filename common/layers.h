/* The operations that models are made of. A model is written once against these, and never touches device
 * memory.
 *
 * The rules of device.h apply: every pointer is to device memory, and a call may only enqueue its work.
 * Matrices are row-major and dense, with a row per token. Buffers do not overlap unless a comment allows it.
 *
 * One struct describes a layer to both passes, and what it points to must not change between them. A backward
 * pass takes `d_out`, the loss's gradient by the layer's output. It adds to its weights' gradients, and
 * overwrites `d_in`. A `skip` is a residual connection: added to the result, or NULL. It may be the result's
 * own buffer.
 *
 * Every buffer is fp32. A `precision` is the type to which a layer rounds the factors of its matrix products,
 * whose sums stay in fp32. It is DSP_F32 unless the device `mixes_precision`. */
#pragma once

#include "common/device.h"

#define DSP_MAX_HEAD_WIDTH 1024

struct dsp_weight {
    float *values;
    float *gradient; /* Only a backward pass needs it. */
};

/* out[row] = table[ids[row]] */
struct dsp_embedding {
    size_t rows, width;
    const int32_t *ids;
    struct dsp_weight table;
};

/* Fixed positions in a plane. With n = width / 4, frequencies f[k] = pi * 64^(k / n) and a row's place (y,
 * x): out[row] = sin(f y), cos(f y), sin(f x), cos(f x), end to end. */
struct dsp_waves {
    size_t rows, width;  /* 4 divides `width`. */
    const float *places; /* [rows, 2] */
};

/* Layer norm: out = (in - mean) / sqrt(variance + epsilon) * gain + bias, over each row. */
struct dsp_norm {
    size_t rows, width;
    float epsilon;
    const float *in;
    struct dsp_weight gain, bias;
    float *saved; /* [rows, 2], from the forward pass to the backward. */
};

/* out = in * matrix + bias */
struct dsp_linear {
    size_t rows, inputs, outputs;
    const float *in;
    struct dsp_weight matrix; /* [inputs, outputs], or [outputs, inputs] if `transposed`. */
    struct dsp_weight bias;   /* NULLs for none. */
    bool transposed;
    enum dsp_dtype precision;
    void *workspace; /* Of linear_workspace() bytes, aligned as alloc() does it. Layers may share one. */
};

/* Scaled dot-product attention over sequences that lie end to end. A token sees only its own sequence. */
struct dsp_attention {
    size_t sequences, heads, head_width;
    const uint32_t *starts; /* Each sequence's first row, then the number of rows. */
    bool causal;            /* A token does not see those after it. */
    const float *qkv;       /* [rows, 3, heads, head_width]: queries, keys and values. */
    float *out;             /* [rows, heads, head_width] */
    float *saved; /* [rows, heads, 2], from the forward pass to the backward, which may write there. */
    size_t rows;
    enum dsp_dtype precision;
};

/* out[sequence] = the mean of its rows, of which it has at least one. */
struct dsp_average {
    size_t sequences, width;
    const uint32_t *starts; /* As for attention. */
    const float *in;
};

/* Softmax cross-entropy, both passes at once. A row with a negative target has no loss and no gradient. */
struct dsp_cross_entropy {
    size_t rows, classes;
    const int32_t *targets;
    float *logits; /* Replaced by the gradient of the summed loss, times `scale`. */
    float *losses; /* Per row. */
    float *hits;   /* Per row: 1 if the target is the first of the largest logits, else 0. */
    float scale;
};

struct dsp_layer_ops {
    /* How many logits are worth keeping in memory at once, since each slice of them costs passes over a whole
     * matrix.
     */
    size_t slice_logits;

    void (*embed)(struct dsp_device *d, const struct dsp_embedding *e, const float *skip, float *out);
    void (*embed_backward)(struct dsp_device *d, const struct dsp_embedding *e, const float *d_out);

    void (*waves)(struct dsp_device *d, const struct dsp_waves *w, float *out);

    void (*norm)(struct dsp_device *d, const struct dsp_norm *n, float *out);
    void (*norm_backward)(struct dsp_device *d, const struct dsp_norm *n, const float *d_out,
                          const float *d_skip, float *d_in);

    /* Enough for that many rows or fewer. It looks only at the layer's sizes and precision. */
    size_t (*linear_workspace)(const struct dsp_linear *l);
    /* A model's first layer passes NULL for `d_in`. */
    void (*linear)(struct dsp_device *d, const struct dsp_linear *l, const float *skip, float *out);
    void (*linear_backward)(struct dsp_device *d, const struct dsp_linear *l, const float *d_out,
                            float *d_in);

    /* GELU's tanh form. The backward pass turns `gradient` from d_out into d_in. */
    void (*gelu)(struct dsp_device *d, size_t count, const float *in, float *out);
    void (*gelu_backward)(struct dsp_device *d, size_t count, const float *in, float *gradient);

    void (*attention)(struct dsp_device *d, const struct dsp_attention *a);
    void (*attention_backward)(struct dsp_device *d, const struct dsp_attention *a, const float *d_out,
                               float *d_qkv);

    void (*average)(struct dsp_device *d, const struct dsp_average *a, float *out);
    void (*average_backward)(struct dsp_device *d, const struct dsp_average *a, const float *d_out,
                             float *d_in);

    void (*cross_entropy)(struct dsp_device *d, const struct dsp_cross_entropy *c);
};
