/* DeepSpeed steps its scheduler after each update, from a position of -1. So update n sees position n - 2,
 * and the first update sees whatever the scheduler's constructor left behind. */
#include "server/config/schedule.h"

#include "common/bounds.h"

#define PARAMS "scheduler.params."

static bool read_steps(struct dsp_settings *s, const char *key, int64_t min, int64_t *out)
{
    return dsp_settings_integer(s, key, min, DSP_MAX_STEPS, out);
}

static void read_rate(struct dsp_settings *s, const char *key, double *out)
{
    dsp_settings_real(s, key, 0, INFINITY, out);
}

static struct dsp_warmup read_warmup(enum dsp_schedule_kind kind, struct dsp_settings *s)
{
    struct dsp_warmup w = {
        .steps = 1000, .max_lr = kind == DSP_SCHEDULE_WARMUP_DECAY ? 1e-3 : -1, .end_ratio = 1e-4};
    read_steps(s, PARAMS "warmup_num_steps", 1, &w.steps);
    w.steps = DSP_MAX(w.steps, 2);

    const char *type = "log";
    dsp_settings_text(s, PARAMS "warmup_type", &type);
    w.linear = strcmp(type, "linear") == 0;
    if (!w.linear && strcmp(type, "log") != 0)
        dsp_settings_warn(s, PARAMS "warmup_type is not exactly \"linear\" or \"log\", "
                                    "so as in DeepSpeed the warm-up is logarithmic");

    if (kind == DSP_SCHEDULE_WARMUP_COSINE) {
        read_rate(s, PARAMS "warmup_min_ratio", &w.start_ratio);
        read_rate(s, PARAMS "cos_min_ratio", &w.end_ratio);
    } else {
        read_rate(s, PARAMS "warmup_min_lr", &w.min_lr);
        read_rate(s, PARAMS "warmup_max_lr", &w.max_lr);
    }
    if (kind != DSP_SCHEDULE_WARMUP) {
        dsp_settings_require(s, PARAMS "total_num_steps");
        read_steps(s, PARAMS "total_num_steps", 0, &w.total_steps);
    }
    return w;
}

static struct dsp_cycle read_cycle(const struct dsp_optimizer *base, struct dsp_settings *s)
{
    struct dsp_cycle c = {.up.steps = 2000, .moves_betas = true, .min_beta1 = 0.8, .max_beta1 = 0.9};
    dsp_settings_require(s, PARAMS "cycle_min_lr");
    dsp_settings_require(s, PARAMS "cycle_max_lr");
    read_rate(s, PARAMS "cycle_min_lr", &c.min_lr);
    read_rate(s, PARAMS "cycle_max_lr", &c.max_lr);
    read_steps(s, PARAMS "cycle_first_step_size", 1, &c.up.steps);
    read_steps(s, PARAMS "cycle_first_stair_count", 0, &c.up.stairs);
    c.down = c.up;
    read_steps(s, PARAMS "cycle_second_step_size", 0, &c.down.steps);
    read_steps(s, PARAMS "cycle_second_stair_count", 0, &c.down.stairs);
    read_steps(s, PARAMS "decay_step_size", 0, &c.decay_steps);
    read_rate(s, PARAMS "decay_lr_rate", &c.lr_decay);

    dsp_settings_bool(s, PARAMS "cycle_momentum", &c.moves_betas);
    /* These two have no betas, and DeepSpeed leaves SGD's momentum alone. */
    c.moves_betas &= base->kind != DSP_OPTIMIZER_SGD && base->kind != DSP_OPTIMIZER_ADAGRAD;
    dsp_settings_real(s, PARAMS "cycle_min_mom", 0, 0.999999, &c.min_beta1);
    dsp_settings_real(s, PARAMS "cycle_max_mom", 0, 0.999999, &c.max_beta1);
    read_rate(s, PARAMS "decay_mom_rate", &c.beta1_decay);
    return c;
}

static struct dsp_range_test read_range_test(struct dsp_settings *s)
{
    struct dsp_range_test r = {.min_lr = 1e-3, .growth = 1, .steps = 2000};
    read_rate(s, PARAMS "lr_range_test_min_lr", &r.min_lr);
    read_rate(s, PARAMS "lr_range_test_step_rate", &r.growth);
    read_steps(s, PARAMS "lr_range_test_step_size", 1, &r.steps);
    dsp_settings_bool(s, PARAMS "lr_range_test_staircase", &r.staircase);
    return r;
}

static enum dsp_schedule_kind read_kind(struct dsp_settings *s)
{
    static const char *const names[] = {
        [DSP_SCHEDULE_WARMUP] = "WarmupLR",
        [DSP_SCHEDULE_WARMUP_DECAY] = "WarmupDecayLR",
        [DSP_SCHEDULE_WARMUP_COSINE] = "WarmupCosineLR",
        [DSP_SCHEDULE_ONE_CYCLE] = "OneCycle",
        [DSP_SCHEDULE_RANGE_TEST] = "LRRangeTest",
    };
    if (json_object_size(dsp_settings_value(s, "scheduler.params")) > 0)
        dsp_settings_require(s, "scheduler.type");
    const char *name;
    if (!dsp_settings_text(s, "scheduler.type", &name))
        return DSP_SCHEDULE_CONSTANT;
    for (enum dsp_schedule_kind kind = DSP_SCHEDULE_WARMUP; kind < DSP_COUNT_OF(names); kind++)
        if (strcasecmp(name, names[kind]) == 0)
            return kind;
    dsp_settings_refuse(
        s, "scheduler.type",
        "\"%.60s\" is not supported; use WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle or "
        "LRRangeTest",
        name);
    return DSP_SCHEDULE_CONSTANT;
}

/* Warns if the optimizer names a rate, and the schedule has another in its place. */
static void warn_of_rate(const struct dsp_optimizer *base, const char *key, double rate,
                         struct dsp_settings *s)
{
    bool open = json_object_get(s->open, key);
    if (rate >= 0 && rate != base->lr && !open && dsp_settings_value(s, "optimizer.params.lr"))
        dsp_settings_warn(s,
                          "optimizer.params.lr (%g) has no effect: as in DeepSpeed, "
                          "the rate comes from %s (%g)",
                          base->lr, key, rate);
}

void dsp_schedule_read(struct dsp_schedule *schedule, const struct dsp_optimizer *base,
                       struct dsp_settings *s)
{
    *schedule = (struct dsp_schedule){.kind = read_kind(s)};
    switch (schedule->kind) {
    case DSP_SCHEDULE_CONSTANT:
        break;
    case DSP_SCHEDULE_WARMUP:
    case DSP_SCHEDULE_WARMUP_DECAY:
    case DSP_SCHEDULE_WARMUP_COSINE:
        schedule->warmup = read_warmup(schedule->kind, s);
        warn_of_rate(base, PARAMS "warmup_max_lr", schedule->warmup.max_lr, s);
        break;
    case DSP_SCHEDULE_ONE_CYCLE:
        schedule->cycle = read_cycle(base, s);
        warn_of_rate(base, PARAMS "cycle_max_lr", schedule->cycle.max_lr, s);
        if (schedule->cycle.moves_betas && dsp_settings_value(s, "optimizer.params.betas"))
            dsp_settings_warn(s, "optimizer.params.betas has no effect: as in DeepSpeed, "
                                 "OneCycle sets both unless cycle_momentum is false");
        break;
    case DSP_SCHEDULE_RANGE_TEST:
        schedule->range_test = read_range_test(s);
        warn_of_rate(base, PARAMS "lr_range_test_min_lr", schedule->range_test.min_lr, s);
        break;
    }
}

static double between(double from, double to, double share)
{
    return from + (to - from) * share;
}

static double warmup_lr(enum dsp_schedule_kind kind, const struct dsp_warmup *w, double base_lr, uint64_t nth)
{
    double position = (double)nth - 2, steps = (double)w->steps;
    double decay_steps = fmax(1, (double)(w->total_steps - w->steps));
    if (position < 0)
        return w->min_lr;
    bool warming = position < steps;
    double share = !warming ? 1 : w->linear ? position / steps : log(position + 1) / log(steps);

    if (kind == DSP_SCHEDULE_WARMUP_COSINE) {
        if (warming)
            return base_lr * between(w->start_ratio, 1, share);
        double progress = fmin(1, (position - steps + 1) / decay_steps);
        return base_lr * between(w->end_ratio, 1, (1 + cos(M_PI * progress)) / 2);
    }
    if (kind == DSP_SCHEDULE_WARMUP_DECAY && !warming)
        share = fmax(0, ((double)w->total_steps - position) / decay_steps);
    return between(w->min_lr, w->max_lr < 0 ? base_lr : w->max_lr, share);
}

/* From 0 at either end of the cycle to 1 at its peak. */
static double cycle_height(const struct dsp_cycle *c, int64_t done)
{
    int64_t total = c->up.steps + c->down.steps, at = done % total;
    bool rising = at <= c->up.steps;
    double climbed = (double)(rising ? at : total - at);
    double steps = (double)(rising ? c->up.steps : c->down.steps);
    double stairs = (double)(rising ? c->up.stairs : c->down.stairs);
    return stairs > 0 ? floor(climbed * stairs / steps) / stairs : climbed / steps;
}

static void apply_cycle(const struct dsp_cycle *c, uint64_t nth, struct dsp_optimizer *o)
{
    int64_t done = (int64_t)nth - 1, past_end = done - c->up.steps - c->down.steps;
    double height = past_end > 0 ? 0 : cycle_height(c, done);
    double decay = past_end > 0 && c->decay_steps > 0 ? (double)past_end / (double)c->decay_steps : 0;
    o->lr = between(c->min_lr, c->max_lr, height) / (1 + c->lr_decay * decay);
    if (c->moves_betas) {
        double cycled = between(c->max_beta1, c->min_beta1, height) * (1 + c->beta1_decay * decay);
        o->beta1 = nth == 1 ? c->min_beta1 : cycled;
        o->beta2 = 0.99;
    }
}

static double range_test_lr(const struct dsp_range_test *r, uint64_t nth)
{
    double intervals = (double)(nth - 1) / (double)r->steps;
    return r->min_lr * (1 + r->growth * (r->staircase ? floor(intervals) : intervals));
}

struct dsp_optimizer dsp_schedule_at(const struct dsp_schedule *s, const struct dsp_optimizer *base,
                                     uint64_t nth)
{
    DSP_ASSERT(nth > 0);
    struct dsp_optimizer o = *base;
    switch (s->kind) {
    case DSP_SCHEDULE_CONSTANT:
        break;
    case DSP_SCHEDULE_WARMUP:
    case DSP_SCHEDULE_WARMUP_DECAY:
    case DSP_SCHEDULE_WARMUP_COSINE:
        o.lr = warmup_lr(s->kind, &s->warmup, base->lr, nth);
        break;
    case DSP_SCHEDULE_ONE_CYCLE:
        apply_cycle(&s->cycle, nth, &o);
        break;
    case DSP_SCHEDULE_RANGE_TEST:
        o.lr = range_test_lr(&s->range_test, nth);
        break;
    }
    return o;
}
