/* lamb_norms() and update() against plain loops in double precision, written from device.h and not from
 * rules.h.
 */
#include <stdlib.h>

#include "tests/device/twin.h"

#define TOLERANCE 1e-6
#define SCALE 0.37F
#define AVERAGE_GAIN 0.23F
#define KIND_COUNT (DSP_RULE_LAMB + 1)

/* No real optimizer's constants: each is large enough to matter and unlike the rest, so a mix-up shows. */
static struct dsp_rule random_rule(enum dsp_rule_kind kind)
{
    struct dsp_rule r = {.kind = kind};
    float *constants[] = {&r.l2,    &r.shrink, &r.rate,    &r.beta1,   &r.gain1, &r.lookahead,
                          &r.beta2, &r.gain2,  &r.unbias2, &r.epsilon, &r.decay, &r.floor2};
    for (size_t i = 0; i < DSP_COUNT_OF(constants); i++)
        *constants[i] = 0.6F + 0.3F * random_float();
    return r;
}

/* Returns d, having moved the moments. For Lamb that is both passes' work. */
static double plain_direction(const struct dsp_rule *r, double p, float *m, float *v, double sum)
{
    double g = SCALE * sum + r->l2 * p, old_m = *m;
    double new_m = r->beta1 * old_m + r->gain1 * g, new_v = (double)r->beta2 * *v + r->gain2 * g * g;
    switch (r->kind) {
    case DSP_RULE_KEEP:
    case DSP_RULE_SGD:
        break;
    case DSP_RULE_MOMENTUM:
        *m = (float)new_m;
        return new_m;
    case DSP_RULE_NESTEROV:
        *m = (float)new_m;
        return g + r->lookahead * new_m;
    case DSP_RULE_LION:
        *m = (float)(r->beta2 * old_m + r->gain2 * g);
        return new_m > 0 ? 1 : -1;
    case DSP_RULE_ADAGRAD:
        *m = (float)(old_m + g * g);
        return g / (sqrt(old_m + g * g + r->floor2) + r->epsilon);
    case DSP_RULE_ADAM:
    case DSP_RULE_LAMB:
        *m = (float)new_m;
        *v = (float)new_v;
        return r->kind == DSP_RULE_ADAM ? new_m / (r->unbias2 * sqrt(new_v) + r->epsilon)
                                        : new_m / (sqrt(new_v + r->floor2) + r->epsilon) + r->decay * p;
    }
    return g;
}

struct vectors {
    struct twin p, m, v, sum, average;
};

/* Keeps the random moments where a span's rule is well defined. */
static void tame(const struct dsp_span *s, struct vectors *x)
{
    const struct dsp_rule *r = &s->rule;
    for (size_t i = s->offset; i < s->offset + s->count; i++) {
        float *m = &x->m.want[i], g = SCALE * x->sum.want[i] + r->l2 * x->p.want[i];
        x->v.want[i] = fabsf(x->v.want[i]);
        if (r->kind == DSP_RULE_ADAGRAD)
            *m = fabsf(*m);
        if (r->kind == DSP_RULE_LION && fabsf(r->beta1 * *m + r->gain1 * g) < 1e-4F)
            *m += 0.01F; /* Rounding would decide the sign. */
    }
}

/* Returns what lamb_norms() should. */
static struct dsp_norms plain_update(const struct dsp_span *s, struct vectors *x, bool averaged)
{
    struct dsp_norms norms = {0};
    for (size_t i = s->offset; i < s->offset + s->count; i++) {
        double p = x->p.want[i],
               d = plain_direction(&s->rule, p, &x->m.want[i], &x->v.want[i], x->sum.want[i]);
        if (s->rule.kind == DSP_RULE_LAMB)
            norms = (struct dsp_norms){norms.params + p * p, norms.direction + d * d};
        if (s->rule.kind != DSP_RULE_KEEP)
            p = s->rule.shrink * p - s->rule.rate * d;
        x->p.want[i] = (float)p;
        if (averaged)
            x->average.want[i] = (float)((1.0 - AVERAGE_GAIN) * x->average.want[i] + AVERAGE_GAIN * p);
    }
    return norms;
}

/* A host vector that should get the spans' new values, and keep its own everywhere else. */
struct copy {
    float *memory, *values;
};

#define COPY_GUARD 32
#define UNTOUCHED 12345.0F

static struct copy copy_new(size_t count, size_t skew)
{
    float *memory = dsp_alloc(skew + count + COPY_GUARD, sizeof *memory);
    for (size_t i = 0; i < skew + count + COPY_GUARD; i++)
        memory[i] = UNTOUCHED;
    return (struct copy){memory, memory + skew};
}

/* A copy must have the very bits that the device has, rounded. */
static void copy_check(struct copy c, const struct twin *params, const struct dsp_update *u)
{
    struct copy want = copy_new(params->count, c.values - c.memory);
    for (const struct dsp_span *s = u->spans; s < u->spans + u->span_count; s++) {
        device->ops->download(device, want.values + s->offset, u->params + s->offset,
                              s->count * sizeof(float));
        sync_device(device);
        for (size_t i = s->offset; i < s->offset + s->count; i++)
            want.values[i] = plain_round(want.values[i], u->copy_type);
    }
    for (ptrdiff_t i = c.memory - c.values; i < (ptrdiff_t)(params->count + COPY_GUARD); i++)
        require(c.values[i] == want.values[i], "copy[%td] is %.9g, not %.9g (%zu elements)", i, c.values[i],
                want.values[i], params->count);
    free(want.memory);
}

struct test_case {
    size_t count; /* Of each vector. */
    const struct dsp_span *spans;
    size_t span_count;
    size_t skew, stagger; /* Each vector is `stagger` elements further from alignment than the one before. */
    size_t copy_count;    /* Up to 3. */
    enum dsp_dtype copy_type;
    bool averaged;
};

static void compare_passes(const struct dsp_update *u, struct vectors *x)
{
    struct dsp_norms *norms = dsp_alloc(u->span_count, sizeof *norms);
    memset(norms, 0xff, u->span_count * sizeof *norms);
    device->ops->lamb_norms(device, u, norms);
    device->ops->update(device, u);
    sync_device(device);
    for (size_t i = 0; i < u->span_count; i++) {
        struct dsp_norms got = norms[i], want = plain_update(&u->spans[i], x, u->average != NULL);
        require(is_close(got.params, want.params, 1e-11, 0) &&
                    is_close(sqrt(got.direction), sqrt(want.direction), TOLERANCE, TOLERANCE),
                "span %zu of %zu elements has norms %.17g and %.17g, not %.17g and %.17g", i,
                u->spans[i].count, got.params, got.direction, want.params, want.direction);
    }
    free(norms);
    twin_check(&x->p, "params", TOLERANCE);
    twin_check(&x->m, "moment1", TOLERANCE);
    twin_check(&x->v, "moment2", TOLERANCE);
    twin_check(&x->sum, "sum", 0);
    twin_check(&x->average, "average", TOLERANCE);
}

static void compare(struct test_case t)
{
    struct vectors x;
    struct twin *all[] = {&x.p, &x.m, &x.v, &x.sum, &x.average};
    for (size_t i = 0; i < DSP_COUNT_OF(all); i++)
        *all[i] = twin_new(device, t.count, t.skew + i * t.stagger);

    struct copy copies[3];
    float *destinations[3];
    for (size_t c = 0; c < t.copy_count; c++) {
        copies[c] = copy_new(t.count, t.skew + c);
        destinations[c] = copies[c].values;
    }

    struct dsp_update u = {
        .params = x.p.on_device,
        .sum = x.sum.on_device,
        .scale = SCALE,
        .spans = t.spans,
        .span_count = t.span_count,
        .copies = destinations,
        .copy_count = t.copy_count,
        .copy_type = t.copy_type,
        .average = t.averaged ? x.average.on_device : NULL,
        .average_gain = AVERAGE_GAIN,
    };
    /* The device gets only the moments that some rule needs. */
    for (const struct dsp_span *s = t.spans; s < t.spans + t.span_count; s++) {
        if (s->rule.kind != DSP_RULE_KEEP && s->rule.kind != DSP_RULE_SGD)
            u.moment1 = x.m.on_device;
        if (s->rule.kind == DSP_RULE_ADAM || s->rule.kind == DSP_RULE_LAMB)
            u.moment2 = x.v.on_device;
        tame(s, &x);
    }
    twin_upload(&x.m);
    twin_upload(&x.v);
    compare_passes(&u, &x);

    for (size_t c = 0; c < t.copy_count; c++) {
        copy_check(copies[c], &x.p, &u);
        free(copies[c].memory);
    }
    for (size_t i = 0; i < DSP_COUNT_OF(all); i++)
        twin_free(all[i]);
}

TEST(every_rule_at_awkward_lengths)
{
    for (size_t i = 0; i < awkward_count_count; i++) {
        for (enum dsp_rule_kind kind = 0; kind < KIND_COUNT; kind++) {
            struct dsp_span span = {0, awkward_counts[i], random_rule(kind)};
            compare((struct test_case){span.count, &span, 1, .copy_count = (i + kind) % 3,
                                       .copy_type = kind % 3, .averaged = i % 2});
        }
    }
}

TEST(every_alignment_shared_or_not)
{
    for (size_t skew = 0; skew < 16; skew++) {
        for (enum dsp_rule_kind kind = 0; kind < KIND_COUNT; kind++) {
            struct dsp_span span = {0, 4200, random_rule(kind)};
            compare((struct test_case){span.count, &span, 1, skew, .stagger = 0, .copy_count = 1});
            compare((struct test_case){span.count, &span, 1, skew, .stagger = 1, .copy_count = 1,
                                       .copy_type = (skew + kind) % 3, .averaged = true});
        }
    }
}

TEST(no_spans_change_nothing)
{
    struct dsp_span unused = {0};
    compare((struct test_case){100, &unused, 0, .copy_count = 1});
}

/* As a model's tensors: mostly small, some empty, each with its own rule, and here and there a gap. */
TEST(many_spans_with_gaps_between)
{
    static struct dsp_span spans[1500];
    size_t end = 0;
    for (size_t i = 0; i < DSP_COUNT_OF(spans); i++) {
        size_t gap = i % 4 == 0 ? i % 7 : 0, count = i % 101 == 50 ? 9000 + i : i * i % 37;
        spans[i] = (struct dsp_span){end + gap, count, random_rule(i % KIND_COUNT)};
        end += gap + count;
    }
    compare((struct test_case){end + 5, spans, DSP_COUNT_OF(spans), .copy_count = 3, .copy_type = DSP_F16,
                               .averaged = true});
}

TEST(spans_in_any_order)
{
    struct dsp_span spans[] = {{5000, 5000, random_rule(DSP_RULE_ADAM)},
                               {3, 4997, random_rule(DSP_RULE_SGD)},
                               {10001, 2, random_rule(DSP_RULE_NESTEROV)}};
    compare((struct test_case){10010, spans, DSP_COUNT_OF(spans), .copy_count = 2});
}

TEST(copies_longer_than_all_the_staging_buffers)
{
    struct dsp_span span = {3, (5 << 18) + 1, random_rule(DSP_RULE_ADAM)};
    compare((struct test_case){span.count + 6, &span, 1, .copy_count = 2});
    span = (struct dsp_span){3, (1 << 21) + 9, random_rule(DSP_RULE_KEEP)};
    compare((struct test_case){span.count + 6, &span, 1, .copy_count = 2, .copy_type = DSP_BF16});
}

TEST(norms_of_spans_that_share_tiles_or_outgrow_a_grid)
{
    struct dsp_span spans[] = {{0, 70001, random_rule(DSP_RULE_LAMB)},
                               {70001, 70001, random_rule(DSP_RULE_ADAM)},
                               {140002, 0, random_rule(DSP_RULE_LAMB)},
                               {140002, (1 << 20) + 4099, random_rule(DSP_RULE_LAMB)}};
    compare((struct test_case){spans[3].offset + spans[3].count, spans, .span_count = DSP_COUNT_OF(spans)});
}

/* Lanes past a span's end hold zeros, and with no epsilon their direction is 0 / 0. */
TEST(norms_leave_out_what_is_past_the_end)
{
    struct twin p = twin_new(device, 5, 0), m = twin_new(device, p.count, 0),
                v = twin_new(device, p.count, 0);
    struct dsp_span span = {0, p.count, {DSP_RULE_LAMB, .gain1 = 2, .gain2 = 1}};
    struct dsp_norms norms;
    device->ops->lamb_norms(
        device,
        &(struct dsp_update){p.on_device, m.on_device, v.on_device, p.on_device, 1, &span, .span_count = 1},
        &norms);
    sync_device(device);
    require(is_close(norms.direction, 4.0 * p.count, TOLERANCE, 0), "the squared norm is %g",
            norms.direction);
    twin_free(&v);
    twin_free(&m);
    twin_free(&p);
}

TEST(lion_stays_put_without_a_gradient_or_a_moment)
{
    struct twin p = twin_new(device, 101, 0), m = twin_new(device, p.count, 0);
    struct dsp_span span = {0, p.count, {DSP_RULE_LION, .shrink = 1, .rate = 1, .gain1 = 1}};
    device->ops->update(
        device, &(struct dsp_update){p.on_device, m.on_device, NULL, p.on_device, 0, &span, .span_count = 1});
    twin_check(&p, "params", 0);
    twin_free(&m);
    twin_free(&p);
}

/* A skipped step's sum is not finite, and its parameters must still reach the workers. */
TEST(holding_does_not_read_the_sum)
{
    struct twin p = twin_new(device, 101, 0), sum = twin_new(device, p.count, 0);
    for (size_t i = 0; i < sum.count; i++)
        sum.want[i] = NAN;
    twin_upload(&sum);
    struct dsp_span span = {0, p.count, random_rule(DSP_RULE_KEEP)};
    struct copy copy = copy_new(p.count, 0);
    struct dsp_update u = {p.on_device, NULL, NULL,         sum.on_device,  SCALE,
                           &span,       1,    &copy.values, .copy_count = 1};
    device->ops->update(device, &u);
    twin_check(&p, "params", 0);
    copy_check(copy, &p, &u);
    free(copy.memory);
    twin_free(&sum);
    twin_free(&p);
}

/* The CPU takes 2^26 elements at a time. To keep this cheap, one sparse vector is doubled and measured. */
TEST(a_model_sized_vector_is_covered_exactly_once)
{
    const size_t count = (1 << 26) + (1 << 17), stride = 50021;
    const float one = 1;
    struct dsp_error err;
    void *memory;
    assert_ok(device->ops->alloc(device, count * sizeof(float), &memory, &err), &err);
    float *params = memory;
    double want = 4.0 * dsp_ceil_div(count, stride), squared_norm = -1;
    for (size_t i = 0; i < count; i += stride)
        device->ops->upload(device, params + i, &one, sizeof one);

    struct dsp_span span = {0, count, {DSP_RULE_SGD, .shrink = 2}};
    device->ops->update(device, &(struct dsp_update){params, NULL, NULL, params, 0, &span, .span_count = 1});
    device->ops->reduce(device, &(struct dsp_reduce){params, count, true, NULL, 0, &squared_norm});
    sync_device(device);
    require(squared_norm == want, "the squared norm is %g, not %g", squared_norm, want);
    device->ops->release(device, memory);
}

int run_update_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rule_at_awkward_lengths),
        cmocka_unit_test(every_alignment_shared_or_not),
        cmocka_unit_test(no_spans_change_nothing),
        cmocka_unit_test(many_spans_with_gaps_between),
        cmocka_unit_test(spans_in_any_order),
        cmocka_unit_test(copies_longer_than_all_the_staging_buffers),
        cmocka_unit_test(norms_of_spans_that_share_tiles_or_outgrow_a_grid),
        cmocka_unit_test(norms_leave_out_what_is_past_the_end),
        cmocka_unit_test(lion_stays_put_without_a_gradient_or_a_moment),
        cmocka_unit_test(holding_does_not_read_the_sum),
        cmocka_unit_test(a_model_sized_vector_is_covered_exactly_once),
    };
    return cmocka_run_group_tests_name("update", tests, NULL, NULL);
}
