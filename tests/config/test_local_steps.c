/* The keys of local steps, and what cannot go with them. */
#include "tests/config/fixture.h"

#define JOB(top, ours) "{train_batch_size: 8, " top " dsparam: {max_steps: 1, " ours "}}"

TEST(clipping_and_the_loss_scale_become_the_workers)
{
    struct dsp_config c = config_of(JOB("gradient_clipping: 0.5, fp16: {enabled: true},",
                                        "local_steps: 25, compress_bits: 4, outer_optimizer: {lr: 0.25}"),
                                    NULL);
    assert_true(c.local.steps == 25 && c.push_type == DSP_Q4 && c.broadcast_type == DSP_Q4);
    assert_true(c.local.outer.lr == 0.25 && c.local.outer.nesterov && c.local.outer.momentum > 0);
    assert_true(c.local.clip_norm == 0.5 && c.clip_norm == 0);
    assert_true(dsp_loss_scale_value(&c.local.loss_scale) == 65536 &&
                dsp_loss_scale_value(&c.loss_scale) == 1);
    assert_warned(&c, NULL);
    dsp_config_free(&c);
}

TEST(what_cannot_work_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {JOB("", "local_steps: 2, reproducible: true, max_tokens: 64"),
         "cannot go with dsparam.reproducible"},
        {"{dsparam: {max_steps: 1, local_steps: 2, boundary: 'micro_steps'}}", "cannot go with the boundary"},
        {JOB("", "local_steps: -1"), "dsparam.local_steps"},
        {JOB("", "local_steps: 10001"), "10000"},
        {JOB("", "local_steps: 2, compress_bits: 2"), "4 or 8"},
        {JOB("communication_data_type: 'bf16',", "local_steps: 2, compress_bits: 8"), "16-bit communication"},
        {JOB("", "local_steps: 2, outer_optimizer: {lr: 0}"), "must be above 0"},
        {JOB("", "local_steps: 2, outer_optimizer: {momentum: 1}"), "must be less than 1"},
        {JOB("", "local_steps: 2, outer_optimizer: {moment: 0.5}"), "outer_optimizer.moment"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(cases); i++)
        assert_refused(cases[i][0], NULL, cases[i][1]);
}

TEST(what_would_surprise_is_a_warning)
{
    static const char *const cases[][2] = {
        {JOB("", "compress_bits: 4"), "dsparam.compress_bits has no effect"},
        {JOB("", "outer_optimizer: {lr: 1}"), "dsparam.outer_optimizer has no effect"},
        {JOB("", "local_steps: 25, checkpoint_every: 30"), "checkpoint_every is no multiple"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(cases); i++) {
        struct dsp_config c = config_of(cases[i][0], NULL);
        assert_warned(&c, cases[i][1]);
        assert_true(c.push_type == DSP_F32);
        dsp_config_free(&c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(clipping_and_the_loss_scale_become_the_workers),
        cmocka_unit_test(what_cannot_work_is_refused_by_name),
        cmocka_unit_test(what_would_surprise_is_a_warning),
    };
    return cmocka_run_group_tests_name("local steps", tests, NULL, NULL);
}
