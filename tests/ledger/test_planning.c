/* Epoch orders, the samples of each step, and micro-batches. */
#include <stdio.h>
#include <stdlib.h>

#include "common/bounds.h"
#include "common/random.h"
#include "server/ledger/planner.h"
#include "tests/check.h"

TEST(an_order_has_every_sample_once)
{
    static const uint32_t counts[] = {1, 2, 7, 255, 256, 257, 4097, 100003};
    for (size_t i = 0; i < DSP_COUNT_OF(counts); i++) {
        struct dsp_order order = dsp_order_make(counts[i], true, 5, i);
        bool *acked_step = dsp_alloc(counts[i], sizeof *acked_step);
        for (uint32_t position = 0; position < counts[i]; position++) {
            uint32_t id = dsp_order_at(&order, position);
            require(id < counts[i] && !acked_step[id], "%u of %u comes twice", id, counts[i]);
            acked_step[id] = true;
        }
        free(acked_step);
    }
    struct dsp_order largest = dsp_order_make(DSP_MAX_SAMPLES, true, 5, 0);
    assert_in_range(dsp_order_at(&largest, DSP_MAX_SAMPLES - 1), 0, DSP_MAX_SAMPLES - 1);
}

TEST(over_epochs_and_over_seeds_any_sample_may_follow_any_other)
{
    enum { COUNT = 10, DRAWS = 45000, EXPECTED = DRAWS / (COUNT * (COUNT - 1)) };
    for (int by_seed = 0; by_seed < 2; by_seed++) {
        unsigned pairs[COUNT][COUNT] = {0};
        for (uint64_t draw = 0; draw < DRAWS; draw++) {
            struct dsp_order order = dsp_order_make(COUNT, true, by_seed ? draw : 0, by_seed ? 0 : draw);
            pairs[dsp_order_at(&order, 0)][dsp_order_at(&order, 1)]++;
        }
        for (int i = 0; i < COUNT * COUNT; i++)
            if (i / COUNT != i % COUNT) /* Five standard deviations. */
                assert_in_range(pairs[i / COUNT][i % COUNT], EXPECTED - 112, EXPECTED + 112);
    }
}

static enum dsp_status plan_next(struct dsp_planner *planner, struct dsp_plan *plan, struct dsp_error *err)
{
    *plan = (struct dsp_plan){0};
    while (!plan->ready)
        DSP_TRY(dsp_planner_advance(planner, plan, err));
    return DSP_OK;
}

/* Writes the job's steps as "epoch:samples", with what was dropped (-) or skipped (!), and any error. */
static void describe_job(const struct dsp_config *config, const uint32_t *lengths, uint32_t count,
                         char text[1024])
{
    struct dsp_planner planner;
    struct dsp_plan plan;
    struct dsp_error err;
    dsp_planner_init(&planner, config, lengths, count);
    planner.longest_allowed = config->max_tokens;
    do {
        if (plan_next(&planner, &plan, &err) != DSP_OK)
            text += sprintf(text, "%.24s ", err.text);
        if (plan.dropped)
            text += sprintf(text, "-%zu ", plan.dropped);
        if (plan.oversize)
            text += sprintf(text, "!%u ", (unsigned)plan.oversize);
        if (plan.step)
            text += sprintf(text, "%u:%zu ", (unsigned)plan.epoch, plan.samples.count);
        dsp_samples_free(&plan.samples);
    } while (plan.step);
    text[-1] = '\0';
    dsp_planner_free(&planner);
}

TEST(steps_are_cut_by_the_boundary_and_never_span_epochs)
{
    static const uint32_t lengths[] = {4, 4, 3, 20, 1, 1, 8, 5, 5, 2};
    static const struct {
        struct dsp_config config;
        const char *want;
    } rows[] = {
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 4, .epochs = 1}, "0:4 0:4 0:2"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 4, .epochs = 2, .drop_last = true},
         "0:4 0:4 -2 1:4 1:4 -2"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 5, .epochs = 1, .drop_last = true}, "0:5 0:5"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 4, .max_steps = 4}, "0:4 0:4 0:2 1:4"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 4, .max_steps = 9, .epochs = 1}, "0:4 0:4 0:2"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 11, .epochs = 1}, "0:10"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 11, .max_steps = 1, .drop_last = true},
         "nothing would be trained"},
        {{.boundary = DSP_BOUNDARY_TOKENS, .quota = 10, .epochs = 1}, "0:2 0:1 0:1 0:3 0:2 0:1"},
        {{.boundary = DSP_BOUNDARY_TOKENS, .quota = 10, .epochs = 1, .drop_last = true},
         "0:2 0:1 0:1 0:3 0:2 -1"},
        {{.boundary = DSP_BOUNDARY_TOKENS, .quota = 10, .epochs = 1, .group_by_length = true},
         "0:1 0:1 0:2 0:2 0:4"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 4, .max_tokens = 7, .epochs = 1, .skip_oversize = true},
         "!1 0:4 !1 0:4"},
        {{.boundary = DSP_BOUNDARY_SAMPLES, .quota = 2, .max_tokens = 1, .epochs = 2, .skip_oversize = true},
         "!4 0:2 !8 1:2 !4"},
        {{.boundary = DSP_BOUNDARY_SAMPLES,
          .quota = 2,
          .max_tokens = 0,
          .max_steps = 1,
          .skip_oversize = true},
         "nothing would be trained !10"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        char text[1024];
        describe_job(&rows[i].config, lengths, DSP_COUNT_OF(lengths), text);
        assert_string_equal(text, rows[i].want);
    }
}

TEST(grouping_does_not_make_drop_last_drop_the_same_samples_every_epoch)
{
    static const uint32_t lengths[] = {9, 8, 7, 6, 5, 4, 3, 2, 1, 1};
    for (enum dsp_boundary boundary = DSP_BOUNDARY_TOKENS; boundary <= DSP_BOUNDARY_SAMPLES; boundary++) {
        struct dsp_config config = {
            .boundary = boundary, .epochs = 20, .shuffle = true, .drop_last = true, .group_by_length = true};
        config.quota = boundary == DSP_BOUNDARY_TOKENS ? 20 : 4;
        struct dsp_planner planner;
        struct dsp_plan plan;
        struct dsp_error err;
        unsigned uses[DSP_COUNT_OF(lengths)] = {0};
        dsp_planner_init(&planner, &config, lengths, DSP_COUNT_OF(lengths));
        while (plan_next(&planner, &plan, &err) == DSP_OK && plan.step) {
            for (size_t i = 0; i < plan.samples.count; i++)
                uses[plan.samples.items[i].id]++;
            dsp_samples_free(&plan.samples);
        }
        for (size_t i = 0; i < DSP_COUNT_OF(uses); i++)
            assert_in_range(uses[i], 5, 20);
        dsp_planner_free(&planner);
    }
}

TEST(a_planner_goes_on_from_any_steps_cursor_as_if_it_had_never_stopped)
{
    uint32_t lengths[300];
    for (uint64_t seed = 0, random = 0; seed < 32; seed++) {
        for (size_t i = 0; i < DSP_COUNT_OF(lengths); i++)
            lengths[i] = 1 + dsp_random(&random) % 9;
        struct dsp_config config = {.boundary = seed & 1,
                                    .quota = seed & 1 ? 2 + seed % 7 : 11 + seed,
                                    .epochs = 2,
                                    .shuffle = seed & 2,
                                    .drop_last = seed & 4,
                                    .group_by_length = seed & 8,
                                    .skip_oversize = seed & 16};
        struct dsp_planner unbroken, resumed;
        struct dsp_plan last = {0}, want, got;
        struct dsp_error err;
        dsp_planner_init(&unbroken, &config, lengths, DSP_COUNT_OF(lengths));
        do {
            dsp_planner_init(&resumed, &config, lengths, DSP_COUNT_OF(lengths));
            dsp_planner_seek(&resumed, last.step, last.end);
            unbroken.longest_allowed = resumed.longest_allowed = 8;
            assert_ok(plan_next(&unbroken, &want, &err), &err);
            assert_ok(plan_next(&resumed, &got, &err), &err);
            assert_true(got.step == want.step && got.epoch == want.epoch &&
                        got.samples.count == want.samples.count);
            assert_memory_equal(got.samples.items, want.samples.items,
                                got.samples.count * sizeof(struct dsp_sample));
            last = want;
            dsp_samples_free(&want.samples);
            dsp_samples_free(&got.samples);
            dsp_planner_free(&resumed);
        } while (last.step);
        dsp_planner_free(&unbroken);
    }
}

TEST(skipping_is_sliced_too)
{
    enum { COUNT = 1 << 20 };
    uint32_t *lengths = memset(dsp_alloc(COUNT, sizeof *lengths), 1, COUNT * sizeof *lengths);
    struct dsp_config config = {
        .boundary = DSP_BOUNDARY_SAMPLES, .quota = 1, .epochs = 1, .skip_oversize = true};
    struct dsp_planner planner;
    struct dsp_plan plan = {0};
    struct dsp_error err;
    dsp_planner_init(&planner, &config, lengths, COUNT);
    planner.longest_allowed = 1;
    assert_ok(dsp_planner_advance(&planner, &plan, &err), &err);
    assert_in_range(plan.oversize, 1, COUNT / 16);
    free(lengths);
}

TEST(a_huge_step_is_planned_a_slice_at_a_time)
{
    enum { COUNT = 1 << 20 };
    uint32_t *lengths = dsp_alloc(COUNT, sizeof *lengths);
    struct dsp_config config = {.boundary = DSP_BOUNDARY_SAMPLES, .quota = COUNT, .epochs = 1};
    struct dsp_planner planner;
    struct dsp_plan plan = {0};
    struct dsp_error err;
    dsp_planner_init(&planner, &config, lengths, COUNT);
    while (!plan.ready) {
        size_t before = plan.samples.count;
        assert_ok(dsp_planner_advance(&planner, &plan, &err), &err);
        assert_in_range(plan.samples.count - before, 0, COUNT / 16);
    }
    assert_true(plan.step == 1 && plan.samples.count == COUNT);
    dsp_samples_free(&plan.samples);
    free(lengths);
}

TEST(a_stock_is_sorted_by_every_byte_of_its_lengths)
{
    struct dsp_sample samples[1000];
    uint64_t random = 0;
    for (uint32_t i = 0; i < DSP_COUNT_OF(samples); i++)
        samples[i] =
            (struct dsp_sample){i, .length = 1 + dsp_random(&random) % (DSP_MAX_SAMPLE_LENGTH >> i % 30)};
    struct dsp_samples pending = {0};
    dsp_pending_add(&pending, samples, 300);
    dsp_pending_add(&pending, samples + 300, 700);
    assert_int_equal(pending.count, 1000);
    for (size_t i = 1; i < pending.count; i++)
        assert_true(pending.items[i - 1].length <= pending.items[i].length &&
                    pending.items[i].length == samples[pending.items[i].id].length);
    dsp_samples_free(&pending);
}

static void check_batch(const struct dsp_samples *batch, const struct dsp_caps *caps, bool *taken)
{
    uint64_t sum = 0, longest = 0;
    for (size_t i = 0; i < batch->count; i++) {
        assert_false(taken[batch->items[i].id]);
        taken[batch->items[i].id] = true;
        sum += batch->items[i].length;
        longest = DSP_MAX(longest, batch->items[i].length);
    }
    assert_int_equal(sum, batch->tokens);
    assert_in_range(caps->padded ? batch->count * longest : sum, 1, caps->tokens);
    assert_in_range(batch->count, 1, caps->samples);
}

TEST(micro_batches_keep_to_their_caps_and_take_each_sample_that_fits_once)
{
    for (uint64_t seed = 0; seed < 500; seed++) {
        uint64_t random = seed;
        struct dsp_sample samples[40];
        bool taken[DSP_COUNT_OF(samples)] = {0};
        for (uint32_t i = 0; i < DSP_COUNT_OF(samples); i++)
            samples[i] = (struct dsp_sample){i, .length = 1 + dsp_random(&random) % 50};
        struct dsp_caps caps = {1 + dsp_random(&random) % 200, 1 + dsp_random(&random) % 12, seed % 2};
        struct dsp_samples pending = {0}, batch;
        dsp_pending_add(&pending, samples, DSP_COUNT_OF(samples));

        while ((batch = dsp_pending_cut(&pending, &caps, INFINITY)).count > 0) {
            check_batch(&batch, &caps, taken);
            if (!caps.padded && batch.count < caps.samples &&
                pending.count > 0) /* Nothing more would have fitted. */
                assert_true(batch.tokens + pending.items[0].length > caps.tokens);
            dsp_samples_free(&batch);
        }
        for (size_t i = 0; i < DSP_COUNT_OF(samples); i++)
            assert_int_equal(taken[i], samples[i].length <= caps.tokens);
        dsp_samples_free(&pending);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_order_has_every_sample_once),
        cmocka_unit_test(over_epochs_and_over_seeds_any_sample_may_follow_any_other),
        cmocka_unit_test(steps_are_cut_by_the_boundary_and_never_span_epochs),
        cmocka_unit_test(grouping_does_not_make_drop_last_drop_the_same_samples_every_epoch),
        cmocka_unit_test(a_planner_goes_on_from_any_steps_cursor_as_if_it_had_never_stopped),
        cmocka_unit_test(skipping_is_sliced_too),
        cmocka_unit_test(a_huge_step_is_planned_a_slice_at_a_time),
        cmocka_unit_test(a_stock_is_sorted_by_every_byte_of_its_lengths),
        cmocka_unit_test(micro_batches_keep_to_their_caps_and_take_each_sample_that_fits_once),
    };
    return cmocka_run_group_tests_name("planning", tests, NULL, NULL);
}
