/* What one SIMD level offers. A kernel does one tile of an operation, on the calling thread. */
#pragma once

#include "common/layers.h"

#define DSP_CACHE_LINE 64

struct dsp_range {
    size_t begin, end;
};

/* The daemon's arithmetic. Every level gives the same bits. */
struct dsp_step_kernels {
    /* Returns the squared norm of these elements of the new sum, if `args` asks for one. With `non_temporal`,
     * the sum is written past the cache. */
    double (*reduce)(const struct dsp_reduce *args, struct dsp_range elements, bool non_temporal);
    /* Takes a Lamb rule, and returns the norms of these elements. */
    struct dsp_norms (*lamb_norms)(const struct dsp_update *args, const struct dsp_rule *rule,
                                   struct dsp_range elements);
    /* With `non_temporal`, the copies are written past the cache. */
    void (*update)(const struct dsp_update *args, const struct dsp_rule *rule, struct dsp_range elements,
                   bool non_temporal);
};

/* As in cpu/convert.h. Every level gives the same bits. */
struct dsp_convert_kernels {
    void (*narrow)(void *to, enum dsp_dtype type, const float *from, size_t count, float scale);
    void (*widen)(float *to, const void *from, enum dsp_dtype type, size_t count);
    void (*merge)(const struct dsp_merge *args, struct dsp_range elements);
    void (*clear)(float *values, size_t count);
};

/* Layers that treat each row by itself, and the sums down columns that give their parameters' gradients. */
struct dsp_row_kernels {
    void (*embed)(const struct dsp_embedding *e, const float *skip, float *out, struct dsp_range rows);
    void (*embed_backward)(const struct dsp_embedding *e, const float *d_out, struct dsp_range columns);
    void (*norm)(const struct dsp_norm *n, float *out, struct dsp_range rows);
    void (*norm_backward_input)(const struct dsp_norm *n, const float *d_out, const float *d_skip,
                                float *d_in, struct dsp_range rows);
    void (*norm_backward_weights)(const struct dsp_norm *n, const float *d_out, struct dsp_range columns);
    /* Sets a block of `out` to the bias plus `skip`, for the product to be added to. */
    void (*linear_start)(const struct dsp_linear *l, const float *skip, float *out, struct dsp_range rows,
                         struct dsp_range columns);
    void (*linear_backward_bias)(const struct dsp_linear *l, const float *d_out, struct dsp_range columns);
    void (*gelu)(const float *in, float *out, struct dsp_range elements);
    void (*gelu_backward)(const float *in, float *gradient, struct dsp_range elements);
    void (*cross_entropy)(const struct dsp_cross_entropy *c, struct dsp_range rows);
};

/* The most columns that a sum down columns takes at once. */
#define DSP_TILE_COLUMNS 128

/* A tile is one head of one sequence. */
struct dsp_attention_kernels {
    void (*forward)(const struct dsp_attention *a, size_t sequence, size_t head);
    void (*backward)(const struct dsp_attention *a, const float *d_out, float *d_qkv, size_t sequence,
                     size_t head);
};

struct dsp_simd {
    const char *name;
    const struct dsp_step_kernels *step;
    const struct dsp_convert_kernels *convert;
    const struct dsp_row_kernels *rows;
    const struct dsp_attention_kernels *attention;
};

extern const struct dsp_simd dsp_simd_portable, dsp_simd_avx2, dsp_simd_avx512;

/* The AVX-512 level's 16 lanes without its instructions, to test that width on any processor. Only the
 * `cpu_wide` dependency links it. */
extern const struct dsp_simd dsp_simd_wide;

/* Finds the level called `name`; with NULL or "", the widest that this processor runs. */
enum dsp_status dsp_simd_choose(const char *name, const struct dsp_simd **out, struct dsp_error *err);
