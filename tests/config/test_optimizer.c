#include <stdlib.h>

#include "tests/config/fixture.h"

#define DSP_REAL float
#define DSP_SQRT sqrtf
#define DSP_SIGN(x) (float)(((x) > 0) - ((x) < 0))
#define DSP_INLINE static inline
#include "common/rules.h"

/* One parameter under the update as its paper or PyTorch's manual writes it, in doubles. */
struct textbook {
    double (*step)(struct textbook *t, double p, double g, int nth);
    double lr, l2, decay, momentum, dampening, beta1, beta2, epsilon;
    double min_trust, max_trust, lr_decay;
    bool nesterov, biased, epsilon_inside;
    double m, v;
};

static double sgd(struct textbook *t, double p, double g, int nth)
{
    g += t->l2 * p;
    if (t->momentum != 0) {
        t->m = nth == 1 ? g : t->momentum * t->m + (1 - t->dampening) * g;
        g = t->nesterov ? g + t->momentum * t->m : t->m;
    }
    return p - t->lr * g;
}

static double adam(struct textbook *t, double p, double g, int nth)
{
    g += t->l2 * p;
    t->m += (1 - t->beta1) * (g - t->m);
    t->v += (1 - t->beta2) * (g * g - t->v);
    double m_hat = t->biased ? t->m : t->m / (1 - pow(t->beta1, nth));
    double v_hat = t->biased ? t->v : t->v / (1 - pow(t->beta2, nth));
    return p - t->lr * (m_hat / (sqrt(v_hat) + t->epsilon) + t->decay * p);
}

/* As DeepSpeed has it, which is not quite as the paper does. */
static double lamb(struct textbook *t, double p, double g, int nth)
{
    t->m += (1 - t->beta1) * (g - t->m);
    t->v += (1 - t->beta2) * (g * g - t->v);
    double u = t->m / (t->epsilon_inside ? sqrt(t->v + t->epsilon) : sqrt(t->v) + t->epsilon) + t->decay * p;
    double trust = fabs(p / u), correction = sqrt(1 - pow(t->beta2, nth)) / (1 - pow(t->beta1, nth));
    trust = DSP_MAX(t->min_trust, DSP_MIN(trust, t->max_trust));
    return p - t->lr * (t->biased ? 1 : correction) * trust * u;
}

static double lion(struct textbook *t, double p, double g, int nth DSP_UNUSED)
{
    double u = copysign(1, t->m + (1 - t->beta1) * (g - t->m));
    t->m += (1 - t->beta2) * (g - t->m);
    return p - t->lr * (u + t->decay * p);
}

static double adagrad(struct textbook *t, double p, double g, int nth)
{
    g += t->l2 * p;
    t->v += g * g;
    return p - t->lr / (1 + (nth - 1) * t->lr_decay) * g / (sqrt(t->v) + t->epsilon);
}

/* What a store does, for a tensor of one element. */
static float update(const struct dsp_optimizer *o, int nth, float p, float gradient, float *m, float *v)
{
    struct dsp_rule rule = dsp_optimizer_rule(o, nth);
    assert_int_equal(dsp_optimizer_moments(o), dsp_rule_moments(rule.kind));
    if (rule.kind == DSP_RULE_LAMB) {
        double d = dsp_rule_lamb_moments(&rule, p, gradient, m, v);
        rule.rate *= dsp_optimizer_trust(o, (struct dsp_norms){(double)p * p, d * d});
    }
    return dsp_rule_apply(rule.kind, &rule, p, gradient, m, v);
}

#define BETAS .beta1 = 0.9, .beta2 = 0.999
#define ADAM_DEFAULTS .step = adam, BETAS, .epsilon = 1e-8
#define LAMB_DEFAULTS .step = lamb, BETAS, .min_trust = 0.01, .max_trust = 10

TEST(each_optimizer_follows_its_textbook)
{
    static const struct {
        const char *type, *params;
        struct textbook want;
    } rows[] = {
        {"SGD", "lr: 0.1, weight_decay: 0.3", {.step = sgd, .lr = 0.1, .l2 = 0.3}},
        {"SGD", "lr: 0.1, dampening: 0.5", {.step = sgd, .lr = 0.1}},
        {"sgd",
         "lr: 0.1, momentum: 0.9, dampening: 0.4",
         {.step = sgd, .lr = 0.1, .momentum = 0.9, .dampening = 0.4}},
        {"SGD",
         "lr: 0.1, momentum: 0.8, nesterov: true, weight_decay: 0.2",
         {.step = sgd, .lr = 0.1, .momentum = 0.8, .nesterov = true, .l2 = 0.2}},
        {"Adam", "", {ADAM_DEFAULTS, .lr = 1e-3}},
        {"Adam", "lr: 0.1, weight_decay: 0.3", {ADAM_DEFAULTS, .lr = 0.1, .decay = 0.3}},
        {"Adam", "lr: 0.1, weight_decay: 0.3, adam_w_mode: false", {ADAM_DEFAULTS, .lr = 0.1, .l2 = 0.3}},
        {"AdamW", "lr: 0.1, weight_decay: 0.3, adam_w_mode: false", {ADAM_DEFAULTS, .lr = 0.1, .decay = 0.3}},
        {"Adam", "lr: 0.1, torch_adam: true", {ADAM_DEFAULTS, .lr = 0.1, .decay = 0.01}},
        {"Adam", "lr: 0.1, torch_adam: true, adam_w_mode: false", {ADAM_DEFAULTS, .lr = 0.1}},
        {"Adam", "lr: 0.1, bias_correction: false", {ADAM_DEFAULTS, .lr = 0.1, .biased = true}},
        {"AdamW",
         "lr: 0.1, betas: [0.5, 0.7], eps: 0.1",
         {.step = adam, .lr = 0.1, .beta1 = 0.5, .beta2 = 0.7, .epsilon = 0.1}},
        {"Lamb", "", {LAMB_DEFAULTS, .lr = 1e-3, .epsilon = 1e-8}},
        {"Lamb",
         "lr: 0.1, weight_decay: 0.3, bias_correction: false",
         {LAMB_DEFAULTS, .lr = 0.1, .decay = 0.3, .epsilon = 1e-8, .biased = true}},
        {"Lamb", "lr: 0.1, eps: 4", {LAMB_DEFAULTS, .lr = 0.1, .epsilon = 4}},
        {"Lamb",
         "lr: 0.1, eps: 4, eps_inside_sqrt: true",
         {LAMB_DEFAULTS, .lr = 0.1, .epsilon = 4, .epsilon_inside = true}},
        {"LAMB",
         "lr: 0.1, weight_decay: 0.3, min_coeff: 0.3, max_coeff: 0.5",
         {.step = lamb, BETAS, .lr = 0.1, .decay = 0.3, .epsilon = 1e-8, .min_trust = 0.3, .max_trust = 0.5}},
        {"Lion", "", {.step = lion, BETAS, .lr = 1e-3}},
        {"Lion",
         "lr: 0.1, betas: [0.5, 0.8], weight_decay: 0.3",
         {.step = lion, .lr = 0.1, .beta1 = 0.5, .beta2 = 0.8, .decay = 0.3}},
        {"Adagrad", "", {.step = adagrad, .lr = 1e-2, .epsilon = 1e-10}},
        {"Adagrad",
         "lr: 0.1, weight_decay: 0.3, eps: 0.2, lr_decay: 0.4, initial_accumulator_value: 2",
         {.step = adagrad, .lr = 0.1, .l2 = 0.3, .epsilon = 0.2, .lr_decay = 0.4, .v = 2}},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        char *text = dsp_format("optimizer: {type: %s, params: {%s}}", rows[i].type, rows[i].params);
        struct dsp_config c = config_of(text, "{}");
        struct textbook book = rows[i].want;
        double want = 1;
        float got = 1, m = 0, v = 0;
        for (int nth = 1; nth <= 20; nth++) {
            float gradient = sinf((float)nth) + 0.3F;
            got = update(&c.optimizer, nth, got, gradient, &m, &v);
            want = book.step(&book, want, gradient, nth);
            require(is_close(got, want, 0, 5e-6), "%s, update %d: %.9g, not %.9g", text, nth, got, want);
        }
        dsp_config_free(&c);
        free(text);
    }
}

TEST(lambs_trust_is_bounded_unless_a_norm_is_zero)
{
    static const struct {
        const char *params;
        struct dsp_norms norms;
        double want;
    } rows[] = {
        {"", {36, 4}, 3},
        {"", {1e6, 1}, 10},
        {"", {1, 1e6}, 0.01},
        {"max_coeff: 0.5", {0, 4}, 1},
        {"max_coeff: 0.5", {4, 0}, 1},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        char *text = dsp_format("optimizer: {type: Lamb, params: {%s}}", rows[i].params);
        struct dsp_config c = config_of(text, "{}");
        double got = dsp_optimizer_trust(&c.optimizer, rows[i].norms);
        require(got == rows[i].want, "row %zu: %g, not %g", i, got, rows[i].want);
        dsp_config_free(&c);
        free(text);
    }
}

TEST(a_bad_optimizer_or_schedule_is_refused_by_key)
{
    static const char *const rows[][2] = {
        {"optimizer: {type: RMSprop}", "optimizer.type: \"RMSprop\" is not supported"},
        {"optimizer: {type: Lamb, params: {max_coeff: 0.001}}", "max_coeff: min_coeff (0.01) is above"},
        {"optimizer: {type: Lion, params: {eps: 1e-8}}", "optimizer.params.eps: unknown key"},
        {"optimizer: {type: Adagrad, params: {betas: [0.9, 0.9]}}", "optimizer.params.betas: unknown key"},
        {"optimizer: {type: Adam, lr: 1}", "optimizer.lr: unknown key"},
        {"optimizer: {type: Adam, params: {momentum: 0.9}}", "optimizer.params.momentum: unknown key"},
        {"optimizer: {type: Adam, params: {lr: -1}}", "optimizer.params.lr: expected a number of at least 0"},
        {"optimizer: {type: Adam, params: {betas: [0.9]}}", "betas: expected a list of two numbers"},
        {"optimizer: {type: Adam, params: {betas: [0.9, 1]}}", "betas.1: must be less than 1"},
        {"optimizer: {type: Adam, params: {amsgrad: true}}", "amsgrad: AMSGrad is not supported"},
        {"optimizer: {type: Adam, params: {max_grad_norm: 1}}", "gradient_clipping"},
        {"optimizer: {type: SGD, params: {nesterov: true}}", "nesterov: needs a momentum"},
        {"scheduler: {type: StepLR}", "scheduler.type: \"StepLR\" is not supported"},
        {"scheduler: {params: {warmup_num_steps: 5}}", "scheduler.type: is missing"},
        {"scheduler: {type: WarmupDecayLR}", "scheduler.params.total_num_steps: is missing"},
        {"scheduler: {type: WarmupLR, params: {total_num_steps: 5}}", "total_num_steps: unknown key"},
        {"scheduler: {type: WarmupLR, params: {warmup_num_steps: 0}}", "warmup_num_steps: expected"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        assert_refused(rows[i][0], NULL, rows[i][1]);
}

TEST(a_group_overrides_only_what_it_names)
{
    struct dsp_config c = config_of("optimizer: {type: AdamW, params: {lr: 0.5, weight_decay: 0.1}}", "{}");
    json_t *good = tree_of("weight_decay: 0"), *bad = tree_of("weight_decy: 0");
    struct dsp_optimizer group;
    struct dsp_error err;
    assert_ok(dsp_config_group(&c, good, &group, &err), &err);
    assert_true(group.kind == DSP_OPTIMIZER_ADAM && group.lr == 0.5 && group.weight_decay == 0);
    assert_int_equal(dsp_config_group(&c, bad, &group, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "did you mean \"weight_decay\"?");
    json_decref(good);
    json_decref(bad);
    dsp_config_free(&c);
}

static bool matches(double got, const json_t *want)
{
    return is_close(got, json_number_value(want), 1e-12, 1e-18);
}

TEST(schedules_give_the_rates_that_deepspeed_used)
{
    json_t *cases = load_cases("lr_schedules.json"), *row, *lr;
    size_t i, update;
    json_array_foreach(cases, i, row) {
        char *text = json_dumps(json_object_get(row, "config"), 0);
        struct dsp_config c = config_of(text, "{}");
        json_array_foreach(json_object_get(row, "lr"), update, lr) {
            struct dsp_optimizer o = dsp_schedule_at(&c.schedule, &c.optimizer, update + 1);
            json_t *beta1 = json_array_get(json_object_get(row, "beta1"), update);
            bool betas = beta1 ? matches(o.beta1, beta1) && matches(o.beta2, json_object_get(row, "beta2"))
                               : o.beta1 == c.optimizer.beta1 && o.beta2 == c.optimizer.beta2;
            require(matches(o.lr, lr) && betas, "case %zu, update %zu: lr %g, betas %g and %g", i, update + 1,
                    o.lr, o.beta1, o.beta2);
        }
        dsp_config_free(&c);
        free(text);
    }
    json_decref(cases);
}

TEST(without_a_schedule_the_rate_is_constant)
{
    struct dsp_config c = config_of("optimizer: {type: SGD, params: {lr: 0.25}}", "{}");
    assert_true(dsp_schedule_at(&c.schedule, &c.optimizer, 1).lr == 0.25);
    assert_true(dsp_schedule_at(&c.schedule, &c.optimizer, 1000000).lr == 0.25);
    dsp_config_free(&c);
}

TEST(deepspeeds_surprises_come_with_a_warning)
{
    static const char *const rows[][2] = {
        {"type: WarmupLR", NULL},
        {"type: WarmupLR, params: {warmup_max_lr: 0.05}", NULL},
        {"type: WarmupLR, params: {warmup_type: Linear}", "the warm-up is logarithmic"},
        {"type: WarmupDecayLR, params: {total_num_steps: 9}", "optimizer.params.lr (0.05) has no effect"},
        {"type: OneCycle, params: {cycle_min_lr: 0, cycle_max_lr: 0.05}", "betas has no effect"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        char *text = dsp_format("train_batch_size: 2, scheduler: {%s}\n"
                                "optimizer: {type: Adam, params: {lr: 0.05, betas: [0.9, 0.9]}}",
                                rows[i][0]);
        struct dsp_config c = config_of(text, "{}");
        assert_warned(&c, rows[i][1]);
        dsp_config_free(&c);
        free(text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_optimizer_follows_its_textbook),
        cmocka_unit_test(lambs_trust_is_bounded_unless_a_norm_is_zero),
        cmocka_unit_test(a_bad_optimizer_or_schedule_is_refused_by_key),
        cmocka_unit_test(a_group_overrides_only_what_it_names),
        cmocka_unit_test(schedules_give_the_rates_that_deepspeed_used),
        cmocka_unit_test(without_a_schedule_the_rate_is_constant),
        cmocka_unit_test(deepspeeds_surprises_come_with_a_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
