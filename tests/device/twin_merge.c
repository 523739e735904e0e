/* Binned sums: the same bits in any order and grouping, and nearer the truth than fp32. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "common/random.h"
#include "tests/device/twin.h"

#define TERMS 6

static void *on_device(size_t bytes)
{
    void *memory;
    struct dsp_error err;
    assert_ok(device->ops->alloc(device, bytes, &memory, &err), &err);
    return memory;
}

/* Adds the terms before `cut` into one sum, and the rest into another that then travels through the host. */
static float *add_up(const struct dsp_part *terms, size_t term_count, size_t cut, size_t count)
{
    struct dsp_binned *bins = on_device(count * sizeof *bins), *carried = dsp_alloc(count, sizeof *carried);
    float *sum = on_device(count * sizeof *sum), *result = dsp_alloc(count, sizeof *result);
    device->ops->merge(device,
                       &(struct dsp_merge){bins, count, false, terms + cut, .part_count = term_count - cut});
    device->ops->download(device, carried, bins, count * sizeof *bins);
    sync_device(device);
    device->ops->merge(device, &(struct dsp_merge){bins, count, false, terms, .part_count = cut});
    device->ops->merge(
        device, &(struct dsp_merge){bins, count, true, &(struct dsp_part){carried, DSP_BINNED, 1}, 1, sum});
    device->ops->download(device, result, sum, count * sizeof *sum);
    sync_device(device);
    device->ops->release(device, bins);
    device->ops->release(device, sum);
    free(carried);
    return result;
}

/* Each element has a size of its own, from the subnormal up, and its terms spread over 2^80 below that. */
static void order_and_grouping_change_no_bit(void **state DSP_UNUSED)
{
    enum { COUNT = 70001 };
    static float values[TERMS][COUNT];
    struct dsp_part terms[TERMS], reversed[TERMS];
    uint64_t dice = 0;
    for (size_t t = 0; t < TERMS; t++) {
        for (size_t i = 0; i < COUNT; i++)
            values[t][i] =
                ldexpf(random_float(), (int)(i % 270) - 146 - (int)(dsp_random(&dice) % (1 + i % 80)));
        terms[t] = reversed[TERMS - 1 - t] = (struct dsp_part){values[t], DSP_F32, 1};
    }
    float *sum = add_up(terms, TERMS, 0, COUNT), *other = add_up(reversed, TERMS, 2, COUNT);
    assert_memory_equal(sum, other, COUNT * sizeof *sum);

    size_t worse_than_fp32 = 0, better = 0;
    for (size_t i = 0; i < COUNT; i++) {
        long double truth = 0, largest = 0;
        float plain = 0;
        for (size_t t = 0; t < TERMS; t++) {
            truth += values[t][i];
            plain += values[t][i];
            largest = fmaxl(largest, fabsl(values[t][i]));
        }
        long double error = fabsl(sum[i] - truth);
        require(error <= fabsl(truth) * 0x1p-24L + TERMS * largest * 0x1p-32L, "element %zu is %a, not %La",
                i, sum[i], truth);
        worse_than_fp32 += error > fabsl(plain - truth);
        better += error < fabsl(plain - truth);
    }
    require(better > 20 * worse_than_fp32, "%zu are better than in fp32, and %zu worse", better,
            worse_than_fp32);
    free(sum);
    free(other);
}

static void edges(void **state DSP_UNUSED)
{
    static const struct {
        float terms[3], sum;
    } rows[] = {
        {{0x1p30F, 1, -0x1p30F}, 1},       {{FLT_MAX, FLT_MAX, -FLT_MAX}, FLT_MAX},
        {{FLT_MAX, FLT_MAX, 0}, INFINITY}, {{FLT_TRUE_MIN, FLT_TRUE_MIN, -0.0F}, 2 * FLT_TRUE_MIN},
        {{1, INFINITY, 1}, NAN},           {{NAN, FLT_MAX, -INFINITY}, NAN},
    };
    for (size_t r = 0; r < DSP_COUNT_OF(rows); r++) {
        const float *t = rows[r].terms;
        struct dsp_part terms[] = {{t, DSP_F32, 1}, {t + 1, DSP_F32, 1}, {t + 2, DSP_F32, 1}};
        float *sum = add_up(terms, 3, r % 3, 1);
        require(*sum == rows[r].sum || (isnan(*sum) && isnan(rows[r].sum)), "row %zu gives %a", r, *sum);
        free(sum);
    }
}

int run_merge_tests(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(order_and_grouping_change_no_bit),
                                       cmocka_unit_test(edges)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
