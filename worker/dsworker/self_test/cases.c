/* Gradients start out random, so an operation that overwrites where it should add fails, and the other way
 * round. */
#include "worker/dsworker/self_test/cases.h"

#define MAX_ROWS 300

static struct dsp_weight weight(struct dsp_case *t, const char *name, const char *gradient, size_t count)
{
    float *values = dsp_case_random(t, name, count, 1);
    return (struct dsp_weight){values, dsp_case_random(t, gradient, count, 1)};
}

/* Elements, and how far from an aligned address they start. */
static const size_t vectors[][3] = {{1, 0, 1}, {2047, 1, 1}, {4097, 0, 1}, {20001, 3, 1}};

/* Adds a part on the device, and the same again from the host, rounded on its way there. */
static void sum_parts(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    size_t count = shape[0], skew = shape[1];
    t->tolerance = 0;
    float *sum = dsp_case_random(t, "sum", skew + count, 1), *part = dsp_case_random(t, "part", count, 1);
    float *before = dsp_case_random(t, "copy", count, 1);
    if (t->fault.code != DSP_OK)
        return;
    DSP_AUTOFREE void *host = dsp_alloc(count, sizeof(float));
    struct dsp_part parts[] = {{part, DSP_F32, 0.7F}, {host, t->type, 3}};
    double squared_norm = 0;
    d->ops->copy(d, before, sum + skew, count * sizeof *sum);
    d->ops->reduce(d, &(struct dsp_reduce){sum + skew, count, true, parts, .part_count = 1});
    d->ops->download_as(d, host, t->type, sum + skew, count, 0.37F);
    d->ops->reduce(d, &(struct dsp_reduce){sum + skew, count, true, parts, 2, &squared_norm});
    d->ops->sync(d, &t->fault);
    t->tolerance = 1e-6;
    dsp_case_copy(t, "squared norm", &(float){(float)squared_norm}, 1);
}

static void copy_through_renewal(struct dsp_case *t, struct dsp_device *d, struct dsp_shared_memory *m,
                                 float *to, const float *from, size_t bytes)
{
    d->ops->copy(d, m->memory, from, bytes);
    if (d->sharing->renew(d, m, 0, &t->fault) != DSP_OK)
        return;
    d->ops->copy(d, to, m->memory, bytes);
    struct dsp_device_event *event;
    if (d->ops->record(d, &event, &t->fault) == DSP_OK)
        d->ops->wait(d, event, &t->fault);
}

/* A copy, which on a GPU goes through memory that other processes could import. */
static void share_memory(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    t->tolerance = 0;
    float *from = dsp_case_random(t, "source", shape[0], 1), *to = dsp_case_random(t, "copy", shape[0], 1);
    size_t bytes = shape[0] * sizeof *to;
    struct dsp_shared_memory m;
    if (t->fault.code != DSP_OK)
        return;
    if (!d->sharing) {
        d->ops->copy(d, to, from, bytes);
    } else if (d->sharing->create(d, bytes, &m, &t->fault) == DSP_OK) {
        copy_through_renewal(t, d, &m, to, from, bytes);
        d->sharing->destroy(d, &m);
    }
}

/* A span for each rule, with a copy on the device. The second of two updates starts from the moments of the
 * first. */
static void apply_rules(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    enum { KINDS = DSP_RULE_LAMB + 1 };
    struct dsp_span spans[KINDS];
    for (size_t i = 0; i < KINDS; i++)
        spans[i] =
            (struct dsp_span){shape[1] + i * shape[0],
                              shape[0],
                              {i, 0.1F, 0.9F, 0.3F, 0.2F, 0.8F, 0.25F, 0.7F, 0.6F, 0.4F, 1.1F, 0.01F, 0.02F}};
    size_t count = shape[1] + KINDS * shape[0];
    t->tolerance = 0;
    struct dsp_update u = {
        .scale = 0.37F, .spans = spans, .span_count = KINDS, .copy_type = t->type, .average_gain = 0.23F};
    u.params = dsp_case_random(t, "params", count, 1);
    u.moment1 = dsp_case_random(t, "moment1", count, 0);
    u.moment2 = dsp_case_random(t, "moment2", count, 0);
    u.sum = dsp_case_random(t, "sum", count, 1);
    u.average = dsp_case_random(t, "average", count, 1);
    float *copy = dsp_case_random(t, "copy", count, 1);
    u.copies = &copy;
    u.copy_count = 1;
    struct dsp_norms norms[KINDS] = {0};
    for (int step = 0; step < 2 && t->fault.code == DSP_OK; step++) {
        d->ops->lamb_norms(d, &u, norms);
        d->ops->update(d, &u);
        d->ops->sync(d, &t->fault);
    }
    t->tolerance = 1e-6;
    dsp_case_copy(t, "norms",
                  (float[]){(float)norms[DSP_RULE_LAMB].params, (float)norms[DSP_RULE_LAMB].direction}, 2);
}

/* Rows, their width, and whether there is a skip. */
static const size_t matrices[][3] = {{0, 5, 0},   {1, 1, 1},          {9, 128, 0},
                                     {33, 17, 1}, {MAX_ROWS, 131, 0}, {3, 4099, 1}};

static void embed(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    enum { ENTRIES = 41 };
    int32_t ids[MAX_ROWS] = {0};
    size_t rows = shape[0], width = shape[1];
    for (size_t row = 0; row < rows; row++)
        ids[row] = (int32_t)((row * row + ENTRIES - 1) % ENTRIES);
    t->tolerance = 0;
    struct dsp_embedding e = {rows, width, .ids = dsp_case_copy(t, NULL, ids, rows)};
    e.table = weight(t, "table", "d_table", ENTRIES * width);
    float *out = dsp_case_random(t, "out", rows * width, 1),
          *d_out = dsp_case_random(t, "d_out", rows * width, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->embed(d, &e, shape[2] ? out : NULL, out);
    d->layers->embed_backward(d, &e, d_out);
}

static void waves(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    struct dsp_waves w = {shape[0], 4 * shape[1], dsp_case_random(t, "places", 2 * shape[0], 1)};
    float *out = dsp_case_random(t, "out", w.rows * w.width, 1);
    if (t->fault.code == DSP_OK)
        d->layers->waves(d, &w, out);
}

static void norm(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    size_t count = shape[0] * shape[1];
    struct dsp_norm n = {shape[0], shape[1], 0.01F, .in = dsp_case_random(t, "in", count, 2)};
    n.gain = weight(t, "gain", "d_gain", n.width);
    n.bias = weight(t, "bias", "d_bias", n.width);
    n.saved = dsp_case_random(t, NULL, 2 * n.rows, 1);
    float *out = dsp_case_random(t, "out", count, 1), *d_out = dsp_case_random(t, "d_out", count, 1);
    float *d_in = dsp_case_random(t, "d_in", count, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->norm(d, &n, out);
    d->layers->norm_backward(d, &n, d_out, shape[2] ? d_in : NULL, d_in);
}

static void gelu(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    size_t count = shape[0] * shape[1];
    float *in = dsp_case_random(t, "in", count, shape[2] ? 100 : 4),
          *out = dsp_case_random(t, "out", count, 1);
    float *gradient = dsp_case_random(t, "gradient", count, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->gelu(d, count, in, out);
    d->layers->gelu_backward(d, count, in, gradient);
}

/* Rows, classes, and the size of the logits: at 0 they all tie. */
static const size_t losses[][3] = {{1, 1, 2}, {12, 3, 2}, {5, 300, 0}, {7, 257, 150}, {4, 50257, 8}};

static void cross_entropy(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    int32_t targets[MAX_ROWS] = {0};
    struct dsp_cross_entropy c = {shape[0], shape[1], .scale = 3};
    for (size_t row = 0; row < c.rows; row++)
        targets[row] = row % 4 == 2 ? -100 : (int32_t)(row * (c.classes - 1) % c.classes);
    c.targets = dsp_case_copy(t, NULL, targets, c.rows);
    c.logits = dsp_case_random(t, "d_logits", c.rows * c.classes, (float)shape[2]);
    c.losses = dsp_case_random(t, "losses", c.rows, 1);
    c.hits = dsp_case_random(t, "hits", c.rows, 1);
    if (t->fault.code == DSP_OK)
        d->layers->cross_entropy(d, &c);
}

/* Rows, inputs and outputs. */
static const size_t products[][3] = {{0, 2, 3},    {1, 1, 1},     {3, 17, 5},
                                     {35, 16, 40}, {67, 24, 259}, {9, 131, 32}};

static void linear(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    struct dsp_linear l = {shape[0], shape[1], shape[2], .transposed = t->variant, .precision = t->precision};
    size_t in_count = l.rows * l.inputs, out_count = l.rows * l.outputs;
    l.in = dsp_case_random(t, "in", in_count, 1);
    l.matrix = weight(t, "matrix", "d_matrix", l.inputs * l.outputs);
    if (!l.transposed)
        l.bias = weight(t, "bias", "d_bias", l.outputs);
    l.workspace = dsp_case_random(t, NULL, dsp_ceil_div(d->layers->linear_workspace(&l), sizeof(float)), 1);
    float *out = dsp_case_random(t, "out", out_count, 1), *d_out = dsp_case_random(t, "d_out", out_count, 1);
    float *skipped = dsp_case_random(t, "out with a skip", out_count, 1),
          *d_in = dsp_case_random(t, "d_in", in_count, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->linear(d, &l, NULL, out);
    d->layers->linear(d, &l, d_out, skipped);
    d->layers->linear(d, &l, skipped, skipped);
    d->layers->linear_backward(d, &l, d_out, d_in);
    d->layers->linear_backward(d, &l, d_out, NULL);
}

/* Lengths of 1, 17, 65, 64, 2 and 131: around a warp's strip and a block's tile, and across their edges. */
static const uint32_t starts[] = {0, 1, 18, 83, 147, 149, 280};

/* How many of those sequences, the heads and their width. */
static const size_t heads[][3] = {{1, 1, 1}, {3, 2, 7}, {6, 1, 64}, {3, 1, 72}, {2, 1, 200}};

static void average(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    struct dsp_average a = {shape[0], shape[2], .starts = dsp_case_copy(t, NULL, starts, shape[0] + 1)};
    size_t in_count = starts[a.sequences] * a.width, out_count = a.sequences * a.width;
    a.in = dsp_case_random(t, "in", in_count, 1);
    float *out = dsp_case_random(t, "out", out_count, 1), *d_out = dsp_case_random(t, "d_out", out_count, 1);
    float *d_in = dsp_case_random(t, "d_in", in_count, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->average(d, &a, out);
    d->layers->average_backward(d, &a, d_out, d_in);
}

static void attention(struct dsp_case *t, struct dsp_device *d, const size_t shape[3])
{
    struct dsp_attention a = {shape[0],
                              shape[1],
                              shape[2],
                              .causal = t->variant,
                              .rows = starts[shape[0]],
                              .precision = t->precision};
    size_t count = a.rows * a.heads * a.head_width;
    a.starts = dsp_case_copy(t, NULL, starts, a.sequences + 1);
    a.qkv = dsp_case_random(t, "qkv", 3 * count, 2);
    a.saved = dsp_case_random(t, NULL, 2 * a.rows * a.heads, 1);
    float *d_out = dsp_case_random(t, "d_out", count, 1);
    /* The inputs are exact, but the weights and their gradients are rounded on the way: by up to half of
     * this. */
    if (t->type != DSP_F32)
        t->tolerance = t->type == DSP_BF16 ? 0x1p-7 : 0x1p-10;
    a.out = dsp_case_random(t, "out", count, 1);
    float *d_qkv = dsp_case_random(t, "d_qkv", 3 * count, 1);
    if (t->fault.code != DSP_OK)
        return;
    d->layers->attention(d, &a);
    d->layers->attention_backward(d, &a, d_out, d_qkv);
}

#define AT(shapes) shapes, DSP_COUNT_OF(shapes)

const struct dsp_check dsp_checks[] = {
    {"sum", sum_parts, AT(vectors), .types = DSP_CHECK_EVERY_TYPE},
    {"shared-memory", share_memory, AT(vectors), .types = DSP_CHECK_FP32},
    {"optimizers", apply_rules, AT(vectors), .types = DSP_CHECK_EVERY_TYPE},
    {"embedding", embed, AT(matrices), .types = DSP_CHECK_FP32},
    {"waves", waves, AT(matrices), .types = DSP_CHECK_FP32},
    {"layer-norm", norm, AT(matrices), .types = DSP_CHECK_FP32},
    {"gelu", gelu, AT(matrices), .types = DSP_CHECK_FP32},
    {"average", average, AT(heads), .types = DSP_CHECK_FP32},
    {"cross-entropy", cross_entropy, AT(losses), .types = DSP_CHECK_FP32},
    {"linear", linear, AT(products), .types = DSP_CHECK_EVERY_PRECISION},
    {"tied-linear", linear, AT(products), .types = DSP_CHECK_EVERY_PRECISION, .variant = true},
    {"attention", attention, AT(heads), .types = DSP_CHECK_EVERY_PRECISION},
    {"causal-attention", attention, AT(heads), .types = DSP_CHECK_EVERY_PRECISION, .variant = true},
    {0},
};
