/* Summing gradients and updating parameters. Both are bound by memory, so each byte makes one trip, however
 * many parts or copies there are. */
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

#define DSP_REAL vec
#define DSP_SQRT vec_sqrt
#define DSP_SIGN vec_sign
#include "common/rules.h"

/* A sum is built in registers, this many elements at a time, from all its parts at once. */
#define GROUP 32

/* Parts are fetched this many elements early. The processor's own guess falls behind with several. */
#define AHEAD 512

/* Element i is squared into partial sum i % SQUARE_SUMS, whatever the width of a vector. */
#define SQUARE_SUMS 16

/* Elements that are written, then squared or copied from the first-level cache. Fewer or more measure slower.
 */
#define BLOCK 128

static void copy_non_temporal(float *to, const float *from, size_t count)
{
    size_t i = 0;
    for (; i < count && (uintptr_t)(to + i) % sizeof(vec) != 0; i++)
        to[i] = from[i];
    for (; i + DSP_LANES <= count; i += DSP_LANES)
        vec_store_non_temporal((vec *)(to + i), vec_load(from + i, DSP_LANES));
    for (; i < count; i++)
        to[i] = from[i];
}

DSP_INLINE void add_parts(float *to, const struct dsp_reduce *args, size_t at, size_t count)
{
    vec sum[GROUP / DSP_LANES] = {0};
    size_t vectors = dsp_ceil_div(count, DSP_LANES);
    if (args->accumulate)
        for (size_t v = 0, i = 0; v < vectors; v++, i += DSP_LANES)
            sum[v] = vec_load(args->sum + at + i, count - i);
    for (size_t p = 0; p < args->part_count; p++) {
        const struct dsp_part *part = &args->parts[p];
        if (part->type == DSP_F32 && at + AHEAD + GROUP <= args->count)
            for (size_t i = 0; i < GROUP; i += DSP_CACHE_LINE / sizeof(float))
                __builtin_prefetch((const float *)part->values + at + AHEAD + i);
        for (size_t v = 0, i = 0; v < vectors; v++, i += DSP_LANES)
            sum[v] += part->scale * vec_load_as(part->type, part->values, at + i, count - i);
    }
    for (size_t v = 0, i = 0; v < vectors; v++, i += DSP_LANES)
        vec_store(to + i, count - i, sum[v]);
}

DSP_INLINE void add_squares(double squares[SQUARE_SUMS], const float *values, size_t count)
{
    size_t i = 0;
    for (; i + SQUARE_SUMS <= count; i += SQUARE_SUMS)
        for (size_t s = 0; s < SQUARE_SUMS; s++)
            squares[s] += (double)values[i + s] * values[i + s];
    for (; i < count; i++)
        squares[i % SQUARE_SUMS] += (double)values[i] * values[i];
}

static double total_of(const double squares[SQUARE_SUMS])
{
    double total = 0;
    for (size_t s = 0; s < SQUARE_SUMS; s++)
        total += squares[s];
    return total;
}

static double reduce(const struct dsp_reduce *args, struct dsp_range elements, bool non_temporal)
{
    double squares[SQUARE_SUMS] = {0};
    vec block[BLOCK / DSP_LANES];
    for (size_t begin = elements.begin; begin < elements.end; begin += BLOCK) {
        size_t i = 0, count = DSP_MIN(BLOCK, elements.end - begin);
        float *sum = non_temporal ? (float *)block : args->sum + begin;
        for (; i + GROUP <= count; i += GROUP)
            add_parts(sum + i, args, begin + i, GROUP);
        if (i < count)
            add_parts(sum + i, args, begin + i, count - i);
        if (args->squared_norm)
            add_squares(squares, sum, count);
        if (non_temporal)
            copy_non_temporal(args->sum + begin, sum, count);
    }
    if (non_temporal)
        vec_store_fence();
    return total_of(squares);
}

static struct dsp_norms lamb_norms(const struct dsp_update *args, const struct dsp_rule *rule,
                                   struct dsp_range elements)
{
    double param_squares[SQUARE_SUMS] = {0}, direction_squares[SQUARE_SUMS] = {0};
    for (size_t begin = elements.begin; begin < elements.end; begin += BLOCK) {
        size_t count = DSP_MIN(BLOCK, elements.end - begin);
        vec directions[BLOCK / DSP_LANES];
        for (size_t i = 0; i < count; i += DSP_LANES) {
            size_t at = begin + i, left = count - i;
            vec m = vec_load(args->moment1 + at, left), v = vec_load(args->moment2 + at, left);
            vec gradient = args->scale * vec_load(args->sum + at, left);
            directions[i / DSP_LANES] =
                dsp_rule_lamb_moments(rule, vec_load(args->params + at, left), gradient, &m, &v);
            vec_store(args->moment1 + at, left, m);
            vec_store(args->moment2 + at, left, v);
        }
        add_squares(param_squares, args->params + begin, count);
        add_squares(direction_squares, (const float *)directions, count);
    }
    return (struct dsp_norms){total_of(param_squares), total_of(direction_squares)};
}

/* `args` and `rule` come by value: the compiler can then see that no store changes them. */
DSP_INLINE void apply(enum dsp_rule_kind kind, struct dsp_update args, struct dsp_rule rule, size_t begin,
                      size_t end)
{
    unsigned moments = dsp_rule_moments(kind);
    bool takes_gradient = dsp_rule_takes_gradient(kind);
    for (size_t i = begin; i < end; i += DSP_LANES) {
        size_t left = end - i;
        vec m = moments >= 1 ? vec_load(args.moment1 + i, left) : vec_all(0);
        vec v = moments >= 2 ? vec_load(args.moment2 + i, left) : vec_all(0);
        vec gradient = takes_gradient ? args.scale * vec_load(args.sum + i, left) : vec_all(0);
        vec p = dsp_rule_apply(kind, &rule, vec_load(args.params + i, left), gradient, &m, &v);
        vec_store(args.params + i, left, p);
        if (takes_gradient && moments >= 1)
            vec_store(args.moment1 + i, left, m);
        if (takes_gradient && moments >= 2)
            vec_store(args.moment2 + i, left, v);
    }
}

/* One loop per kind, each without a branch on it. */
static void apply_any(const struct dsp_update *args, const struct dsp_rule *rule, size_t begin, size_t end)
{
    switch (rule->kind) {
    case DSP_RULE_KEEP:
        break;
    case DSP_RULE_SGD:
        apply(DSP_RULE_SGD, *args, *rule, begin, end);
        break;
    case DSP_RULE_MOMENTUM:
        apply(DSP_RULE_MOMENTUM, *args, *rule, begin, end);
        break;
    case DSP_RULE_NESTEROV:
        apply(DSP_RULE_NESTEROV, *args, *rule, begin, end);
        break;
    case DSP_RULE_ADAM:
        apply(DSP_RULE_ADAM, *args, *rule, begin, end);
        break;
    case DSP_RULE_LION:
        apply(DSP_RULE_LION, *args, *rule, begin, end);
        break;
    case DSP_RULE_ADAGRAD:
        apply(DSP_RULE_ADAGRAD, *args, *rule, begin, end);
        break;
    case DSP_RULE_LAMB:
        apply(DSP_RULE_LAMB, *args, *rule, begin, end);
        break;
    }
}

static void follow(float *average, float gain, const float *params, size_t count)
{
    for (size_t i = 0; i < count; i += DSP_LANES) {
        vec old = vec_load(average + i, count - i);
        vec_store(average + i, count - i, dsp_rule_average(old, gain, vec_load(params + i, count - i)));
    }
}

/* Takes one block at most. */
static void fill_copies(const struct dsp_update *args, size_t begin, size_t count, bool non_temporal)
{
    const float *values = args->params + begin;
    vec rounded[BLOCK / DSP_LANES];
    if (args->copy_type != DSP_F32) {
        for (size_t v = 0, i = 0; i < count; v++, i += DSP_LANES)
            rounded[v] =
                vec_widen(vec_narrow(vec_load(values + i, count - i), args->copy_type), args->copy_type);
        values = (const float *)rounded;
    }
    for (size_t c = 0; c < args->copy_count; c++) {
        if (non_temporal)
            copy_non_temporal(args->copies[c] + begin, values, count);
        else
            memcpy(args->copies[c] + begin, values, count * sizeof(float));
    }
}

static void update(const struct dsp_update *args, const struct dsp_rule *rule, struct dsp_range elements,
                   bool non_temporal)
{
    for (size_t begin = elements.begin, end; begin < elements.end; begin = end) {
        /* Blocks end at multiples of their size, so that in aligned vectors they share no cache line. */
        end = DSP_MIN(dsp_round_up(begin + 1, BLOCK), elements.end);
        apply_any(args, rule, begin, end);
        if (args->average)
            follow(args->average + begin, args->average_gain, args->params + begin, end - begin);
        if (args->copy_count > 0)
            fill_copies(args, begin, end - begin, non_temporal);
    }
    if (non_temporal)
        vec_store_fence();
}

const struct dsp_step_kernels DSP_AT_LEVEL(dsp_step_kernels) = {
    .reduce = reduce,
    .lamb_norms = lamb_norms,
    .update = update,
};
