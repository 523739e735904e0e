/* reduce() against a plain loop. Both add in fp32 and in the same order, so the sums must be equal. */
#include <float.h>
#include <stdlib.h>

#include "tests/device/twin.h"

static const enum dsp_dtype types[] = {DSP_F32, DSP_BF16, DSP_F16};

static float element(const struct dsp_part *part, size_t i)
{
    if (part->type == DSP_F32)
        return ((const float *)part->values)[i];
    return plain_widen(((const uint16_t *)part->values)[i], part->type);
}

static double plain_reduce(float *sum, const struct dsp_reduce *r)
{
    double squared_norm = 0;
    for (size_t i = 0; i < r->count; i++) {
        if (!r->accumulate)
            sum[i] = 0;
        for (size_t p = 0; p < r->part_count; p++)
            sum[i] += r->parts[p].scale * element(&r->parts[p], i);
        squared_norm += (double)sum[i] * sum[i];
    }
    return squared_norm;
}

/* Returns the device's squared norm. */
static double reduce(const struct twin *sum, bool accumulate, const struct dsp_part *parts, size_t part_count)
{
    double squared_norm = -1;
    device->ops->reduce(device, &(struct dsp_reduce){sum->on_device, sum->count, accumulate, parts,
                                                     part_count, &squared_norm});
    sync_device(device);
    return squared_norm;
}

/* The values start `skew` elements into their allocation and end with it, where ASan sees an overrun. */
static struct dsp_part random_part(enum dsp_dtype type, size_t count, size_t skew)
{
    void *memory = dsp_alloc(skew + count, dsp_dtype_size(type));
    uint16_t one = type == DSP_BF16 ? 0x3f80 : 0x3c00;
    for (size_t i = skew; i < skew + count; i++) {
        if (type == DSP_F32)
            ((float *)memory)[i] = random_float();
        else
            ((uint16_t *)memory)[i] = (one + (int)(500 * random_float())) | (random_float() < 0) << 15;
    }
    return (struct dsp_part){(char *)memory + skew * dsp_dtype_size(type), type, 3 * random_float()};
}

struct test_case {
    size_t count, skew;
    size_t part_count, first_type; /* The parts take the types in turn. */
    bool accumulate, without_norm;
};

static void compare(struct test_case t)
{
    struct twin sum = twin_new(device, t.count, t.skew);
    struct dsp_part *parts = dsp_alloc(t.part_count, sizeof *parts);
    for (size_t p = 0; p < t.part_count; p++)
        parts[p] =
            random_part(types[(t.first_type + p) % DSP_COUNT_OF(types)], t.count, t.skew * (p + 1) % 8);

    double got = -1;
    struct dsp_reduce r = {sum.on_device, t.count,      t.accumulate,
                           parts,         t.part_count, t.without_norm ? NULL : &got};
    double want = plain_reduce(sum.want, &r);
    device->ops->reduce(device, &r);
    twin_check(&sum, "sum", 0);
    require(t.without_norm || is_close(got, want, 1e-11, 0),
            "the squared norm of %zu elements from %zu parts is %.17g, not %.17g", t.count, t.part_count, got,
            want);

    for (size_t p = 0; p < t.part_count; p++)
        free((char *)parts[p].values - t.skew * (p + 1) % 8 * dsp_dtype_size(parts[p].type));
    free(parts);
    twin_free(&sum);
}

TEST(every_type_at_awkward_lengths)
{
    for (size_t i = 0; i < awkward_count_count; i++)
        for (size_t type = 0; type < DSP_COUNT_OF(types); type++)
            compare((struct test_case){awkward_counts[i], .part_count = 1, .first_type = type,
                                       .accumulate = (i + type) % 2});
}

TEST(every_alignment)
{
    for (size_t skew = 0; skew < 16; skew++) {
        compare((struct test_case){2100, skew, .part_count = 3, .accumulate = false});
        compare((struct test_case){2100, skew, .part_count = 3, .accumulate = true});
    }
}

TEST(from_no_parts_to_many)
{
    for (size_t part_count = 0; part_count <= 25; part_count++) {
        compare((struct test_case){2100, .part_count = part_count, .accumulate = false});
        compare((struct test_case){2100, .part_count = part_count, .accumulate = true});
        compare((struct test_case){2100, .part_count = part_count, .accumulate = part_count % 2,
                                   .without_norm = true});
    }
}

TEST(many_parts_longer_than_a_staging_buffer)
{
    compare((struct test_case){(2 << 18) + 5, .skew = 1, .part_count = 9});
}

TEST(the_norm_alone_of_more_than_a_grid_covers_at_once)
{
    compare((struct test_case){(1 << 21) + 2049, .accumulate = true});
}

TEST(a_sum_that_is_not_kept_is_not_read)
{
    struct twin sum = twin_new(device, 101, 0);
    for (size_t i = 0; i < sum.count; i++)
        sum.want[i] = NAN;
    twin_upload(&sum);
    assert_true(reduce(&sum, false, NULL, 0) == 0);
    memset(sum.want, 0, sum.count * sizeof(float));
    twin_check(&sum, "sum", 0);
    twin_free(&sum);
}

/* Subnormals, infinities and NaNs among them. */
TEST(every_16_bit_value_widens_exactly)
{
    static uint16_t values[1 << 16];
    static float got[1 << 16];
    for (size_t i = 0; i < DSP_COUNT_OF(values); i++)
        values[i] = i;
    struct twin sum = twin_new(device, DSP_COUNT_OF(values), 0);
    for (enum dsp_dtype type = DSP_BF16; type <= DSP_F16; type++) {
        struct dsp_part part = {values, type, 1};
        reduce(&sum, false, &part, 1);
        device->ops->download(device, got, sum.on_device, sizeof got);
        sync_device(device);
        for (size_t i = 0; i < sum.count; i++) {
            float want = element(&part, i);
            require(isnan(want) ? isnan(got[i]) : got[i] == want, "%#zx of type %d became %a, not %a", i,
                    type, got[i], want);
        }
    }
    twin_free(&sum);
}

/* Added in their own type, they would stall at 256 and 2,048. */
TEST(sixteen_bit_ones_add_up_in_fp32)
{
    static struct dsp_part parts[4096];
    uint16_t ones[19];
    for (enum dsp_dtype type = DSP_BF16; type <= DSP_F16; type++) {
        struct twin sum = twin_new(device, DSP_COUNT_OF(ones), 0);
        for (size_t i = 0; i < sum.count; i++) {
            ones[i] = type == DSP_BF16 ? 0x3f80 : 0x3c00;
            sum.want[i] = 4096;
        }
        for (size_t p = 0; p < DSP_COUNT_OF(parts); p++)
            parts[p] = (struct dsp_part){ones, type, 1};

        reduce(&sum, false, parts, DSP_COUNT_OF(parts));
        twin_check(&sum, "added at once", 0);
        for (size_t p = 0; p < DSP_COUNT_OF(parts); p++)
            device->ops->reduce(device,
                                &(struct dsp_reduce){sum.on_device, sum.count, p > 0, &parts[p], 1, NULL});
        twin_check(&sum, "added one by one", 0);
        twin_free(&sum);
    }
}

TEST(one_bad_value_anywhere_spoils_the_norm)
{
    static const float bad[] = {NAN, INFINITY, -INFINITY};
    struct twin sum = twin_new(device, (1 << 18) + 2, 0);
    float *values = dsp_alloc(sum.count, sizeof *values);
    for (size_t i = 0; i < awkward_count_count; i++) {
        size_t at = awkward_counts[i];
        values[at] = bad[(i + i / 3) % DSP_COUNT_OF(bad)];
        double squared_norm = reduce(&sum, false, &(struct dsp_part){values, DSP_F32, 1}, 1);
        require(!isfinite(squared_norm), "with %g at %zu, the squared norm is %g", values[at], at,
                squared_norm);
        values[at] = 0;
    }
    free(values);
    twin_free(&sum);
}

TEST(the_norm_is_finite_until_the_sum_itself_overflows)
{
    static const float values[] = {1e30F, -1e30F, 1e-30F, FLT_MAX, 1e30F};
    struct dsp_part part = {values, DSP_F32, 1};
    struct twin sum = twin_new(device, DSP_COUNT_OF(values), 0);
    double want =
        plain_reduce(sum.want, &(struct dsp_reduce){.count = sum.count, .parts = &part, .part_count = 1});
    assert_true(isfinite(want) && is_close(reduce(&sum, false, &part, 1), want, 1e-11, 0));
    assert_false(isfinite(reduce(&sum, true, &part, 1)));
    assert_false(isfinite(reduce(&sum, true, NULL, 0)));
    twin_free(&sum);
}

int run_reduce_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_at_awkward_lengths),
        cmocka_unit_test(every_alignment),
        cmocka_unit_test(from_no_parts_to_many),
        cmocka_unit_test(many_parts_longer_than_a_staging_buffer),
        cmocka_unit_test(the_norm_alone_of_more_than_a_grid_covers_at_once),
        cmocka_unit_test(a_sum_that_is_not_kept_is_not_read),
        cmocka_unit_test(every_16_bit_value_widens_exactly),
        cmocka_unit_test(sixteen_bit_ones_add_up_in_fp32),
        cmocka_unit_test(one_bad_value_anywhere_spoils_the_norm),
        cmocka_unit_test(the_norm_is_finite_until_the_sum_itself_overflows),
    };
    return cmocka_run_group_tests_name("reduce", tests, NULL, NULL);
}
