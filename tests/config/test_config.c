#include <stdlib.h>
#include <unistd.h>

#include "common/file.h"
#include "server/config/offer.h"
#include "tests/config/fixture.h"

#define SGD "optimizer: {type: SGD}\n"

TEST(an_empty_config_has_the_defaults)
{
    struct dsp_config c = config_of("{}", NULL);
    assert_true(c.epochs == 1 && c.max_steps == 0 && c.seed == 0);
    assert_true(c.shuffle && !c.drop_last && !c.log_samples);
    assert_true(!c.streamed && !c.group_by_length && !c.skip_oversize && !c.eval_every && c.ema_decay == 0);
    assert_true(c.clip_norm == 1);
    assert_true(c.worker_timeout_s == 60 && c.lease_timeout_s == 1800 && c.stream_timeout_s == 10);
    assert_int_equal(json_object_size(c.ignored), 0);
    dsp_config_free(&c);
}

TEST(values_are_read_as_meant)
{
    struct dsp_config c =
        config_of("gradient_clipping: '1e-4', dsparam: {train_batch_tokens: 5e8, max_steps: 1e10,"
                  "seed: '9007199254740993', shuffle: 'false', drop_last: True,"
                  "log_samples: 'true', worker_timeout_s: .5, epochs: null}",
                  NULL);
    assert_int_equal(c.quota, 500000000);
    assert_int_equal(c.max_steps, 10000000000);
    assert_int_equal(c.seed, 9007199254740993);
    assert_int_equal(c.epochs, 0);
    assert_true(!c.shuffle && c.drop_last && c.log_samples);
    assert_true(c.clip_norm == 1e-4 && c.worker_timeout_s == 0.5);
    dsp_config_free(&c);
}

TEST(our_keys_reach_their_fields)
{
    struct dsp_config c = config_of("dsparam: {group_by_length: true, oversize: skip, eval_every: 7,"
                                    "ema_decay: 0.99, stream_timeout_s: 2.5}",
                                    NULL);
    assert_true(c.group_by_length && c.skip_oversize);
    assert_true(c.eval_every == 7 && c.ema_decay == 0.99 && c.stream_timeout_s == 2.5);
    dsp_config_free(&c);
}

TEST(a_zeroed_config_has_no_features)
{
    struct dsp_config c = {.quota = 5};
    assert_int_equal(dsp_config_quota(&c, 9), 5);
    assert_int_equal(dsp_config_max_length(&c, 9), UINT32_MAX);
    assert_true(dsp_loss_scale_value(&c.loss_scale) == 1);
    dsp_config_free(&c);
}

TEST(clipping_has_two_spellings_and_an_off)
{
    static const struct {
        const char *text;
        double norm;
    } rows[] = {
        {"fp16: {enabled: false, clip: 3}", 3},
        {"fp16: false, gradient_clipping: 2", 2},
        {"gradient_clipping: 0", 0},
        {"gradient_clipping: -1", 0},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config c = config_of(rows[i].text, NULL);
        require(c.clip_norm == rows[i].norm, "%s: %g", rows[i].text, c.clip_norm);
        dsp_config_free(&c);
    }
}

TEST(a_refusal_names_the_key)
{
    static const char *const rows[][2] = {
        {"\ntrain_batch_size: 2.5", "job.json:2:19: train_batch_size: expected a whole number from 1 to"},
        {"train_batch_size: 0", "train_batch_size: expected a whole number"},
        {"train_batch_size: 1e30", "train_batch_size: expected a whole number"},
        {"dsparam: {seed: 99999999999999999999}", "dsparam.seed: expected a whole number"},
        {"dsparam: {max_tokens: 5e9}", "dsparam.max_tokens: expected a whole number from 1 to 4294967295"},
        {"dsparam: {lease_timeout_s: 0.01}", "dsparam.lease_timeout_s: expected a number from 0.1"},
        {"gradient_clipping: NaN", "gradient_clipping: expected a number, not \"NaN\""},
        {"dsparam: {boundary: steps}", "expected \"tokens\", \"samples\" or \"micro_steps\", not \"steps\""},
        {"dsparam: [1]", "dsparam: expected an object"},
        {"dsparam: {model: gpt2}", "dsparam.model: expected an object"},
        {"dsparam: {max_step: 3}",
         "job.json:1:21: dsparam.max_step: unknown key; did you mean \"max_steps\"?"},
        {"dsparam: {ema_decy: 1}", "did you mean \"ema_decay\"?"},
        {"dsparam.max_steps: 3", "dsparam.max_steps: a file needs nested objects"},
        {"gradient_clipping: 1, fp16: {clip: 2}", "fp16.clip: contradicts gradient_clipping"},
        {"fp16: {enabled: maybe}", "fp16.enabled: expected true or false, not \"maybe\""},
        {"optimizer: {type: SGD, lr: '0.1'}", "optimizer.lr: unknown key"},
        {"optimizer: {typ: SGD}", "optimizer.typ: unknown key; did you mean \"type\"?"},
        {"dsparam: {ema_decay: 1}", "dsparam.ema_decay: must be below 1"},
        {"dsparam: {oversize: truncate}", "dsparam.oversize: expected \"error\" or \"skip\""},
        {"elasticity: {enabled: 1}", "elasticity: an elastic batch size is not supported"},
        {"pipeline: {stages: 2}", "pipeline.stages: pipeline parallelism is not supported"},
        {"tensor_parallel: {tp: {tp_size: 2}}", "tp.tp_size: tensor parallelism is not supported"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        assert_refused(rows[i][0], NULL, rows[i][1]);
}

TEST(asking_for_what_already_happens_is_allowed)
{
    struct dsp_config c =
        config_of(SGD "fp16: {enabled: 'false'}, bf16: {enabled: auto}, pipeline: {stages: 1}\n"
                      "communication_data_type: FP32\n"
                      "dsparam: {oversize: error, reproducible: no, batch_schedule: []}",
                  "{}");
    assert_int_equal(json_object_size(c.ignored), 0);
    dsp_config_free(&c);
}

TEST(every_other_key_is_listed_with_a_reason)
{
    static const char *const rows[][2] = {
        {"zero_optimization.stage", "ZeRO"},
        {"zero_optimization.offload_param.device", "ZeRO"},
        {"fp16.hysteresis", "the feature is off"},
        {"optimizer.params.adam_w_mode", "only the type \"Adam\""},
        {"max_steps", "neither DeepSpeed nor dsparam"},
        {"remark", "neither DeepSpeed nor dsparam"},
        {"optimizer.note", "neither DeepSpeed nor dsparam"},
    };
    struct dsp_config c = config_of("zero_optimization: {stage: 2, offload_param: {device: auto}}\n"
                                    "fp16: {hysteresis: 2}, max_steps: 5, remark: [1]\n"
                                    "optimizer: {type: AdamW, note: mine, params: {adam_w_mode: false}}\n"
                                    "dsparam: {model: {anything: auto}, data: {train: x}}",
                                    "{}");
    assert_int_equal(json_object_size(c.ignored), DSP_COUNT_OF(rows));
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        const char *reason = json_string_value(json_object_get(c.ignored, rows[i][0]));
        require(reason, "%s is not listed", rows[i][0]);
        assert_contains(reason, rows[i][1]);
    }
    dsp_config_free(&c);
}

TEST(auto_is_only_a_warning_before_the_first_worker)
{
    struct dsp_config c =
        config_of("train_batch_size: auto, dsparam: {strict_batch: true, boundary: samples}\n"
                  "scheduler: {type: WarmupDecayLR, params: {total_num_steps: auto}}",
                  NULL);
    assert_warned(&c, "train_batch_size is \"auto\"");
    assert_int_equal(json_array_size(c.warnings), 2);
    dsp_config_free(&c);
}

TEST(the_offer_fills_in_auto_and_absent_keys)
{
    struct dsp_config c = config_of(
        "train_batch_size: auto, optimizer: {type: adamw, params: {eps: '1e-6', betas: [auto, 0.9]}}",
        "train_batch_size: 6, gradient_clipping: 0\n"
        "optimizer: {type: AdamW, params: {lr: 0.5, eps: 1e-6, betas: [0.8, 0.9]}}");
    assert_true(c.quota == 6 && c.clip_norm == 0);
    assert_true(c.optimizer.lr == 0.5 && c.optimizer.beta1 == 0.8 && c.optimizer.epsilon == 1e-6);
    assert_int_equal(json_integer_value(json_object_get(c.values, "train_batch_size")), 6);
    assert_warned(&c, NULL);
    dsp_config_free(&c);
}

TEST(defaults_fill_only_what_the_config_and_the_offer_leave_open)
{
    static const struct {
        const char *config, *offer, *want;
    } cases[] = {
        {"train_batch_size: auto", "{}", "train_batch_size: 8, dsparam: {boundary: samples, epochs: 2}"},
        {"dsparam: {epochs: 3, boundary: micro_steps}", "{}", "train_batch_size: 8"},
        {"dsparam: {train_batch_tokens: 9}", "{}", "dsparam: {epochs: 2}"},
        {"{}", "train_batch_size: 4, dsparam: {epochs: 5}", "train_batch_size: 4, dsparam: {epochs: 5}"},
    };
    json_auto_t *defaults = tree_of(cases[0].want);
    struct dsp_error err;
    for (size_t i = 0; i < DSP_COUNT_OF(cases); i++) {
        json_auto_t *config = tree_of(cases[i].config), *offer = tree_of(cases[i].offer),
                    *want = tree_of(cases[i].want);
        assert_ok(dsp_offer_add_defaults(offer, config, defaults, &err), &err);
        require(json_equal(offer, want), "case %zu", i);
    }
    json_auto_t *empty = json_object(), *fixed = tree_of("dsparam: {seed: 2}");
    assert_int_equal(dsp_offer_add_defaults(empty, empty, fixed, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "dsparam.seed cannot be among");
}

TEST(an_offer_leaves_no_trace_in_the_source)
{
    struct dsp_config_source source = source_of("train_batch_size: auto"),
                             before = source_of("train_batch_size: auto");
    json_t *offer = tree_of(SGD "train_batch_size: 4");
    struct dsp_config c;
    struct dsp_error err;
    assert_ok(dsp_config_read(&c, &source, DSP_CONFIG_LEASED, offer, 1, &err), &err);
    assert_true(json_equal(source.values, before.values) && json_equal(source.places, before.places));
    dsp_config_free(&c);
    json_decref(offer);
    dsp_config_source_free(&before);
    dsp_config_source_free(&source);
}

TEST(after_the_offer_nothing_may_be_open_or_disputed)
{
    static const char *const rows[][3] = {
        {SGD "gradient_clipping: auto", "{}", "job.json:2:20: gradient_clipping: is \"auto\", but nothing"},
        {"optimizer: {type: Adam, params: {betas: auto}}", "{}", "optimizer.params.betas: is \"auto\""},
        {"{}", "{}", "add, for example, \"optimizer\": {\"type\": \"AdamW\""},
        {SGD, "optimizer: {type: Adam}", "job.json:1:19: optimizer.type: the first worker has \"Adam\""},
        {SGD, "train_batch_size: 0", "the first worker's offer: train_batch_size: expected"},
        {SGD "fp16: true, bf16: {enabled: auto}", "bf16: {enabled: true}", "bf16: fp16 is enabled too"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        assert_refused(rows[i][0], rows[i][1], rows[i][2]);
}

/* Loads a real file in /tmp, with one --set. */
static enum dsp_status load_with(struct dsp_config_source *source, const char *override,
                                 struct dsp_error *err)
{
    char path[] = "/tmp/dsparam-config-XXXXXX";
    close(mkstemp(path));
    assert_ok(dsp_file_write(path, 0600, "a: {b: 1}, c: [1, 2]", err), err);
    enum dsp_status status = dsp_config_load(source, path, &override, 1, err);
    unlink(path);
    return status;
}

TEST(set_replaces_or_adds_a_value)
{
    static const char *const rows[][2] = {
        {"a.b=True", "a: {b: true}, c: [1, 2]"},
        {"c.1=x=#y, z", "a: {b: 1}, c: [1, 'x=#y, z']"},
        {"a={d: [p, q]}", "a: {d: ['p', 'q']}, c: [1, 2]"},
        {"d.e=", "a: {b: 1}, c: [1, 2], d: {e: ''}"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config_source source;
        struct dsp_error err;
        assert_ok(load_with(&source, rows[i][0], &err), &err);
        json_t *want = tree_of(rows[i][1]);
        require(json_equal(source.values, want), "--set %s", rows[i][0]);
        json_decref(want);
        dsp_config_source_free(&source);
    }
}

TEST(set_takes_over_the_place_but_not_the_directory)
{
    struct dsp_config_source source;
    struct dsp_error err;
    assert_ok(load_with(&source, "a={b: 2}", &err), &err);
    assert_string_equal(json_string_value(json_object_get(source.places, "a")), "--set");
    assert_null(json_object_get(source.places, "a.b"));
    assert_contains(source.directory, "/tmp");
    dsp_config_source_free(&source);
}

TEST(a_bad_set_is_quoted)
{
    static const char *const rows[][2] = {
        {"a.b", "--set a.b: expected KEY=VALUE"},          {"a..b=1", "--set a..b=1: expected KEY=VALUE"},
        {"a.b.c=1", "--set a.b.c: the config has no"},     {"c.2=1", "--set c.2: the config has no"},
        {"a=[1", "--set a:1:1: this '[' is never closed"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_config_source source;
        struct dsp_error err;
        assert_int_equal(load_with(&source, rows[i][0], &err), DSP_ERR_INPUT);
        assert_contains(err.text, rows[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_empty_config_has_the_defaults),
        cmocka_unit_test(values_are_read_as_meant),
        cmocka_unit_test(our_keys_reach_their_fields),
        cmocka_unit_test(a_zeroed_config_has_no_features),
        cmocka_unit_test(clipping_has_two_spellings_and_an_off),
        cmocka_unit_test(a_refusal_names_the_key),
        cmocka_unit_test(asking_for_what_already_happens_is_allowed),
        cmocka_unit_test(every_other_key_is_listed_with_a_reason),
        cmocka_unit_test(auto_is_only_a_warning_before_the_first_worker),
        cmocka_unit_test(the_offer_fills_in_auto_and_absent_keys),
        cmocka_unit_test(defaults_fill_only_what_the_config_and_the_offer_leave_open),
        cmocka_unit_test(an_offer_leaves_no_trace_in_the_source),
        cmocka_unit_test(after_the_offer_nothing_may_be_open_or_disputed),
        cmocka_unit_test(set_replaces_or_adds_a_value),
        cmocka_unit_test(set_takes_over_the_place_but_not_the_directory),
        cmocka_unit_test(a_bad_set_is_quoted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
