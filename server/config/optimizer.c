#include "server/config/optimizer.h"

#define PARAMS "optimizer.params."

static void read_sgd(struct dsp_optimizer *o, struct dsp_settings *s)
{
    dsp_settings_real(s, PARAMS "momentum", 0, INFINITY, &o->momentum);
    dsp_settings_real(s, PARAMS "dampening", 0, 1, &o->dampening);
    dsp_settings_bool(s, PARAMS "nesterov", &o->nesterov);
    bool lacks_momentum = o->momentum == 0 && !json_object_get(s->open, PARAMS "momentum");
    if (o->nesterov && (lacks_momentum || o->dampening != 0))
        dsp_settings_refuse(s, PARAMS "nesterov", "needs a momentum above 0 and no dampening");
}

static void read_beta(struct dsp_settings *s, const char *key, double *out)
{
    if (dsp_settings_real(s, key, 0, 1, out) && *out == 1)
        dsp_settings_refuse(s, key, "must be less than 1");
}

static void read_betas(struct dsp_optimizer *o, struct dsp_settings *s)
{
    json_t *betas = dsp_settings_value(s, PARAMS "betas");
    if (betas && json_array_size(betas) != 2)
        dsp_settings_expected(s, PARAMS "betas", betas, "a list of two numbers");
    read_beta(s, PARAMS "betas.0", &o->beta1);
    read_beta(s, PARAMS "betas.1", &o->beta2);
}

static void read_moments(struct dsp_optimizer *o, struct dsp_settings *s)
{
    read_betas(o, s);
    dsp_settings_real(s, PARAMS "eps", 0, INFINITY, &o->epsilon);
    dsp_settings_bool(s, PARAMS "bias_correction", &o->bias_correction);
}

static void read_adamw(struct dsp_optimizer *o, struct dsp_settings *s)
{
    read_moments(o, s);

    /* DeepSpeed then builds torch's optimizer, and torch's AdamW decays by default. */
    bool torch_adam = false;
    dsp_settings_bool(s, PARAMS "torch_adam", &torch_adam);
    if (torch_adam && o->decoupled)
        o->weight_decay = 0.01;
}

/* To DeepSpeed, "Adam" is AdamW unless told otherwise. */
static void read_adam(struct dsp_optimizer *o, struct dsp_settings *s)
{
    dsp_settings_bool(s, PARAMS "adam_w_mode", &o->decoupled);
    read_adamw(o, s);
}

static void read_lamb(struct dsp_optimizer *o, struct dsp_settings *s)
{
    read_moments(o, s);
    dsp_settings_bool(s, PARAMS "eps_inside_sqrt", &o->epsilon_inside_root);
    bool has_min = dsp_settings_real(s, PARAMS "min_coeff", 0, INFINITY, &o->min_trust);
    dsp_settings_real(s, PARAMS "max_coeff", 0, INFINITY, &o->max_trust);
    bool open = json_object_get(s->open, PARAMS "min_coeff") || json_object_get(s->open, PARAMS "max_coeff");
    if (o->min_trust > o->max_trust && !open)
        dsp_settings_refuse(s, has_min ? PARAMS "min_coeff" : PARAMS "max_coeff",
                            "min_coeff (%g) is above max_coeff (%g)", o->min_trust, o->max_trust);
}

static void read_adagrad(struct dsp_optimizer *o, struct dsp_settings *s)
{
    o->lr = 1e-2; /* Adagrad has its own defaults for these two. */
    o->epsilon = 1e-10;
    dsp_settings_real(s, PARAMS "eps", 0, INFINITY, &o->epsilon);
    dsp_settings_real(s, PARAMS "lr_decay", 0, INFINITY, &o->lr_decay);
    dsp_settings_real(s, PARAMS "initial_accumulator_value", 0, INFINITY, &o->initial_squares);
}

/* These are DeepSpeed's defaults, of which each type uses those that it has. Lion's paper has a beta2 of
 * 0.99. */
static const struct dsp_optimizer defaults = {
    .kind = DSP_OPTIMIZER_ADAM,
    .lr = 1e-3,
    .decoupled = true,
    .beta1 = 0.9,
    .beta2 = 0.999,
    .epsilon = 1e-8,
    .bias_correction = true,
    .min_trust = 0.01,
    .max_trust = 10,
};

static const struct {
    const char *name;
    enum dsp_optimizer_kind kind;
    bool decoupled;
    void (*read)(struct dsp_optimizer *o, struct dsp_settings *s);
} types[] = {
    {"SGD", DSP_OPTIMIZER_SGD, false, read_sgd},     {"Adam", DSP_OPTIMIZER_ADAM, true, read_adam},
    {"AdamW", DSP_OPTIMIZER_ADAM, true, read_adamw}, {"Lamb", DSP_OPTIMIZER_LAMB, false, read_lamb},
    {"Lion", DSP_OPTIMIZER_LION, true, read_betas},  {"Adagrad", DSP_OPTIMIZER_ADAGRAD, false, read_adagrad},
};

bool dsp_optimizer_read(struct dsp_optimizer *o, struct dsp_settings *s)
{
    *o = defaults;
    dsp_settings_section(s, "optimizer.params");
    const char *name;
    if (!dsp_settings_text(s, "optimizer.type", &name))
        return false;
    for (size_t i = 0; i < DSP_COUNT_OF(types); i++) {
        if (strcasecmp(name, types[i].name) != 0)
            continue;
        o->kind = types[i].kind;
        o->decoupled = types[i].decoupled;
        types[i].read(o, s);
        dsp_settings_real(s, PARAMS "lr", 0, INFINITY, &o->lr);
        dsp_settings_real(s, PARAMS "weight_decay", 0, INFINITY, &o->weight_decay);
        return true;
    }
    dsp_settings_refuse(s, "optimizer.type",
                        "\"%.60s\" is not supported; use SGD, Adam, AdamW, Lamb, Lion or Adagrad", name);
    return true;
}
