#include "worker/models/transformer.h"

/* middle = in + mix(attention(qkv(norm1(in)))), and out = middle + shrink(gelu(expand(norm2(middle)))). */
struct dsp_block {
    struct dsp_norm norm1, norm2;
    struct dsp_linear qkv, mix, expand, shrink;
    struct dsp_attention attention;
    /* Each layer's output, which the backward pass needs again. */
    float *normed1, *projected, *middle, *normed2, *expanded, *activated, *out;
};

static void init_norm(struct dsp_norm *n, const struct dsp_transformer_config *c, const char *prefix,
                      const char *name, struct dsp_weights *weights)
{
    DSP_AUTOFREE char *layer = dsp_format("%s%s.", prefix, name);
    *n = (struct dsp_norm){.width = c->width, .epsilon = c->epsilon};
    dsp_weights_add(weights, layer, "weight", 0, c->width, (struct dsp_spread){.mean = 1}, &n->gain);
    dsp_weights_add(weights, layer, "bias", 0, c->width, (struct dsp_spread){0}, &n->bias);
}

static void init_block(struct dsp_block *b, const struct dsp_transformer_config *c, const char *prefix,
                       struct dsp_weights *weights)
{
    /* Two layers of each block add to the residual stream. Starting them small keeps its variance free of
     * depth. */
    float small = c->deviation / sqrtf(2 * (float)c->layers);
    init_norm(&b->norm1, c, prefix, "ln_1", weights);
    dsp_weights_add_linear(weights, prefix, "attn.c_attn", c->width, 3 * c->width, c->deviation, &b->qkv);
    b->attention =
        (struct dsp_attention){.heads = c->heads, .head_width = c->width / c->heads, .causal = c->causal};
    dsp_weights_add_linear(weights, prefix, "attn.c_proj", c->width, c->width, small, &b->mix);
    init_norm(&b->norm2, c, prefix, "ln_2", weights);
    dsp_weights_add_linear(weights, prefix, "mlp.c_fc", c->width, c->inner, c->deviation, &b->expand);
    dsp_weights_add_linear(weights, prefix, "mlp.c_proj", c->inner, c->width, small, &b->shrink);
    b->qkv.precision = b->mix.precision = b->expand.precision = b->shrink.precision = c->precision;
    b->attention.precision = c->precision;
}

void dsp_transformer_init(struct dsp_transformer *t, const struct dsp_transformer_config *config,
                          const char *prefix, struct dsp_weights *weights)
{
    *t = (struct dsp_transformer){.config = *config, .blocks = dsp_alloc(config->layers, sizeof *t->blocks)};
    for (size_t i = 0; i < config->layers; i++) {
        DSP_AUTOFREE char *block = dsp_format("%sh.%zu.", prefix, i);
        init_block(&t->blocks[i], config, block, weights);
    }
    init_norm(&t->last_norm, config, prefix, "ln_f", weights);
}

void dsp_transformer_free(struct dsp_transformer *t)
{
    free(t->blocks);
}

/* Wires each layer's output to the next one's input. */
static void place_block(struct dsp_block *b, const struct dsp_transformer_config *c, const float *in,
                        struct dsp_arena *arena, size_t rows)
{
    b->norm1.in = in;
    b->qkv.in = b->normed1 = dsp_arena_take(arena, rows, c->width);
    b->attention.qkv = b->projected = dsp_arena_take(arena, rows, 3 * c->width);
    b->mix.in = b->attention.out = dsp_arena_take(arena, rows, c->width);
    b->norm2.in = b->middle = dsp_arena_take(arena, rows, c->width);
    b->expand.in = b->normed2 = dsp_arena_take(arena, rows, c->width);
    b->expanded = dsp_arena_take(arena, rows, c->inner);
    b->shrink.in = b->activated = dsp_arena_take(arena, rows, c->inner);
    b->out = dsp_arena_take(arena, rows, c->width);

    b->norm1.saved = dsp_arena_take(arena, rows, 2);
    b->attention.saved = dsp_arena_take(arena, rows, 2 * c->heads);
    b->norm2.saved = dsp_arena_take(arena, rows, 2);
}

/* Layers run one at a time, so one workspace serves them all. */
static void place_workspace(struct dsp_transformer *t, const struct dsp_device *d, struct dsp_arena *arena,
                            size_t rows)
{
    struct dsp_linear layers[] = {t->blocks->qkv, t->blocks->mix, t->blocks->expand, t->blocks->shrink};
    size_t bytes = 0;
    for (size_t i = 0; i < DSP_COUNT_OF(layers); i++) {
        layers[i].rows = rows;
        bytes = DSP_MAX(bytes, d->layers->linear_workspace(&layers[i]));
    }
    void *workspace = dsp_arena_take_bytes(arena, bytes);
    for (struct dsp_block *b = t->blocks; b < t->blocks + t->config.layers; b++)
        b->qkv.workspace = b->mix.workspace = b->expand.workspace = b->shrink.workspace = workspace;
}

void dsp_transformer_place(struct dsp_transformer *t, const struct dsp_device *d, struct dsp_arena *arena,
                           size_t max_rows)
{
    const struct dsp_transformer_config *c = &t->config;
    const float *stream = t->in = dsp_arena_take(arena, max_rows, c->width);
    for (size_t i = 0; i < c->layers; i++) {
        place_block(&t->blocks[i], c, stream, arena, max_rows);
        stream = t->blocks[i].out;
    }
    t->last_norm.in = stream;
    t->last_norm.saved = dsp_arena_take(arena, max_rows, 2);
    t->out = dsp_arena_take(arena, max_rows, c->width);

    t->d_out = dsp_arena_take(arena, max_rows, c->width);
    t->d_wide = dsp_arena_take(arena, max_rows, DSP_MAX(3 * c->width, c->inner));
    t->d_in = dsp_arena_take(arena, max_rows, c->width);
    place_workspace(t, d, arena, max_rows);
}

static void forward_block(struct dsp_block *b, struct dsp_device *d, struct dsp_sequences s)
{
    b->norm1.rows = b->qkv.rows = b->mix.rows = b->norm2.rows = b->expand.rows = b->shrink.rows = s.rows;
    b->attention.sequences = s.count;
    b->attention.rows = s.rows;
    b->attention.starts = s.starts;

    d->layers->norm(d, &b->norm1, b->normed1);
    d->layers->linear(d, &b->qkv, NULL, b->projected);
    d->layers->attention(d, &b->attention);
    d->layers->linear(d, &b->mix, b->norm1.in, b->middle);

    d->layers->norm(d, &b->norm2, b->normed2);
    d->layers->linear(d, &b->expand, NULL, b->expanded);
    d->layers->gelu(d, s.rows * b->expand.outputs, b->expanded, b->activated);
    d->layers->linear(d, &b->shrink, b->middle, b->out);
}

void dsp_transformer_forward(struct dsp_transformer *t, struct dsp_device *d, struct dsp_sequences sequences)
{
    for (size_t i = 0; i < t->config.layers; i++)
        forward_block(&t->blocks[i], d, sequences);
    t->last_norm.rows = sequences.rows;
    d->layers->norm(d, &t->last_norm, t->out);
}

/* Turns `d_stream` from the gradient by the block's output into that by its input. The other two are scratch.
 */
static void backward_block(const struct dsp_block *b, struct dsp_device *d, float *d_stream, float *d_narrow,
                           float *d_wide)
{
    d->layers->linear_backward(d, &b->shrink, d_stream, d_wide);
    d->layers->gelu_backward(d, b->expand.rows * b->expand.outputs, b->expanded, d_wide);
    d->layers->linear_backward(d, &b->expand, d_wide, d_narrow);
    d->layers->norm_backward(d, &b->norm2, d_narrow, d_stream, d_stream);

    d->layers->linear_backward(d, &b->mix, d_stream, d_narrow);
    d->layers->attention_backward(d, &b->attention, d_narrow, d_wide);
    d->layers->linear_backward(d, &b->qkv, d_wide, d_narrow);
    d->layers->norm_backward(d, &b->norm1, d_narrow, d_stream, d_stream);
}

void dsp_transformer_backward(struct dsp_transformer *t, struct dsp_device *d)
{
    d->layers->norm_backward(d, &t->last_norm, t->d_out, NULL, t->d_in);
    for (size_t i = t->config.layers; i-- > 0;)
        backward_block(&t->blocks[i], d, t->d_in, t->d_out, t->d_wide);
}
