/* Vectors of 4 and 8 bits, and error feedback. */
#include "common/random.h"
#include "cpu/quantize.h"
#include "tests/check.h"

enum { BLOCK = DSP_QUANTIZED_BLOCK, MOST = 3 * BLOCK + 7 };

static const enum dsp_dtype types[] = {DSP_Q4, DSP_Q8};

static float uniform(uint64_t *random)
{
    return (float)(dsp_random(random) % 20001) / 10000 - 1;
}

static void check_round_trip(enum dsp_dtype type, size_t count, uint64_t *random)
{
    float values[MOST], lost[MOST], back[MOST], largest[MOST / BLOCK + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        lost[i] = values[i] = ldexpf(uniform(random), 20 * (int)(i / BLOCK) - 40);
        largest[i / BLOCK] = fmaxf(largest[i / BLOCK], fabsf(values[i]));
    }
    DSP_AUTOFREE void *packed = dsp_alloc(dsp_dtype_bytes(type, count), 1);
    dsp_quantize(packed, type, lost, count);
    memcpy(back, packed, dsp_dtype_bytes(type, count));
    dsp_dequantize(back, false, back, type, count);
    for (size_t i = 0; i < count; i++) {
        float level = largest[i / BLOCK] / (type == DSP_Q4 ? 7 : 127);
        require(back[i] + lost[i] == values[i] && fabsf(lost[i]) <= 0.51F * level, "%s: value %zu of %zu",
                dsp_dtype_name(type), i, count);
    }
}

TEST(a_value_comes_back_to_half_a_level_of_its_own_block_and_the_rest_is_kept)
{
    uint64_t random = 1;
    for (size_t t = 0; t < DSP_COUNT_OF(types); t++)
        for (size_t count = 1; count <= MOST; count++)
            check_round_trip(types[t], count, &random);
}

TEST(a_value_that_is_not_finite_shows_and_zeros_stay_zeros)
{
    static const float bad[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < DSP_COUNT_OF(bad); i++) {
        float values[2 * BLOCK] = {[5] = bad[i]}, back[2 * BLOCK];
        dsp_quantize(back, DSP_Q4, values, DSP_COUNT_OF(values));
        dsp_dequantize(back, false, back, DSP_Q4, DSP_COUNT_OF(back));
        assert_true(isnan(back[5]) && back[BLOCK] == 0);
    }
}

static void push(struct dsp_feedback *f, uint64_t step, const float values[BLOCK], float sum[BLOCK])
{
    uint8_t packed[2 + BLOCK / 2];
    dsp_feedback_quantize(f, step, BLOCK, 0, packed, DSP_Q4, values, BLOCK);
    dsp_dequantize(sum, true, packed, DSP_Q4, BLOCK);
}

TEST(a_change_too_small_for_a_level_arrives_in_time_however_often_a_push_is_repeated)
{
    struct dsp_feedback f = {0};
    float values[BLOCK] = {7, 0.01F}, sum[BLOCK] = {0}, dropped[BLOCK] = {0};
    for (uint64_t step = 1; step <= 1000; step++) {
        push(&f, step, values, dropped);
        push(&f, step, values, sum);
    }
    assert_true(sum[0] == 7000 && sum[1] == 10);
    dsp_feedback_clear(&f);
}

TEST(the_error_of_a_huge_or_bad_push_is_not_carried_into_the_next)
{
    static const float spoilt[] = {1e30F, NAN};
    for (size_t i = 0; i < DSP_COUNT_OF(spoilt); i++) {
        struct dsp_feedback f = {0};
        float first[BLOCK] = {spoilt[i], 1e28F}, second[BLOCK] = {7, 1}, dropped[BLOCK] = {0},
              sum[BLOCK] = {0};
        push(&f, 1, first, dropped);
        push(&f, 2, second, sum);
        assert_memory_equal(sum, second, sizeof sum);
        dsp_feedback_clear(&f);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_value_comes_back_to_half_a_level_of_its_own_block_and_the_rest_is_kept),
        cmocka_unit_test(a_value_that_is_not_finite_shows_and_zeros_stay_zeros),
        cmocka_unit_test(a_change_too_small_for_a_level_arrives_in_time_however_often_a_push_is_repeated),
        cmocka_unit_test(the_error_of_a_huge_or_bad_push_is_not_carried_into_the_next),
    };
    return cmocka_run_group_tests_name("quantize", tests, NULL, NULL);
}
