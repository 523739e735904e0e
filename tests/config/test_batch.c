#include "server/config/batch.h"
#include "tests/config/fixture.h"

TEST(strict_batch_resolves_and_refuses_as_deepspeed_does)
{
    json_t *cases = load_cases("batch_triad.json"), *row;
    size_t i;
    json_array_foreach(cases, i, row) {
        json_t *values = json_object_get(row, "config"), *want = json_object_get(row, "expect");
        json_object_set_new(values, "dsparam", tree_of("strict_batch: true"));
        struct dsp_settings s;
        struct dsp_error err;
        dsp_settings_init(&s, values, NULL);
        struct dsp_batch_keys got = dsp_batch_resolve(&s, integer_at(row, "world_size"));
        bool resolved = dsp_settings_finish(&s, &err) == DSP_OK;
        require(resolved == json_is_object(want), "case %zu: %s", i, resolved ? "not refused" : err.text);
        require(!resolved || (got.size == integer_at(want, "train_batch_size") &&
                              got.micro_batch == integer_at(want, "train_micro_batch_size_per_gpu") &&
                              got.accumulation == integer_at(want, "gradient_accumulation_steps")),
                "case %zu resolves differently", i);
    }
    json_decref(cases);
}

#define SIZE "train_batch_size"
#define MICRO "train_micro_batch_size_per_gpu"
#define STEPS "gradient_accumulation_steps"
#define OPTIMIZER "optimizer: {type: SGD, params: {lr: 1}}"
#define WHOLE OPTIMIZER ", dsparam: {whole_micro_batches: true}"

TEST(two_workers_get_a_boundary_from_any_keys)
{
    static const struct {
        const char *text;
        enum dsp_boundary boundary;
        int64_t quota, micro_batch;
        const char *warning;
    } rows[] = {
        {SIZE ": 32", DSP_BOUNDARY_SAMPLES, 32, 16, NULL},
        {MICRO ": 4, " STEPS ": 3", DSP_BOUNDARY_SAMPLES, 24, 4, NULL},
        {"train_step_batch_size: 4", DSP_BOUNDARY_SAMPLES, 8, 4, NULL},
        {"batch: {" SIZE ": 32, " STEPS ": 4}", DSP_BOUNDARY_SAMPLES, 32, 4, NULL},
        {SIZE ": 1", DSP_BOUNDARY_SAMPLES, 1, 1, "train_batch_size decides each step"},
        {SIZE ": 33, " STEPS ": 2", DSP_BOUNDARY_SAMPLES, 33, 9, "in micro-batches of at most 9"},
        {SIZE ": 32, " MICRO ": 8, " STEPS ": 1", DSP_BOUNDARY_SAMPLES, 32, 8, "x 2 workers = 16"},
        {"{}", DSP_BOUNDARY_MICRO_STEPS, 1, 0, NULL},
        {STEPS ": 4", DSP_BOUNDARY_MICRO_STEPS, 4, 0, NULL},
        {SIZE ": 32, " MICRO ": 4, dsparam: {boundary: micro_steps}", DSP_BOUNDARY_MICRO_STEPS, 4, 4, NULL},
        {SIZE ": 32, dsparam: {train_batch_tokens: 99}", DSP_BOUNDARY_TOKENS, 99, 0, NULL},
        {MICRO ": 4, dsparam: {train_batch_tokens: 99}", DSP_BOUNDARY_TOKENS, 99, 4, NULL},
        {SIZE ": 8, dsparam: {train_batch_tokens: 99, boundary: samples}", DSP_BOUNDARY_SAMPLES, 8, 4, NULL},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config c = config_of(rows[i].text, NULL);
        require(c.boundary == rows[i].boundary && c.quota == rows[i].quota &&
                    c.micro_batch == rows[i].micro_batch,
                "%s: %d %s, at most %d at once", rows[i].text, (int)c.quota, dsp_boundary_names[c.boundary],
                (int)c.micro_batch);
        assert_warned(&c, rows[i].warning);
        dsp_config_free(&c);
    }
}

TEST(a_size_that_the_boundary_does_not_use_is_listed_as_ignored)
{
    static const char *const rows[][2] = {
        {SIZE ": 8, dsparam: {train_batch_tokens: 99}", SIZE},
        {SIZE ": 8, dsparam: {train_batch_tokens: 99, boundary: samples}", "dsparam.train_batch_tokens"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config c = config_of(rows[i][0], NULL);
        assert_int_equal(json_object_size(c.ignored), 1);
        assert_non_null(json_object_get(c.ignored, rows[i][1]));
        dsp_config_free(&c);
    }
}

TEST(a_step_that_cannot_be_is_refused)
{
    static const char *const rows[][2] = {
        {SIZE ": 32, " MICRO ": 8, " STEPS ": 1, dsparam: {strict_batch: true}",
         SIZE ": is 32, but " MICRO " 8 x " STEPS " 1 x 2 workers = 16"},
        {MICRO ": 4, train_step_batch_size: 8", "train_step_batch_size: contradicts " MICRO},
        {"batch: {train_batchsize: 8}", "did you mean \"" SIZE "\"?"},
        {"dsparam: {boundary: tokens}", "dsparam.train_batch_tokens: is missing"},
        {"dsparam: {boundary: samples}", "dsparam.boundary: \"samples\" needs " SIZE},
        {SIZE ": 1e10", SIZE ": a step of 10000000000 samples is past the limit"},
        {MICRO ": 4e9, " STEPS ": 1e7", MICRO ": makes a batch of 8e+16 samples"},
        {"dsparam: {batch_schedule: {step: 2, quota: 4}}", "dsparam.batch_schedule: expected a list"},
        {"dsparam: {batch_schedule: [2, 4]}", "dsparam.batch_schedule.0: expected {\"step\": N"},
        {"dsparam: {batch_schedule: [[2, 4, 6]]}", "dsparam.batch_schedule.0: expected"},
        {"dsparam: {batch_schedule: [{step: 2, size: 4}]}", "dsparam.batch_schedule.0.quota: is missing"},
        {"dsparam: {batch_schedule: [[0, 4]]}", "dsparam.batch_schedule.0.0: expected a whole number from 1"},
        {"dsparam: {batch_schedule: [[2, 0]]}", "dsparam.batch_schedule.0.1: expected a whole number from 1"},
        {"dsparam: {batch_schedule: [[2, 4], [2, 8]]}", "1.0: steps must rise, but 2 follows 2"},
        {SIZE ": 2, dsparam: {batch_schedule: [[2, 1e8]]}",
         "0.1: expected a whole number from 1 to 16777216"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        assert_refused(rows[i][0], NULL, rows[i][1]);
}

TEST(a_schedule_changes_the_quota_from_its_steps_on)
{
    static const int64_t quotas[] = {8, 8, 16, 100000000, 100000000, 100000000, 4, 4};
    struct dsp_config c = config_of(
        "dsparam: {train_batch_tokens: 8, batch_schedule: [{step: 3, quota: 16}, [4, 1e8], ['7', 4]]}", NULL);
    for (size_t i = 0; i < DSP_COUNT_OF(quotas); i++)
        assert_int_equal(dsp_config_quota(&c, i + 1), quotas[i]);
    assert_int_equal(dsp_config_quota(&c, UINT64_MAX), 4);
    assert_warned(&c, NULL);
    dsp_config_free(&c);
}

TEST(streams_count_micro_steps_unless_told_otherwise)
{
    static const struct {
        const char *text;
        enum dsp_boundary boundary;
        int64_t quota;
        const char *warning;
    } rows[] = {
        {"{}", DSP_BOUNDARY_MICRO_STEPS, 1, NULL},
        {SIZE ": 32, " MICRO ": 4", DSP_BOUNDARY_MICRO_STEPS, 4, NULL},
        {SIZE ": 32, " MICRO ": 4, " STEPS ": 1", DSP_BOUNDARY_MICRO_STEPS, 1, SIZE " does not decide"},
        {SIZE ": 32, dsparam: {boundary: samples}", DSP_BOUNDARY_SAMPLES, 32, NULL},
        {"dsparam: {train_batch_tokens: 99}", DSP_BOUNDARY_TOKENS, 99, NULL},
        {SIZE ": 32, dsparam: {batch_schedule: [[5, 64]]}", DSP_BOUNDARY_MICRO_STEPS, 1,
         "counts micro-steps"},
        {"dsparam: {shuffle: false, epochs: 1}", DSP_BOUNDARY_MICRO_STEPS, 1, NULL},
        {"dsparam: {shuffle: true}", DSP_BOUNDARY_MICRO_STEPS, 1, "dsparam.shuffle has no effect"},
        {"dsparam: {group_by_length: true}", DSP_BOUNDARY_MICRO_STEPS, 1, "group_by_length has no effect"},
        {"dataloader_drop_last: true", DSP_BOUNDARY_MICRO_STEPS, 1, "dataloader_drop_last has no effect"},
        {"dsparam: {epochs: 2}", DSP_BOUNDARY_MICRO_STEPS, 1, "dsparam.epochs has no effect"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config_source source = source_of(rows[i].text);
        struct dsp_config c;
        struct dsp_error err;
        assert_ok(dsp_config_read(&c, &source, DSP_CONFIG_STREAMED, NULL, 2, &err), &err);
        require(c.boundary == rows[i].boundary && c.quota == rows[i].quota, "%s: %d %s", rows[i].text,
                (int)c.quota, dsp_boundary_names[c.boundary]);
        assert_true(c.streamed && !c.shuffle && !c.group_by_length && !c.drop_last && c.epochs == 1);
        assert_warned(&c, rows[i].warning);
        dsp_config_free(&c);
        dsp_config_source_free(&source);
    }
}

TEST(micro_steps_have_no_short_step_to_drop)
{
    struct dsp_config c = config_of("dsparam: {boundary: micro_steps, drop_last: true}", NULL);
    assert_false(c.drop_last);
    assert_warned(&c, "dsparam.drop_last has no effect");
    dsp_config_free(&c);
}

TEST(a_missing_size_is_a_warning_only_once_the_offer_lacks_it_too)
{
    static const char *const rows[][3] = {
        {"dsparam: {drop_last: true, batch_schedule: [[5, 64]]}", NULL, NULL},
        {"dsparam: {drop_last: true, batch_schedule: [[5, 64]]}", OPTIMIZER ", " SIZE ": 32", NULL},
        {"{}", OPTIMIZER, "no batch size is given"},
        {STEPS ": 4", OPTIMIZER, "4 micro-batches from each live worker"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config c = config_of(rows[i][0], rows[i][1]);
        assert_warned(&c, rows[i][2]);
        dsp_config_free(&c);
    }
}

TEST(whole_micro_batches_go_only_with_steps_of_leased_samples)
{
    struct dsp_config c = config_of(SIZE ": 32", WHOLE);
    assert_true(c.whole_micro_batches);
    dsp_config_free(&c);
    assert_refused("dsparam: {train_batch_tokens: 9}", WHOLE,
                   "whole_micro_batches: cannot go with dsparam.train_batch_tokens");
    assert_refused(SIZE ": 32, dsparam: {reproducible: true, max_tokens: 9}", WHOLE,
                   "whole_micro_batches: cannot go with dsparam.reproducible");

    struct dsp_config_source source = source_of(WHOLE);
    struct dsp_error err;
    assert_int_equal(dsp_config_read(&c, &source, DSP_CONFIG_STREAMED, NULL, 2, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "whole_micro_batches: cannot go with streams");
    dsp_config_source_free(&source);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strict_batch_resolves_and_refuses_as_deepspeed_does),
        cmocka_unit_test(two_workers_get_a_boundary_from_any_keys),
        cmocka_unit_test(a_size_that_the_boundary_does_not_use_is_listed_as_ignored),
        cmocka_unit_test(a_step_that_cannot_be_is_refused),
        cmocka_unit_test(a_schedule_changes_the_quota_from_its_steps_on),
        cmocka_unit_test(streams_count_micro_steps_unless_told_otherwise),
        cmocka_unit_test(micro_steps_have_no_short_step_to_drop),
        cmocka_unit_test(a_missing_size_is_a_warning_only_once_the_offer_lacks_it_too),
        cmocka_unit_test(whole_micro_batches_go_only_with_steps_of_leased_samples),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
