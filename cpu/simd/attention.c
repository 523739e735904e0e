/* Attention that keeps only a small block of scores at a time. The forward pass keeps a running softmax, and
 * saves the log of each query's denominator; from that the backward pass works the probabilities out again.
 *
 * Queries lie along the lanes of a vector. So the softmax needs no sum across lanes, keys and values are read
 * where they are, and a head may have any width. */
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

#define STRIP_VECTORS 2
#define STRIP (STRIP_VECTORS * DSP_LANES) /* Queries at a time. */
#define KEYS 64                           /* Keys at a time. */

/* Of a product at a time: ROWS * STRIP_VECTORS running sums, half the registers, hide an FMA's latency. */
#define ROWS (DSP_LANES == 16 ? 8 : 4)

union strip {
    vec vectors[STRIP_VECTORS];
    float lanes[STRIP];
};

/* out[i] (+)= the sum over j of a[i][j] * b[j], where each out[i] and b[j] is a strip. */
struct product {
    size_t rows, depth;
    const float *a;
    size_t a_row_step, a_depth_step;
    const union strip *b;
    float *out;
    size_t out_step, out_lanes; /* Lanes past out_lanes are left alone. */
    bool add;
};

DSP_INLINE void multiply_rows(const struct product *p, size_t first, size_t rows)
{
    vec sums[ROWS][STRIP_VECTORS] = {0};
    const float *a = p->a + first * p->a_row_step;
    for (size_t j = 0; j < p->depth; j++)
        for (size_t i = 0; i < rows; i++)
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                sums[i][v] = vec_fma(vec_all(a[i * p->a_row_step + j * p->a_depth_step]), p->b[j].vectors[v],
                                     sums[i][v]);

    for (size_t i = 0; i < rows; i++) {
        for (size_t v = 0, lane = 0; v < STRIP_VECTORS && lane < p->out_lanes; v++, lane += DSP_LANES) {
            float *out = p->out + (first + i) * p->out_step + lane;
            size_t left = p->out_lanes - lane;
            vec_store(out, left, p->add ? sums[i][v] + vec_load(out, left) : sums[i][v]);
        }
    }
}

DSP_INLINE void multiply(struct product p)
{
    size_t row = 0;
    for (; row + ROWS <= p.rows; row += ROWS)
        multiply_rows(&p, row, ROWS);
    for (; row < p.rows; row++)
        multiply_rows(&p, row, 1);
}

/* One head of one sequence, and the block of its score matrix that is being worked on. */
struct block {
    size_t length, width;
    bool causal;
    float scale;
    size_t qkv_step, out_step, saved_step;     /* From one token to the next. */
    size_t q_at, k_at, v_at, out_at, saved_at; /* Of the first token. */
    size_t query, queries, key, keys;          /* The block: where it starts, and its size. */
};

static struct block locate(const struct dsp_attention *a, size_t sequence, size_t head)
{
    size_t first = a->starts[sequence], all_heads = a->heads * a->head_width;
    size_t q_at = first * 3 * all_heads + head * a->head_width;
    return (struct block){
        .length = a->starts[sequence + 1] - first,
        .width = a->head_width,
        .causal = a->causal,
        .scale = 1 / sqrtf((float)a->head_width),
        .qkv_step = 3 * all_heads,
        .out_step = all_heads,
        .saved_step = a->heads,
        .q_at = q_at,
        .k_at = q_at + all_heads,
        .v_at = q_at + 2 * all_heads,
        .out_at = first * all_heads + head * a->head_width,
        .saved_at = first * a->heads + head,
    };
}

/* Each moves the block on, and returns false when there is no more. */
static bool next_queries(struct block *b)
{
    b->query += b->queries;
    b->queries = DSP_MIN(STRIP, b->length - b->query);
    b->key = b->keys = 0;
    return b->queries > 0;
}

static bool next_keys(struct block *b)
{
    size_t visible = b->causal ? b->query + b->queries : b->length;
    b->key += b->keys;
    b->keys = DSP_MIN(KEYS, visible - b->key);
    return b->keys > 0;
}

/* Turns the block's queries from rows of `tokens` into lanes: to[column].lanes[query]. */
static void to_lanes(const struct block *b, union strip *to, const float *tokens, size_t step, float scale)
{
    if (b->queries < STRIP)
        memset(to, 0, b->width * sizeof *to);
    for (size_t q = 0; q < b->queries; q++)
        for (size_t i = 0; i < b->width; i++)
            to[i].lanes[q] = scale * tokens[(b->query + q) * step + i];
}

static void from_lanes(const struct block *b, float *tokens, size_t step, const union strip *from,
                       float scale)
{
    for (size_t q = 0; q < b->queries; q++)
        for (size_t i = 0; i < b->width; i++)
            tokens[(b->query + q) * step + i] = scale * from[i].lanes[q];
}

/* Cuts the block's queries' rows into strips of columns: to[strip * STRIP + query].lanes[column]. */
static void to_strips(const struct block *b, union strip *to, const float *tokens, size_t step, float scale)
{
    for (size_t q = 0; q < b->queries; q++) {
        const float *row = tokens + (b->query + q) * step;
        for (size_t i = 0; i < dsp_round_up(b->width, STRIP); i += DSP_LANES)
            to[i / STRIP * STRIP + q].vectors[i % STRIP / DSP_LANES] =
                i < b->width ? scale * vec_load(row + i, b->width - i) : vec_all(0);
    }
}

/* out[key].lanes[query] = dot(the key's row of `tokens`, the query's lane of `columns`) */
static void dot_keys(const struct block *b, union strip *out, const float *tokens, const union strip *columns)
{
    multiply((struct product){
        .rows = b->keys,
        .depth = b->width,
        .a = tokens + b->key * b->qkv_step,
        .a_row_step = b->qkv_step,
        .a_depth_step = 1,
        .b = columns,
        .out = (float *)out,
        .out_step = STRIP,
        .out_lanes = STRIP,
    });
}

/* To each query's lane of `columns`, adds the keys' rows of `tokens` times weights[key].lanes[query]. */
static void add_to_queries(const struct block *b, union strip *columns, const float *tokens,
                           const union strip *weights)
{
    multiply((struct product){
        .rows = b->width,
        .depth = b->keys,
        .a = tokens + b->key * b->qkv_step,
        .a_row_step = 1,
        .a_depth_step = b->qkv_step,
        .b = weights,
        .out = (float *)columns,
        .out_step = STRIP,
        .out_lanes = STRIP,
        .add = true,
    });
}

/* To each key's row of `tokens`, adds the queries' rows in `strips` times weights[key].lanes[query]. */
DSP_INLINE void add_strip_to_keys(const struct block *b, float *tokens, const union strip *strips,
                                  const union strip *weights, size_t lanes)
{
    multiply((struct product){
        .rows = b->keys,
        .depth = b->queries,
        .a = (const float *)weights,
        .a_row_step = STRIP,
        .a_depth_step = 1,
        .b = strips,
        .out = tokens + b->key * b->qkv_step,
        .out_step = b->qkv_step,
        .out_lanes = lanes,
        .add = true,
    });
}

/* Whole strips are a case of their own, so that they compile without the checks for a tail. */
static void add_to_keys(const struct block *b, float *tokens, const union strip *strips,
                        const union strip *weights)
{
    size_t i = 0;
    for (; i + STRIP <= b->width; i += STRIP)
        add_strip_to_keys(b, tokens + i, strips + i, weights, STRIP);
    if (i < b->width)
        add_strip_to_keys(b, tokens + i, strips + i, weights, b->width - i);
}

static void score(const struct block *b, union strip *scores, const float *qkv, const union strip *q)
{
    dot_keys(b, scores, qkv + b->k_at, q);
    if (!b->causal)
        return;
    for (size_t key = DSP_MAX(b->key, b->query); key < b->key + b->keys; key++) {
        vec *row = scores[key - b->key].vectors;
        for (size_t v = 0, query = b->query; v < STRIP_VECTORS && query < key; v++, query += DSP_LANES)
            row[v] = vec_select(vec_first(key - query), vec_all(-INFINITY), row[v]);
    }
}

/* The softmax so far: `out` and `total` are sums over keys, each weighted by exp(score - top). */
struct running {
    union strip top, total, *out;
};

/* Turns the block's scores into such weights, first moving the sums to the new top. */
static void advance_softmax(const struct block *b, struct running *r, union strip *scores)
{
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        vec top = r->top.vectors[v];
        for (size_t k = 0; k < b->keys; k++)
            top = vec_max(top, scores[k].vectors[v]);
        vec fade = vec_exp(r->top.vectors[v] - top), total = r->total.vectors[v] * fade;
        for (size_t i = 0; i < b->width; i++)
            r->out[i].vectors[v] *= fade;
        for (size_t k = 0; k < b->keys; k++) {
            scores[k].vectors[v] = vec_exp(scores[k].vectors[v] - top);
            total += scores[k].vectors[v];
        }
        r->top.vectors[v] = top;
        r->total.vectors[v] = total;
    }
}

static void forward(const struct dsp_attention *a, size_t sequence, size_t head)
{
    struct block b = locate(a, sequence, head);
    union strip scores[KEYS], scratch[2 * DSP_MAX_HEAD_WIDTH], *q = scratch, *out = q + b.width;

    while (next_queries(&b)) {
        struct running r = {.out = memset(out, 0, b.width * sizeof *out)};
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            r.top.vectors[v] = vec_all(-INFINITY);
        to_lanes(&b, q, a->qkv + b.q_at, b.qkv_step, b.scale);

        while (next_keys(&b)) {
            score(&b, scores, a->qkv, q);
            advance_softmax(&b, &r, scores);
            add_to_queries(&b, out, a->qkv + b.v_at, scores);
        }

        for (size_t i = 0; i < b.width; i++)
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                out[i].vectors[v] /= r.total.vectors[v];
        from_lanes(&b, a->out + b.out_at, b.out_step, out, 1);
        for (size_t i = 0; i < b.queries; i++)
            a->saved[b.saved_at + (b.query + i) * b.saved_step] = r.top.lanes[i] + logf(r.total.lanes[i]);
    }
}

static float dot(const float *x, const float *y, size_t count)
{
    vec sum = vec_all(0);
    for (size_t i = 0; i < count; i += DSP_LANES)
        sum = vec_fma(vec_load(x + i, count - i), vec_load(y + i, count - i), sum);
    return vec_sum(sum);
}

/* Turns scores into probabilities, and the gradient by the probabilities into the gradient by the scores.
 * `mean_d` is the former gradient's mean under the probabilities, which comes to dot(d_out, out). */
static void softmax_backward(const struct block *b, union strip *p, union strip *d, union strip log_total,
                             union strip mean_d)
{
    for (size_t k = 0; k < b->keys; k++) {
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            p[k].vectors[v] = vec_exp(p[k].vectors[v] - log_total.vectors[v]);
            d[k].vectors[v] = p[k].vectors[v] * (d[k].vectors[v] - mean_d.vectors[v]);
        }
    }
}

static void backward(const struct dsp_attention *a, const float *d_out, float *d_qkv, size_t sequence,
                     size_t head)
{
    struct block b = locate(a, sequence, head);
    size_t room = dsp_round_up(b.width, STRIP);
    union strip p[KEYS], d_scores[KEYS], scratch[5 * DSP_MAX_HEAD_WIDTH];
    union strip *q = scratch, *d_o = q + room, *d_q = d_o + room;
    union strip *q_strips = d_q + room, *d_o_strips = q_strips + room;

    for (size_t token = 0; token < b.length; token++) {
        memset(d_qkv + b.k_at + token * b.qkv_step, 0, b.width * sizeof *d_qkv);
        memset(d_qkv + b.v_at + token * b.qkv_step, 0, b.width * sizeof *d_qkv);
    }
    while (next_queries(&b)) {
        union strip log_total = {0}, mean_d = {0};
        for (size_t i = 0; i < b.queries; i++) {
            size_t at = b.out_at + (b.query + i) * b.out_step;
            log_total.lanes[i] = a->saved[b.saved_at + (b.query + i) * b.saved_step];
            mean_d.lanes[i] = dot(d_out + at, a->out + at, b.width);
        }
        to_lanes(&b, q, a->qkv + b.q_at, b.qkv_step, b.scale);
        to_strips(&b, q_strips, a->qkv + b.q_at, b.qkv_step, b.scale);
        to_lanes(&b, d_o, d_out + b.out_at, b.out_step, 1);
        to_strips(&b, d_o_strips, d_out + b.out_at, b.out_step, 1);
        memset(d_q, 0, b.width * sizeof *d_q);

        while (next_keys(&b)) {
            score(&b, p, a->qkv, q);
            dot_keys(&b, d_scores, a->qkv + b.v_at, d_o);
            softmax_backward(&b, p, d_scores, log_total, mean_d);
            add_to_queries(&b, d_q, a->qkv + b.k_at, d_scores);
            add_to_keys(&b, d_qkv + b.k_at, q_strips, d_scores);
            add_to_keys(&b, d_qkv + b.v_at, d_o_strips, p);
        }
        from_lanes(&b, d_qkv + b.q_at, b.qkv_step, d_q, b.scale);
    }
}

const struct dsp_attention_kernels DSP_AT_LEVEL(dsp_attention_kernels) = {.forward = forward,
                                                                          .backward = backward};
