/* Models as a config describes them: their keys, init folders, and the synthetic model's arithmetic. */
#include <stdlib.h>
#include <time.h>

#include "common/file.h"
#include "tests/model/rig.h"
#include "worker/models/task.h"

#define SIZES "'n_layer':1, 'n_embd':4, 'n_head':2, 'n_positions':8, 'vocab_size':256"
#define DATA "'data':{'train':'text'}"

static struct dsp_device *d;

/* A ' stands for a ". Release the result with free(). */
static char *requote(const char *text)
{
    char *json = dsp_strdup(text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return json;
}

static void write_file(const char *name, const char *text)
{
    struct dsp_error err;
    char *content = requote(text);
    assert_ok(dsp_file_write(rig_path(name), 0600, content, &err), &err);
    free(content);
}

/* Opens the task in the "dsparam" section given, as far as having its first values. */
static enum dsp_status start(const char *section, uint64_t seed, struct dsp_task **out, struct dsp_error *err)
{
    write_file("text", "one\nthree\nfar too long\n");
    char *json = requote(section);
    json_t *config = json_pack("{s:o}", "dsparam", json_loads(json, 0, NULL));
    require(config, "not JSON: %s", json);
    free(json);
    struct dsp_settings s;
    dsp_settings_init(&s, config, NULL);
    *out = NULL;
    enum dsp_status status =
        dsp_task_open(&(struct dsp_data_request){&s, rig_path("."), .stream = NULL}, d, out, err);
    dsp_settings_finish(&s, err);
    json_decref(config);
    if (status != DSP_OK)
        return status;

    struct dsp_task *t = *out;
    for (const struct dsp_named_weight *w = t->weights.items; w < t->weights.items + t->weights.count; w++)
        *w->slot = (struct dsp_weight){rig_random(w->count, 1), rig_random(w->count, 0)};
    DSP_TRY(t->ops->reserve(t, 64, err));
    return t->ops->initialize(t, seed, err);
}

static void expect_refusal(const char *section, const char *reason)
{
    struct dsp_error err;
    struct dsp_task *t;
    require(start(section, 0, &t, &err) == DSP_ERR_INPUT, "not refused: %s", section);
    dsp_task_close(t);
    assert_contains(err.text, reason);
}

static struct dsp_task_result run(struct dsp_task *t, const uint32_t *samples, size_t count)
{
    struct dsp_error err;
    struct dsp_task_result result;
    struct dsp_task_batch batch = {{true, 1}, samples, count, UINT32_MAX};
    assert_ok(t->ops->run(t, &batch, &result, &err), &err);
    return result;
}

TEST(a_bad_key_is_refused_by_name)
{
    static const char *const rows[][2] = {
        {"{}", "dsparam.model.type: dsworker needs a model"},
        {"{'model':{'type':'bert'}}", "expected \"gpt2\", \"vit\" or \"synthetic\", not \"bert\""},
        {"{'model':{'type':'gpt2', 'n_layers':2}}", "n_layers: unknown key; did you mean \"n_layer\"?"},
        {"{'model':{'type':'gpt2', 'n_layer':0}}", "n_layer: expected a whole number from 1"},
        {"{'model':{'type':'gpt2', 'n_layer':'auto'}}", "n_layer: is \"auto\""},
        {"{'model':{'type':'gpt2', 'hidden_size':100}}", "n_head: 12 does not divide n_embd, which is 100"},
        {"{'model':{'type':'gpt2', 'n_embd':2048, 'n_head':1}}", "the limit is 1024"},
        {"{'model':{'type':'gpt2', 'n_embd':1048576, 'n_head':1024}}", "parameters; the limit is"},
        {"{'model':{'type':'gpt2', 'attn_pdrop':0.1}}", "attn_pdrop: dropout is not implemented"},
        {"{'model':{'type':'gpt2', 'tie_word_embeddings':false}}", "tie_word_embeddings: only true"},
        {"{'model':{'type':'gpt2', 'init':'nowhere'}}", "nowhere/config.json: No such file"},
        {"{'model':{'type':'gpt2', " SIZES "}}", "dsparam.data.train"},
        {"{'model':{'type':'vit', 'n_embd':6, 'n_head':2}}", "n_embd: is 6, but a vit's positions need"},
        {"{'model':{'type':'vit', 'num_channels':2}}", "num_channels: is 1 for grey or 3 for colour"},
        {"{'model':{'type':'vit', 'n_positions':2}}", "n_positions: unknown key"},
        {"{'model':{'type':'synthetic', 'parameter':5}}", "did you mean \"parameters\"?"},
        {"{'model':{'type':'synthetic', 'samples':5}, " DATA "}", "samples: cannot go with dsparam.data"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        expect_refusal(rows[i][0], rows[i][1]);
}

TEST(an_export_is_an_init_folder_with_or_without_the_prefix)
{
    static const uint32_t samples[] = {2, 0};
    struct dsp_error err;
    struct dsp_task *first, *second;
    assert_ok(start("{'model':{'type':'gpt2', " SIZES
                    ", 'n_inner':5, 'layer_norm_epsilon':1e-3, 'dropout':0}, " DATA "}",
                    1, &first, &err),
              &err);
    struct dsp_task_result want = run(first, samples, 2);
    assert_true(want.weight ==
                7 + 2); /* The long sample is cut to 8 tokens, and a last token has no target. */

    const size_t cuts[] = {0, strlen("transformer.")};
    for (size_t i = 0; i < DSP_COUNT_OF(cuts); i++) {
        rig_export(&first->weights, first->export_config, cuts[i]);
        assert_ok(start("{'model':{'type':'gpt2', 'init':'.', 'n_layer':1}, " DATA "}", 2, &second, &err),
                  &err);
        assert_true(run(second, samples, 2).score.loss_sum == want.score.loss_sum);
        assert_string_equal(second->export_config, first->export_config);
        dsp_task_close(second);
    }
    dsp_task_close(first);
}

TEST(an_init_folder_must_hold_the_model_that_we_implement)
{
    static const char *const job = "{'model':{'type':'gpt2', 'init':'.'}, " DATA "}";
    static const char *const rows[][2] = {
        {"{'model_type':'llama'}", "config.json: model_type: expected \"gpt2\""},
        {"{'activation_function':'relu'}", "config.json: activation_function"},
        {"{'scale_attn_by_inverse_layer_idx':true}", "scale_attn_by_inverse_layer_idx: only false"},
        {"{'pruned_heads':{'0':[1]}}", "pruned_heads"},
        {"{\n'n_layer':}", "config.json:2:11"},
        {"{" SIZES ", 'n_inner':3}", "c_fc.weight' has shape [4, 16], but the model needs [4, 3]"},
        {"{'n_layer':2, 'n_embd':4, 'n_head':2, 'n_positions':8, 'vocab_size':256}",
         "no tensor 'transformer.h.1."},
    };
    struct dsp_error err;
    struct dsp_task *t;
    assert_ok(start("{'model':{'type':'gpt2', " SIZES "}, " DATA "}", 1, &t, &err), &err);
    rig_export(&t->weights, t->export_config, 0);
    dsp_task_close(t);
    expect_refusal("{'model':{'type':'gpt2', 'init':'.', 'n_head':1}}",
                   "n_head: is 1, but the model in \"init\" has 2");
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        write_file("config.json", rows[i][0]);
        expect_refusal(job, rows[i][1]);
    }

    write_file("config.json", "{" SIZES ", 'attn_pdrop':0.1, 'n_inner':null, 'eos_token_id':10, 'n_ctx':8}");
    assert_ok(start(job, 0, &t, &err), &err);
    assert_contains(t->export_config, "\"eos_token_id\": 10");
    dsp_task_close(t);
}

/* Runs the samples as two micro-batches, and compares with the formula in docs/models.md. */
static void check_synthetic(const char *section, const uint32_t samples[3], const uint32_t lengths[3])
{
    struct dsp_error err;
    struct dsp_task *t;
    assert_ok(start(section, 0, &t, &err), &err);
    size_t count = t->weights.parameters;
    double loss = 0, *gradient = rig_doubles(count);
    for (size_t s = 0; s < 3; s++) {
        for (size_t i = 0; i < count; i++) {
            double distance = (double)(i % 251) / 128 - 1 - (samples[s] % 61) / 64.0;
            gradient[i] += lengths[s] * distance;
            loss += lengths[s] * distance * distance / 2;
        }
    }
    struct dsp_task_result a = run(t, samples, 2), b = run(t, samples + 2, 1);
    assert_true(a.weight == lengths[0] + lengths[1] && b.weight == lengths[2]);
    assert_true(is_close(a.score.loss_sum + b.score.loss_sum, loss, 1e-6, 0));
    rig_compare("gradient", t->weights.items[0].slot->gradient, gradient, count, 1e-6);
    dsp_task_close(t);
}

TEST(the_synthetic_model_follows_its_formula)
{
    check_synthetic("{'model':{'type':'synthetic', 'parameters':1035, 'sample_length':9}}",
                    (const uint32_t[]){60, 4321, 7}, (const uint32_t[]){9, 9, 9});
    check_synthetic("{'model':{'type':'synthetic', 'parameters':3}, " DATA "}", (const uint32_t[]){2, 0, 1},
                    (const uint32_t[]){12, 3, 5});
}

TEST(the_synthetic_model_cuts_and_scales_and_scores_without_a_gradient)
{
    struct dsp_error err;
    struct dsp_task *t;
    struct dsp_task_result scored, learnt;
    assert_ok(start("{'model':{'type':'synthetic', 'parameters':1}, 'eval_every':1, "
                    "'data':{'train':'text', 'validation':'text'}}",
                    0, &t, &err),
              &err);
    struct dsp_task_batch batch = {{false, 8}, (const uint32_t[]){0, 2}, 2, .max_length = 4};
    assert_ok(t->ops->run(t, &batch, &scored, &err), &err);
    batch.pass.learn = true;
    assert_ok(t->ops->run(t, &batch, &learnt, &err), &err);
    double far = -1 - 2 / 64.0, loss = (3 + 4 * far * far) / 2;
    assert_true(scored.weight == 3 + 4 && learnt.weight == 3 + 4);
    assert_true(is_close(scored.score.loss_sum, loss, 1e-6, 0) &&
                is_close(learnt.score.loss_sum, loss, 1e-6, 0));
    assert_true(is_close(t->weights.items[0].slot->gradient[0], 8 * (-3 + 4 * far), 1e-6, 0));
    dsp_task_close(t);
}

TEST(the_synthetic_model_sleeps_through_its_time)
{
    struct dsp_error err;
    struct dsp_task *t;
    assert_ok(start("{'model':{'type':'synthetic', 'parameters':1, 'sample_length':20, 'ms_per_token':5}}", 0,
                    &t, &err),
              &err);
    double start_s = dsp_now_s();
    clock_t start_cpu = clock();
    run(t, (const uint32_t[]){0, 1}, 2);
    assert_true(dsp_now_s() - start_s >= 0.199);
    assert_true(clock() - start_cpu < CLOCKS_PER_SEC / 20);
    dsp_task_close(t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_bad_key_is_refused_by_name),
        RIG_TEST(an_export_is_an_init_folder_with_or_without_the_prefix),
        RIG_TEST(an_init_folder_must_hold_the_model_that_we_implement),
        RIG_TEST(the_synthetic_model_follows_its_formula),
        RIG_TEST(the_synthetic_model_cuts_and_scales_and_scores_without_a_gradient),
        RIG_TEST(the_synthetic_model_sleeps_through_its_time),
    };
    d = rig_open(NULL, 1);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    d->ops->close(d);
    return failed;
}
