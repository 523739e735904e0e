/* The arithmetic of `dsctl plan`: the steps of an epoch, the traffic of a step, and each step's quota and
 * rate. It reads the config with the daemon's own code, so a plan and a job agree. */
#include "server/ctl/plan.h"

#include "common/bounds.h"

#define SYNTHETIC_PARAMETERS 1000000 /* dsworker's default. */

static enum dsp_status count_parameters(const struct dsp_config_source *source, int64_t *parameters,
                                        struct dsp_error *err)
{
    struct dsp_settings s;
    dsp_settings_init(&s, source->values, source->places);
    const char *type;
    if (dsp_settings_text(&s, "dsparam.model.type", &type) && strcasecmp(type, "synthetic") == 0) {
        *parameters = SYNTHETIC_PARAMETERS;
        dsp_settings_integer(&s, "dsparam.model.parameters", 1, DSP_MAX_PARAMETERS, parameters);
    }
    return dsp_settings_finish(&s, err);
}

/* Whether the section, or a key in it, is still "auto". */
static bool is_open(const struct dsp_config *c, const char *section)
{
    size_t size = strlen(section);
    const char *key;
    json_t *needed;
    json_object_foreach(c->open, key, needed)
        if (json_is_true(needed) && strncmp(key, section, size) == 0 && (!key[size] || key[size] == '.'))
            return true;
    return false;
}

static bool has_quota(const struct dsp_config *c)
{
    if (is_open(c, "dsparam.batch_schedule"))
        return false;
    if (c->boundary == DSP_BOUNDARY_TOKENS)
        return c->quota > 0;
    return (c->boundary == DSP_BOUNDARY_SAMPLES ? c->batch_keys.size : c->batch_keys.accumulation) > 0;
}

static bool has_own_lr(const struct dsp_config *c)
{
    return !dsp_settings_is_unset(json_object_get(json_object_get(c->values, "optimizer"), "type")) &&
           !json_object_get(c->open, "optimizer.params") && !is_open(c, "optimizer.params.lr");
}

/* Adds `count` steps of `size` samples. `round` is the samples of one micro-step on every worker, or 0. */
static void add_steps(struct dsp_epoch_plan *epoch, int64_t count, int64_t size, int64_t round)
{
    epoch->steps += count;
    if (round > 0)
        epoch->micro_steps += count * (int64_t)dsp_ceil_div(size, round);
}

/* Takes all the steps of one quota at once. */
static struct dsp_epoch_plan plan_epoch(const struct dsp_config *c, int64_t samples, uint32_t workers)
{
    /* Every round that is longer than the epoch gives the same plan, so it is capped to avoid overflow. */
    int64_t round = DSP_MIN(c->batch_keys.micro_batch * workers, samples + 1);
    int64_t unit = c->boundary == DSP_BOUNDARY_SAMPLES ? 1 : round;
    const struct dsp_piecewise *schedule = &c->batch_schedule;
    struct dsp_epoch_plan epoch = {.remainder = samples, .micro_steps = round > 0 ? 0 : -1};
    for (size_t next = 0; next <= schedule->count; next++) {
        int64_t size = unit * dsp_config_quota(c, epoch.steps + 1);
        int64_t until_change =
            next < schedule->count ? (int64_t)schedule->items[next].from_step - 1 - epoch.steps : INT64_MAX;
        int64_t count = DSP_MIN(epoch.remainder / size, until_change);
        add_steps(&epoch, count, size, round);
        epoch.remainder -= count * size;
    }
    epoch.full_steps = epoch.steps;
    if (epoch.remainder > 0 && !c->drop_last)
        add_steps(&epoch, 1, epoch.remainder, round);
    return epoch;
}

static bool counts_samples(const struct dsp_config *c)
{
    return has_quota(c) && (c->boundary == DSP_BOUNDARY_SAMPLES ||
                            (c->boundary == DSP_BOUNDARY_MICRO_STEPS && c->batch_keys.micro_batch > 0));
}

static double bytes_of_one(enum dsp_dtype type)
{
    return (double)dsp_dtype_bytes(type, DSP_QUANTIZED_BLOCK) / DSP_QUANTIZED_BLOCK;
}

enum dsp_status dsp_job_plan_make(struct dsp_job_plan *plan, const struct dsp_config_source *source,
                                  struct dsp_plan_question asked, struct dsp_error *err)
{
    if (!asked.parameters)
        DSP_TRY(count_parameters(source, &asked.parameters, err));
    struct dsp_job_plan p = {.asked = asked};
    DSP_TRY(dsp_config_read(&p.config, source, DSP_CONFIG_PREVIEW, NULL, asked.workers, err));

    p.has_epoch = asked.samples > 0 && counts_samples(&p.config);
    if (p.has_epoch)
        p.epoch = plan_epoch(&p.config, asked.samples, asked.workers);
    if (p.has_epoch && p.epoch.steps == 0)
        json_array_append_new(p.config.warnings,
                              json_sprintf("nothing would be trained: %" PRIu32 " samples do not fill one "
                                           "step, and drop_last drops them; dsparamd refuses that",
                                           asked.samples));

    p.bytes_per_parameter = bytes_of_one(p.config.push_type) + bytes_of_one(p.config.broadcast_type);
    p.bytes_per_step = (int64_t)ceil(p.bytes_per_parameter * (double)asked.parameters * asked.workers /
                                     (double)DSP_MAX(p.config.local.steps, 1));
    *plan = p;
    return DSP_OK;
}

struct dsp_step_plan dsp_job_plan_step(const struct dsp_job_plan *plan, uint64_t step)
{
    const struct dsp_config *c = &plan->config;
    struct dsp_step_plan at = {NAN, NAN, NAN};
    if (has_quota(c))
        at.quota = (double)dsp_config_quota(c, step);

    /* A NAN spreads to just those schedules that use the optimizer's rate. */
    struct dsp_optimizer base = c->optimizer;
    if (!has_own_lr(c))
        base.lr = NAN;
    if (!is_open(c, "scheduler"))
        at.lr = dsp_schedule_at(&c->schedule, &base, step).lr;

    if (c->curriculum.kind != DSP_CURRICULUM_NONE && !is_open(c, "curriculum_learning") &&
        !is_open(c, "data_efficiency"))
        at.difficulty = (double)dsp_curriculum_difficulty(&c->curriculum, step);
    return at;
}
