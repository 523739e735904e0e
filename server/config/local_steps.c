#include "server/config/local_steps.h"

#include "common/bounds.h"

#define OUTER_KEY "dsparam.outer_optimizer"
#define BITS_KEY "dsparam.compress_bits"

/* docs/performance.md has the runs by which these were chosen. */
#define OUTER_LR 0.7
#define OUTER_MOMENTUM 0.6

static struct dsp_optimizer read_outer_optimizer(struct dsp_settings *s)
{
    struct dsp_optimizer o = {DSP_OPTIMIZER_SGD, .nesterov = true, .lr = OUTER_LR,
                              .momentum = OUTER_MOMENTUM};
    dsp_settings_section(s, OUTER_KEY);
    if (dsp_settings_real(s, OUTER_KEY ".lr", 0, 100, &o.lr) && o.lr == 0)
        dsp_settings_refuse(s, OUTER_KEY ".lr", "must be above 0, or the model would never change");
    if (dsp_settings_real(s, OUTER_KEY ".momentum", 0, 1, &o.momentum) && o.momentum == 1)
        dsp_settings_refuse(s, OUTER_KEY ".momentum", "must be less than 1");
    return o;
}

static int64_t read_bits(struct dsp_settings *s)
{
    int64_t bits = 0;
    if (dsp_settings_integer(s, BITS_KEY, 0, INT64_MAX, &bits) && bits != 0 && bits != 4 && bits != 8)
        dsp_settings_expected(s, BITS_KEY, dsp_settings_value(s, BITS_KEY), "4 or 8, or 0 for none");
    return bits;
}

static void refuse_what_cannot_go(const struct dsp_config *c, struct dsp_settings *s, int64_t bits)
{
    if (c->reproducible)
        dsp_settings_refuse(s, DSP_LOCAL_STEPS_KEY,
                            "cannot go with dsparam.reproducible: with local steps, the result depends on "
                            "which worker got which samples");
    else if (c->streamed)
        dsp_settings_refuse(s, DSP_LOCAL_STEPS_KEY,
                            "cannot go with streams: the head must know the samples, to deal them by speed "
                            "and to have a lost worker's redone");
    else if (c->boundary == DSP_BOUNDARY_MICRO_STEPS && !c->boundary_is_open)
        dsp_settings_refuse(
            s, DSP_LOCAL_STEPS_KEY,
            "cannot go with the boundary \"micro_steps\", under which a step has no size; give "
            "train_batch_size or dsparam.train_batch_tokens");
    else if (bits > 0 && (c->push_type != DSP_F32 || c->broadcast_type != DSP_F32))
        dsp_settings_refuse(s, BITS_KEY, "cannot go with a 16-bit %s; keep one",
                            c->push_type != DSP_F32 ? "communication_data_type"
                                                    : "dsparam.broadcast_data_type");
}

static void warn_of_short_rounds(const struct dsp_config *c, struct dsp_settings *s, const char *key,
                                 int64_t every)
{
    if (every % c->local.steps != 0)
        dsp_settings_warn(s, "%s is no multiple of " DSP_LOCAL_STEPS_KEY ", so it cuts rounds short", key);
}

void dsp_local_steps_read(struct dsp_config *c, struct dsp_settings *s)
{
    int64_t steps = 0, bits = read_bits(s);
    struct dsp_optimizer outer = read_outer_optimizer(s);
    dsp_settings_integer(s, DSP_LOCAL_STEPS_KEY, 0, DSP_MAX_LOCAL_STEPS, &steps);
    if (steps == 0) {
        if (bits > 0 || dsp_settings_value(s, OUTER_KEY))
            dsp_settings_warn(s, "%s has no effect without " DSP_LOCAL_STEPS_KEY,
                              bits > 0 ? BITS_KEY : OUTER_KEY);
        return;
    }
    refuse_what_cannot_go(c, s, bits);
    c->local = (struct dsp_local_config){steps, outer, c->update_on_workers, c->clip_norm, c->loss_scale};
    c->update_on_workers = false;
    c->clip_norm = 0;
    c->loss_scale = (struct dsp_loss_scale){0};
    if (bits > 0)
        c->push_type = c->broadcast_type = bits == 4 ? DSP_Q4 : DSP_Q8;
    warn_of_short_rounds(c, s, "dsparam.eval_every", c->eval_every);
    warn_of_short_rounds(c, s, "dsparam.checkpoint_every", c->checkpoint_every);
}
