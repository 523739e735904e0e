/* The same short training run, on other devices and thread counts, must end with the same bits. */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cpu/simd/kernels.h"
#include "tests/device/twin.h"

#define COUNT ((size_t)700009) /* More tiles than any thread count here, and a ragged end. */
#define STEPS 3

enum { PARAMS, MOMENT1, MOMENT2, SUM, AVERAGE, VECTOR_COUNT };

struct outcome {
    uint32_t bits[VECTOR_COUNT * COUNT];
    double squared_norms[STEPS];
    struct dsp_norms lamb_norms[STEPS];
};

static float gradients[COUNT + STEPS];

static struct dsp_span span(size_t offset, size_t end, enum dsp_rule_kind kind)
{
    struct dsp_rule rule = {kind,
                            .l2 = 0.01F,
                            .shrink = 0.999F,
                            .rate = 0.003F,
                            .beta1 = 0.9F,
                            .gain1 = 0.1F,
                            .lookahead = 0.9F,
                            .beta2 = 0.999F,
                            .gain2 = 0.001F,
                            .unbias2 = 18.3F,
                            .epsilon = 1e-8F,
                            .decay = 0.02F};
    return (struct dsp_span){offset, end - offset, rule};
}

/* Closes the device. */
static struct outcome *train(struct dsp_device *d)
{
    const struct dsp_span spans[] = {span(0, 1001, DSP_RULE_SGD),
                                     span(1001, 70003, DSP_RULE_MOMENTUM),
                                     span(70003, 140002, DSP_RULE_NESTEROV),
                                     span(140002, 400009, DSP_RULE_ADAM),
                                     span(400009, 420000, DSP_RULE_LION),
                                     span(420000, 440005, DSP_RULE_ADAGRAD),
                                     span(440005, COUNT, DSP_RULE_LAMB)};
    struct outcome *out = DSP_NEW(struct outcome);
    struct dsp_error err;
    void *memory;
    assert_ok(d->ops->alloc(d, sizeof out->bits, &memory, &err), &err);
    float(*vectors)[COUNT] = memory;
    const struct dsp_update update = {vectors[PARAMS],
                                      vectors[MOMENT1],
                                      vectors[MOMENT2],
                                      vectors[SUM],
                                      0.3F,
                                      spans,
                                      DSP_COUNT_OF(spans),
                                      .average = vectors[AVERAGE],
                                      .average_gain = 0.01F};

    for (size_t step = 0; step < STEPS; step++) {
        const struct dsp_part parts[] = {{gradients + step, DSP_F32, 0.7F},
                                         {gradients + step + 1, DSP_F32, 1.9F}};
        d->ops->reduce(d, &(struct dsp_reduce){vectors[SUM], COUNT, false, parts, DSP_COUNT_OF(parts),
                                               &out->squared_norms[step]});
        struct dsp_norms norms[DSP_COUNT_OF(spans)];
        d->ops->lamb_norms(d, &update, norms);
        d->ops->update(d, &update);
        sync_device(d);
        out->lamb_norms[step] = norms[DSP_COUNT_OF(spans) - 1];
    }
    d->ops->download(d, out->bits, memory, sizeof out->bits);
    sync_device(d);
    d->ops->release(d, memory);
    d->ops->close(d);
    return out;
}

static void require_same(const struct outcome *got, const struct outcome *want, double norm_tolerance)
{
    for (size_t i = 0; i < DSP_COUNT_OF(got->bits); i++) {
        float value;
        memcpy(&value, &got->bits[i], sizeof value);
        require(got->bits[i] == want->bits[i] && isfinite(value), "element %zu of vector %zu is %#x, not %#x",
                i % COUNT, i / COUNT, got->bits[i], want->bits[i]);
    }
    for (size_t step = 0; step < STEPS; step++) {
        require(is_close(got->squared_norms[step], want->squared_norms[step], norm_tolerance, 0),
                "squared norm %zu is %a, not %a", step, got->squared_norms[step], want->squared_norms[step]);
        struct dsp_norms a = got->lamb_norms[step], b = want->lamb_norms[step];
        require(is_close(a.params, b.params, norm_tolerance, 0) &&
                    is_close(a.direction, b.direction, norm_tolerance, 0),
                "Lamb's norms %zu are %a and %a, not %a and %a", step, a.params, a.direction, b.params,
                b.direction);
    }
}

TEST(the_number_of_threads_changes_no_bit)
{
    struct outcome *one = train(open_device(1)), *two = train(open_device(2)), *five = train(open_device(5));
    require_same(two, one, 0);
    require_same(five, one, 0);
    free(five);
    free(two);
    free(one);
}

TEST(the_portable_cpu_gives_the_same_bits)
{
    struct dsp_device *portable;
    struct dsp_error err;
    assert_ok(dsp_cpu_open_at(&dsp_simd_portable, 1, &portable, &err), &err);
    struct outcome *want = train(portable), *got = train(open_device(2));
    bool is_cpu = strncmp(device->name, "cpu", 3) == 0;
    require_same(got, want, is_cpu ? 0 : 1e-11); /* A GPU adds the squares in an order of its own. */
    free(got);
    free(want);
}

int run_repeat_tests(void)
{
    /* Of all magnitudes, so that the order of additions shows and Adam meets subnormal numbers. */
    for (size_t i = 0; i < DSP_COUNT_OF(gradients); i++)
        gradients[i] = ldexpf(random_float(), -(int)(i / 8 % 80));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_number_of_threads_changes_no_bit),
        cmocka_unit_test(the_portable_cpu_gives_the_same_bits),
    };
    return cmocka_run_group_tests_name("repeat", tests, NULL, NULL);
}
