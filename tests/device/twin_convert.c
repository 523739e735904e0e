/* Rounding to 16 bits, by the device and by cpu/convert.h, against the formats' definitions. */
#include <stdlib.h>

#include "cpu/convert.h"
#include "tests/device/twin.h"

#define PATTERNS (1 << 16)
#define UNTOUCHED 0x5a

static int fraction_bits(enum dsp_dtype type)
{
    return type == DSP_BF16 ? 7 : 10;
}

static int bias(enum dsp_dtype type)
{
    return (1 << (14 - fraction_bits(type))) - 1;
}

float plain_widen(uint16_t bits, enum dsp_dtype type)
{
    int width = fraction_bits(type), top = 2 * bias(type) + 1;
    int exponent = bits >> width & top, fraction = bits & ((1 << width) - 1);
    double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? ldexp(fraction, 1 - bias(type) - width)
                                       : ldexp(fraction + (1 << width), exponent - bias(type) - width);
    return (float)(bits >> 15 ? -magnitude : magnitude);
}

/* The distance between the type's values, from a finite x away from 0. */
static double spacing(float x, enum dsp_dtype type)
{
    int exponent = x == 0 ? 1 - bias(type) : DSP_MAX(ilogbf(x), 1 - bias(type));
    return ldexp(1, exponent - fraction_bits(type));
}

float plain_round(float x, enum dsp_dtype type)
{
    if (type == DSP_F32 || !isfinite(x))
        return x;
    double unit = spacing(x, type), rounded = nearbyint(x / unit) * unit;
    return fabs(rounded) >= ldexp(2, bias(type)) ? copysignf(INFINITY, x) : (float)rounded;
}

static float element(const void *values, enum dsp_dtype type, size_t i)
{
    return type == DSP_F32 ? ((const float *)values)[i] : plain_widen(((const uint16_t *)values)[i], type);
}

/* A host vector, `skew` elements past an aligned address, between bytes that nothing may change. */
struct output {
    enum dsp_dtype type;
    unsigned char *memory;
    void *values;
    size_t begin, end; /* In bytes. */
};

#define GUARD_BYTES 64

static struct output output_new(enum dsp_dtype type, size_t count, size_t skew)
{
    size_t begin = GUARD_BYTES + skew * dsp_dtype_size(type), end = begin + count * dsp_dtype_size(type);
    unsigned char *memory = memset(dsp_alloc(end + GUARD_BYTES, 1), UNTOUCHED, end + GUARD_BYTES);
    return (struct output){type, memory, memory + begin, begin, end};
}

/* Frees it. The sign of a zero counts, and the payload of a NaN does not. */
static void output_check(struct output o, const char *who, const float *from, float scale,
                         enum dsp_dtype type)
{
    size_t count = (o.end - o.begin) / dsp_dtype_size(o.type);
    for (size_t i = 0; i < count; i++) {
        float got = element(o.values, o.type, i), want = plain_round(scale * from[i], type);
        require(isnan(want) ? isnan(got) : got == want && !signbit(got) == !signbit(want),
                "%s, type %d: %a at %zu of %zu became %a, not %a", who, type, from[i], i, count, got, want);
    }
    for (size_t i = 0; i < GUARD_BYTES; i++)
        require(o.memory[o.begin - 1 - i] == UNTOUCHED && o.memory[o.end + i] == UNTOUCHED,
                "%s, type %d: wrote outside %zu elements", who, type, count);
    free(o.memory);
}

/* Every way there is to round a vector, and to widen it again. */
static void compare(const struct twin *from, enum dsp_dtype type, size_t skew, float scale)
{
    struct output narrow = output_new(type, from->count, skew), wide = output_new(DSP_F32, from->count, skew);
    dsp_narrow(narrow.values, type, from->want, from->count, scale);
    dsp_widen(wide.values, narrow.values, type, from->count);
    output_check(narrow, "dsp_narrow", from->want, scale, type);
    output_check(wide, "dsp_widen", from->want, scale, type);

    narrow = output_new(type, from->count, skew);
    wide = output_new(DSP_F32, from->count, skew);
    struct dsp_update hold = {
        .params = from->on_device,
        .spans = &(struct dsp_span){.count = from->count, .rule.kind = DSP_RULE_KEEP},
        .span_count = 1,
        .copies = (float *[]){wide.values},
        .copy_count = 1,
        .copy_type = type,
    };
    device->ops->download_as(device, narrow.values, type, from->on_device, from->count, scale);
    device->ops->update(device, &hold);
    sync_device(device);
    output_check(narrow, "download_as", from->want, scale, type);
    output_check(wide, "a copy", from->want, 1, type);
}

static void compare_random(size_t count, size_t skew, enum dsp_dtype type)
{
    struct twin from = twin_new(device, count, skew);
    compare(&from, type, skew / 2, 0.37F);
    twin_free(&from);
}

TEST(every_type_at_awkward_lengths_and_alignments)
{
    for (enum dsp_dtype type = DSP_F32; type <= DSP_F16; type++) {
        for (size_t i = 0; i < awkward_count_count; i++)
            compare_random(awkward_counts[i], 0, type);
        for (size_t skew = 1; skew < 16; skew++)
            compare_random(2100, skew, type);
    }
}

TEST(clearing_stays_within_its_vector)
{
    static const float zeros[100];
    for (size_t skew = 0; skew < 16; skew++) {
        for (size_t count = 0; count < DSP_COUNT_OF(zeros); count++) {
            struct output cleared = output_new(DSP_F32, count, skew);
            dsp_clear(cleared.values, count);
            output_check(cleared, "dsp_clear", zeros, 1, DSP_F32);
        }
    }
}

TEST(more_than_a_gpu_rounds_at_once)
{
    compare_random((1 << 21) + 9, 0, DSP_F16);
}

/* The tie above the largest value is where overflow begins, and the one above 0 is where underflow ends. */
TEST(every_16_bit_value_and_the_floats_around_it_and_around_its_tie)
{
    enum { CASES = 6 };
    struct twin from = twin_new(device, CASES * PATTERNS, 0);
    for (enum dsp_dtype type = DSP_BF16; type <= DSP_F16; type++) {
        for (size_t bits = 0; bits < PATTERNS; bits++) {
            float x = plain_widen(bits, type),
                  tie = isfinite(x) ? (float)(x + copysign(spacing(x, type) / 2, x)) : x;
            float cases[CASES] = {x,   nextafterf(x, -INFINITY),   nextafterf(x, INFINITY),
                                  tie, nextafterf(tie, -INFINITY), nextafterf(tie, INFINITY)};
            memcpy(from.want + CASES * bits, cases, sizeof cases);
        }
        twin_upload(&from);
        compare(&from, type, 0, 1);
    }
    twin_free(&from);
}

/* Among them NaNs that would become infinite if their low bits were cut, or 0 if they were rounded. */
TEST(floats_of_every_exponent_and_awkward_nans)
{
    struct twin from = twin_new(device, 2 * PATTERNS, 0);
    for (uint32_t high = 0; high < PATTERNS; high++) {
        uint32_t cases[] = {high << 16 | 1, high << 16 | 0xffff};
        memcpy(from.want + 2 * high, cases, sizeof cases);
    }
    twin_upload(&from);
    compare(&from, DSP_BF16, 0, 1);
    compare(&from, DSP_F16, 0, 1);
    twin_free(&from);
}

int run_convert_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_at_awkward_lengths_and_alignments),
        cmocka_unit_test(clearing_stays_within_its_vector),
        cmocka_unit_test(more_than_a_gpu_rounds_at_once),
        cmocka_unit_test(every_16_bit_value_and_the_floats_around_it_and_around_its_tie),
        cmocka_unit_test(floats_of_every_exponent_and_awkward_nans),
    };
    return cmocka_run_group_tests_name("convert", tests, NULL, NULL);
}
