/* The CPU's layers: each cuts its work into tiles, and has the pool run a kernel on them. */
#include "common/layers.h"

#include "cpu/blas.h"
#include "cpu/cpu.h"
#include "cpu/device.h"

/* Elements in a tile of rows. */
#define TILE ((size_t)1 << 15)

/* An operation's arguments, on their way to its tiles. */
struct call {
    const struct dsp_simd *simd;
    const void *layer;
    const float *in, *skip; /* `in` is d_out in a backward pass. */
    float *out;
};

static void run(struct dsp_device *d, size_t tiles, dsp_tile_fn *tile, struct call call)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    call.simd = cpu->simd;
    dsp_pool_run(cpu->pool, tiles, tile, &call);
}

static size_t row_tiles(size_t rows, size_t width)
{
    return dsp_ceil_div(rows, dsp_ceil_div(TILE, width));
}

static struct dsp_range row_tile(size_t tile, size_t rows, size_t width)
{
    return dsp_tile_range(tile, dsp_ceil_div(TILE, width), rows);
}

/* A weight's gradient is a sum over all rows. Sharing it out by columns leaves the order of that sum alone.
 */
static size_t column_tiles(size_t width)
{
    return dsp_ceil_div(width, DSP_TILE_COLUMNS);
}

static struct dsp_range column_tile(size_t tile, size_t width)
{
    return dsp_tile_range(tile, DSP_TILE_COLUMNS, width);
}

static void embed_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_embedding *e = c->layer;
    c->simd->rows->embed(e, c->skip, c->out, row_tile(tile, e->rows, e->width));
}

static void embed(struct dsp_device *d, const struct dsp_embedding *e, const float *skip, float *out)
{
    run(d, row_tiles(e->rows, e->width), embed_tile, (struct call){.layer = e, .skip = skip, .out = out});
}

static void embed_backward_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_embedding *e = c->layer;
    c->simd->rows->embed_backward(e, c->in, column_tile(tile, e->width));
}

static void embed_backward(struct dsp_device *d, const struct dsp_embedding *e, const float *d_out)
{
    run(d, column_tiles(e->width), embed_backward_tile, (struct call){.layer = e, .in = d_out});
}

/* This and the average run once in a pass, not once in each block, and so need no kernels of their own. */
static void waves_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_waves *w = c->layer;
    struct dsp_range rows = row_tile(tile, w->rows, w->width);
    size_t n = w->width / 4;
    for (size_t k = 0; k < n; k++) {
        float frequency = (float)(M_PI * pow(64, (double)k / (double)n));
        for (size_t i = 2 * rows.begin; i < 2 * rows.end; i++)
            sincosf(frequency * w->places[i], &c->out[2 * i * n + k], &c->out[(2 * i + 1) * n + k]);
    }
}

static void waves(struct dsp_device *d, const struct dsp_waves *w, float *out)
{
    DSP_ASSERT(w->width % 4 == 0);
    run(d, row_tiles(w->rows, w->width), waves_tile, (struct call){.layer = w, .out = out});
}

static void norm_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_norm *n = c->layer;
    c->simd->rows->norm(n, c->out, row_tile(tile, n->rows, n->width));
}

static void norm(struct dsp_device *d, const struct dsp_norm *n, float *out)
{
    run(d, row_tiles(n->rows, n->width), norm_tile, (struct call){.layer = n, .out = out});
}

static void norm_backward_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_norm *n = c->layer;
    size_t weight_tiles = column_tiles(n->width);
    if (tile < weight_tiles)
        c->simd->rows->norm_backward_weights(n, c->in, column_tile(tile, n->width));
    else
        c->simd->rows->norm_backward_input(n, c->in, c->skip, c->out,
                                           row_tile(tile - weight_tiles, n->rows, n->width));
}

static void norm_backward(struct dsp_device *d, const struct dsp_norm *n, const float *d_out,
                          const float *d_skip, float *d_in)
{
    run(d, column_tiles(n->width) + row_tiles(n->rows, n->width), norm_backward_tile,
        (struct call){.layer = n, .in = d_out, .skip = d_skip, .out = d_in});
}

/* out += in matrix */
static struct dsp_product output_product(const struct dsp_linear *l, float *out)
{
    return (struct dsp_product){l->rows,    l->outputs,       l->inputs,
                                l->in,      l->matrix.values, .b_transposed = l->transposed,
                                .out = out, .add = true};
}

/* d_in = d_out matrix', which has no rows if nobody wants it. */
static struct dsp_product input_product(const struct dsp_linear *l, const float *d_out, float *d_in)
{
    return (struct dsp_product){
        d_in ? l->rows : 0, l->inputs, l->outputs, d_out, l->matrix.values, .b_transposed = !l->transposed,
        .out = d_in};
}

/* d_matrix += in' d_out */
static struct dsp_product matrix_product(const struct dsp_linear *l, const float *d_out)
{
    if (l->transposed)
        return (struct dsp_product){
            l->outputs, l->inputs, l->rows, d_out, l->in, .a_transposed = true, .out = l->matrix.gradient,
            .add = true};
    return (struct dsp_product){
        l->inputs,  l->outputs, l->rows, l->in, d_out, .a_transposed = true, .out = l->matrix.gradient,
        .add = true};
}

static size_t linear_workspace(const struct dsp_linear *l DSP_UNUSED)
{
    return 0;
}

static void linear_tile(void *context, size_t index)
{
    const struct call *c = context;
    struct dsp_product product = output_product(c->layer, c->out);
    struct dsp_product_tile tile = dsp_product_tile(&product, index);
    c->simd->rows->linear_start(c->layer, c->skip, c->out, tile.rows, tile.columns);
    dsp_product_run(&product, tile);
}

static void linear(struct dsp_device *d, const struct dsp_linear *l, const float *skip, float *out)
{
    struct dsp_product product = output_product(l, out);
    run(d, dsp_product_tile_count(&product), linear_tile,
        (struct call){.layer = l, .skip = skip, .out = out});
}

/* The three gradients share one run. The matrix's tiles are few and long, so they start first. */
static void linear_backward_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_linear *l = c->layer;
    struct dsp_product products[] = {matrix_product(l, c->in), input_product(l, c->in, c->out)};
    for (const struct dsp_product *p = products; p < products + DSP_COUNT_OF(products); p++) {
        if (tile < dsp_product_tile_count(p)) {
            dsp_product_run(p, dsp_product_tile(p, tile));
            return;
        }
        tile -= dsp_product_tile_count(p);
    }
    c->simd->rows->linear_backward_bias(l, c->in, column_tile(tile, l->outputs));
}

static void linear_backward(struct dsp_device *d, const struct dsp_linear *l, const float *d_out, float *d_in)
{
    if (l->rows == 0) /* BLAS takes no product of depth 0. */
        return;
    struct dsp_product matrix = matrix_product(l, d_out), input = input_product(l, d_out, d_in);
    size_t bias_tiles = l->bias.values ? column_tiles(l->outputs) : 0;
    run(d, dsp_product_tile_count(&matrix) + dsp_product_tile_count(&input) + bias_tiles,
        linear_backward_tile, (struct call){.layer = l, .in = d_out, .out = d_in});
}

static void gelu_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const size_t *count = c->layer;
    c->simd->rows->gelu(c->in, c->out, dsp_tile_range(tile, TILE, *count));
}

static void gelu(struct dsp_device *d, size_t count, const float *in, float *out)
{
    run(d, dsp_ceil_div(count, TILE), gelu_tile, (struct call){.layer = &count, .in = in, .out = out});
}

static void gelu_backward_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const size_t *count = c->layer;
    c->simd->rows->gelu_backward(c->in, c->out, dsp_tile_range(tile, TILE, *count));
}

static void gelu_backward(struct dsp_device *d, size_t count, const float *in, float *gradient)
{
    run(d, dsp_ceil_div(count, TILE), gelu_backward_tile,
        (struct call){.layer = &count, .in = in, .out = gradient});
}

static void attention_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_attention *a = c->layer;
    c->simd->attention->forward(a, tile / a->heads, tile % a->heads);
}

static void attention(struct dsp_device *d, const struct dsp_attention *a)
{
    DSP_ASSERT(a->head_width <= DSP_MAX_HEAD_WIDTH);
    run(d, a->sequences * a->heads, attention_tile, (struct call){.layer = a});
}

static void attention_backward_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_attention *a = c->layer;
    c->simd->attention->backward(a, c->in, c->out, tile / a->heads, tile % a->heads);
}

static void attention_backward(struct dsp_device *d, const struct dsp_attention *a, const float *d_out,
                               float *d_qkv)
{
    DSP_ASSERT(a->head_width <= DSP_MAX_HEAD_WIDTH);
    run(d, a->sequences * a->heads, attention_backward_tile,
        (struct call){.layer = a, .in = d_out, .out = d_qkv});
}

static void average_tile(void *context, size_t sequence)
{
    const struct call *c = context;
    const struct dsp_average *a = c->layer;
    size_t first = a->starts[sequence], end = a->starts[sequence + 1];
    float *mean = memset(c->out + sequence * a->width, 0, a->width * sizeof *mean);
    for (size_t row = first; row < end; row++)
        for (size_t i = 0; i < a->width; i++)
            mean[i] += a->in[row * a->width + i];
    for (size_t i = 0; i < a->width; i++)
        mean[i] /= (float)(end - first);
}

static void average(struct dsp_device *d, const struct dsp_average *a, float *out)
{
    run(d, a->sequences, average_tile, (struct call){.layer = a, .out = out});
}

static void average_backward_tile(void *context, size_t sequence)
{
    const struct call *c = context;
    const struct dsp_average *a = c->layer;
    size_t first = a->starts[sequence], end = a->starts[sequence + 1];
    float *share = c->out + first * a->width;
    for (size_t i = 0; i < a->width; i++)
        share[i] = c->in[sequence * a->width + i] / (float)(end - first);
    for (size_t row = first + 1; row < end; row++)
        memcpy(c->out + row * a->width, share, a->width * sizeof *share);
}

static void average_backward(struct dsp_device *d, const struct dsp_average *a, const float *d_out,
                             float *d_in)
{
    run(d, a->sequences, average_backward_tile, (struct call){.layer = a, .in = d_out, .out = d_in});
}

static void cross_entropy_tile(void *context, size_t tile)
{
    const struct call *c = context;
    const struct dsp_cross_entropy *loss = c->layer;
    c->simd->rows->cross_entropy(loss, row_tile(tile, loss->rows, loss->classes));
}

static void cross_entropy(struct dsp_device *d, const struct dsp_cross_entropy *loss)
{
    run(d, row_tiles(loss->rows, loss->classes), cross_entropy_tile, (struct call){.layer = loss});
}

static const struct dsp_layer_ops layers = {
    .slice_logits = (size_t)1 << 24,
    .embed = embed,
    .embed_backward = embed_backward,
    .waves = waves,
    .norm = norm,
    .norm_backward = norm_backward,
    .linear_workspace = linear_workspace,
    .linear = linear,
    .linear_backward = linear_backward,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .attention = attention,
    .attention_backward = attention_backward,
    .average = average,
    .average_backward = average_backward,
    .cross_entropy = cross_entropy,
};

enum dsp_status dsp_cpu_open_with_layers_at(const struct dsp_simd *level, unsigned threads,
                                            struct dsp_device **out, struct dsp_error *err)
{
    const char *kernels;
    DSP_TRY(dsp_blas_load(&kernels, err));
    DSP_TRY(dsp_cpu_open_at(level, threads, out, err));
    struct dsp_device *d = *out;
    d->layers = &layers;
    /* The log names the kernels, because OpenBLAS may choose very slow ones on a processor newer than itself.
     */
    size_t used = strlen(d->name);
    snprintf(d->name + used, sizeof d->name - used, " with OpenBLAS's %s kernels", kernels);
    return DSP_OK;
}

enum dsp_status dsp_cpu_open_with_layers(unsigned threads, struct dsp_device **out, struct dsp_error *err)
{
    const struct dsp_simd *level;
    DSP_TRY(dsp_simd_choose(getenv("DSPARAM_SIMD"), &level, err));
    return dsp_cpu_open_with_layers_at(level, threads, out, err);
}
