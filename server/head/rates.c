#include "server/head/rates.h"

#include "common/group_options.h"

/* Machines may round a schedule's cosine differently. */
#define ROUNDING 1e-9

static void replace(json_t **held, json_t *value)
{
    json_incref(value);
    json_decref(*held);
    *held = value;
}

void dsp_rates_restore(struct dsp_rates *r, json_t *rates, json_t *options)
{
    replace(&r->by_hand, rates);
    replace(&r->options, options);
    replace(&r->committed_options, options);
}

void dsp_rates_set(struct dsp_rates *r, json_t *rates)
{
    replace(&r->by_hand, rates);
}

/* Options. */

static enum dsp_status check_options(const struct dsp_spec *spec, json_t *options, struct dsp_error *err)
{
    DSP_TRY(dsp_group_options_check(options, spec->manifest->n_groups, err));
    for (size_t i = 0; i < spec->manifest->n_groups; i++) {
        struct dsp_optimizer o = spec->groups[i];
        dsp_group_options_apply(options, i, &o);
        if (dsp_config_moments(&spec->config, &o) > spec->shape.moments)
            return dsp_fail(
                err, DSP_ERR_INPUT,
                "parameter group %zu is given a momentum, but the job began without any and keeps no "
                "vector for it; make the optimizer with a momentum above 0, or use update=\"workers\"",
                i);
    }
    return DSP_OK;
}

/* Returns a new list, with the options of both. `lower` may be NULL. */
static json_t *overlay(const json_t *lower, const json_t *upper)
{
    json_t *both = json_deep_copy(upper);
    for (size_t i = 0; i < json_array_size(lower); i++)
        json_object_update_missing(json_array_get(both, i), json_array_get(lower, i));
    return both;
}

/* Rates are kept apart from the other options, since an operator can set and unset them too. */
static void put_into_effect(struct dsp_rates *r, const struct dsp_spec *spec, const json_t *options)
{
    json_auto_t *others = overlay(r->options, options), *rates = json_array();
    bool has_rate = false;
    for (size_t i = 0; i < spec->manifest->n_groups; i++) {
        json_t *group = json_array_get(others, i), *rate = json_object_get(group, "lr");
        has_rate |= rate != NULL;
        rate = rate ? rate : json_array_get(r->by_hand, i);
        json_array_append_new(rates, json_real(rate ? json_number_value(rate) : spec->groups[i].lr));
        json_object_del(group, "lr");
    }
    replace(&r->options, others);
    if (has_rate)
        replace(&r->by_hand, rates);
}

enum dsp_status dsp_rates_set_options(struct dsp_rates *r, const struct dsp_spec *spec, json_t *options,
                                      struct dsp_error *err)
{
    DSP_TRY(check_options(spec, options, err));
    put_into_effect(r, spec, options);
    return DSP_OK;
}

/* Reports. */

static enum dsp_status take_schedule(struct dsp_rates *r, const Dsp__Report *report, size_t group_count,
                                     struct dsp_error *err)
{
    if (report->n_rates == 0 || (r->scheduled && r->scheduled->local_step >= report->local_step))
        return DSP_OK;
    bool fit = report->n_rates == group_count && (report->n_momenta == 0 || report->n_momenta == group_count);
    for (size_t i = 0; fit && i < group_count; i++)
        fit = isfinite(report->rates[i]) && report->rates[i] >= 0 &&
              (report->n_momenta == 0 || (report->momenta[i] >= 0 && report->momenta[i] < 1));
    if (!fit)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "its schedule must give each parameter group a finite rate of 0 or more, and a momentum below 1");
    dsp_message_free(r->scheduled);
    r->scheduled = dsp_message_copy(report);
    return DSP_OK;
}

static double number_of(const json_t *value)
{
    return json_is_true(value) ? 1 : json_number_value(value);
}

static enum dsp_status check_agreement(const json_t *earlier, json_t *options, struct dsp_error *err)
{
    for (size_t i = 0; i < json_array_size(earlier); i++) {
        const char *key;
        json_t *value;
        json_object_foreach(json_array_get(options, i), key, value) {
            const json_t *other = json_object_get(json_array_get(earlier, i), key);
            if (other && fabs(number_of(value) - number_of(other)) > ROUNDING * number_of(other))
                return dsp_fail(
                    err, DSP_ERR_INPUT,
                    "%s of parameter group %zu is set to both %.9g and %.9g in one step; compute it "
                    "from the job's step (engine.global_steps), which is the same for every worker and "
                    "micro-batch, or give the scheduler to dsparam.initialize()",
                    key, i, number_of(other), number_of(value));
        }
    }
    return DSP_OK;
}

enum dsp_status dsp_rates_take_report(struct dsp_rates *r, const struct dsp_spec *spec,
                                      const Dsp__Report *report, uint64_t nth, struct dsp_error *err)
{
    DSP_TRY(take_schedule(r, report, spec->manifest->n_groups, err));
    if (!report->group_options[0])
        return DSP_OK;
    json_auto_t *options = json_loads(report->group_options, 0, NULL);
    DSP_TRY(check_options(spec, options, err));
    if (nth == r->reported_nth)
        DSP_TRY(check_agreement(r->reported, options, err));
    json_auto_t *both = nth < r->reported_nth ? overlay(options, r->reported) : overlay(r->reported, options);
    replace(&r->reported, both);
    r->reported_nth = DSP_MAX(r->reported_nth, nth);
    return DSP_OK;
}

void dsp_rates_commit(struct dsp_rates *r, const struct dsp_spec *spec)
{
    if (r->reported)
        put_into_effect(r, spec, r->reported);
    replace(&r->committed_options, r->options);
}

void dsp_rates_end_step(struct dsp_rates *r)
{
    dsp_message_free(r->scheduled);
    r->scheduled = NULL;
    replace(&r->reported, NULL);
    r->reported_nth = 0;
}

struct dsp_optimizer dsp_rates_at(const struct dsp_rates *r, const struct dsp_config *config,
                                  const struct dsp_optimizer *declared, size_t group, uint64_t update)
{
    struct dsp_optimizer o = dsp_schedule_at(&config->schedule, declared, update);
    if (r->scheduled)
        o.lr = r->scheduled->rates[group];
    if (r->scheduled && r->scheduled->n_momenta > 0) {
        o.beta1 = r->scheduled->momenta[group];
        o.momentum = o.momentum != 0 ? o.beta1 : 0; /* A group that began without one has no vector for it. */
    }
    dsp_group_options_apply(r->options, group, &o);
    if (r->by_hand)
        o.lr = json_number_value(json_array_get(r->by_hand, group));
    return o;
}

Dsp__LocalSettings *dsp_rates_local_settings(const struct dsp_rates *r, const struct dsp_spec *spec,
                                             uint64_t update)
{
    const struct dsp_local_config *local = &spec->config.local;
    size_t count = local->own_optimizer ? 0 : spec->manifest->n_groups;
    DSP_AUTOFREE struct dsp_optimizer *groups = dsp_alloc(count, sizeof *groups);
    for (size_t i = 0; i < count; i++)
        groups[i] = dsp_rates_at(r, &spec->config, &spec->groups[i], i, update);
    Dsp__LocalSettings settings = {DSP_MESSAGE(local_settings),
                                   {count * sizeof *groups, (uint8_t *)groups},
                                   r->by_hand != NULL,
                                   local->clip_norm,
                                   {sizeof local->loss_scale, (uint8_t *)&local->loss_scale}};
    return dsp_message_copy(&settings);
}
