#include "worker/lib/local_step.h"

#include "common/group_options.h"

void dsp_local_step_init(struct dsp_local_step *s, struct dsp_inner *inner, const Dsp__Manifest *manifest,
                         bool own_optimizer)
{
    *s = (struct dsp_local_step){inner,
                                 manifest,
                                 own_optimizer,
                                 .groups = dsp_alloc(manifest->n_groups, sizeof *s->groups),
                                 .last_loss = NAN,
                                 .metrics = DSP__METRICS__INIT,
                                 .used = dsp_alloc(manifest->n_tensors, sizeof *s->used)};
}

void dsp_local_step_free(struct dsp_local_step *s)
{
    free(s->groups);
    json_decref(s->options);
    dsp_metrics_clear(&s->metrics);
    free(s->used);
}

enum dsp_status dsp_local_step_take_settings(struct dsp_local_step *s, const Dsp__LocalSettings *settings,
                                             struct dsp_error *err)
{
    size_t count = s->own_optimizer ? 0 : s->manifest->n_groups;
    if (settings->optimizers.len != count * sizeof *s->groups ||
        settings->loss_scale.len != sizeof s->loss_scale)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent settings that do not fit the model");
    if (count > 0)
        memcpy(s->groups, settings->optimizers.data, settings->optimizers.len);
    if (s->loss_scale.scale == 0)
        memcpy(&s->loss_scale, settings->loss_scale.data, sizeof s->loss_scale);
    s->rates_are_set = settings->rates_are_set;
    s->clip_norm = settings->clip_norm;
    return dsp_inner_reserve(s->inner, s->groups, count, err);
}

/* Micro-batches. */

static enum dsp_status take_options(struct dsp_local_step *s, const char *text, struct dsp_error *err)
{
    json_auto_t *options = json_loads(text, 0, NULL);
    DSP_TRY(dsp_group_options_check(options, s->manifest->n_groups, err));
    for (size_t i = 0; i < json_array_size(s->options); i++)
        json_object_update_missing(json_array_get(options, i), json_array_get(s->options, i));
    json_decref(s->options);
    s->options = json_incref(options);
    return DSP_OK;
}

/* As at the head, a value that was set by hand wins over the caller's schedule. */
static void take_rates(struct dsp_local_step *s, const struct dsp_result *result)
{
    for (size_t i = 0; i < s->manifest->n_groups; i++) {
        struct dsp_optimizer *o = &s->groups[i];
        if (result->rates && !s->rates_are_set)
            o->lr = result->rates[i];
        if (result->rates && result->momenta) {
            o->beta1 = result->momenta[i];
            o->momentum = o->momentum != 0 ? o->beta1 : 0;
        }
        dsp_group_options_apply(s->options, i, o);
    }
}

enum dsp_status dsp_local_step_add(struct dsp_local_step *s, uint64_t number, size_t samples,
                                   const struct dsp_result *result, struct dsp_error *err)
{
    if (result->group_options && result->group_options[0])
        DSP_TRY(take_options(s, result->group_options, err));
    for (size_t i = 0; result->metrics && i < result->metric_count; i++)
        DSP_TRY(dsp_metrics_add(&s->metrics, result->metrics[i].name, result->metrics[i].sum, err));
    take_rates(s, result);
    s->number = number;
    s->samples += samples;
    s->weight += result->weight;
    s->loss_sum += result->weight > 0 ? result->loss_sum : 0;
    for (size_t i = 0; i < s->manifest->n_tensors; i++)
        s->used[i] |= !result->used || result->used[i];
    return DSP_OK;
}

/* The decision. */

static enum dsp_local_verdict judge(struct dsp_local_step *s)
{
    if (s->weight == 0)
        return DSP_LOCAL_NO_TARGETS;
    enum dsp_overflow overflow = dsp_loss_scale_update(&s->loss_scale, dsp_norm_overflows(s->grad_norm));
    return overflow == DSP_OVERFLOW_NONE       ? DSP_LOCAL_APPLIED
           : overflow == DSP_OVERFLOW_EXPECTED ? DSP_LOCAL_OVERFLOWED
                                               : DSP_LOCAL_NOT_FINITE;
}

enum dsp_status dsp_local_step_decide(struct dsp_local_step *s, struct dsp_error *err)
{
    double squared_norm, divisor = s->weight * dsp_loss_scale_value(&s->loss_scale);
    DSP_TRY(dsp_inner_squared_norm(s->inner, &squared_norm, err));
    s->number = 0;
    s->grad_norm = s->weight > 0 ? sqrt(squared_norm) / divisor : 0;
    s->last_loss = s->weight > 0 ? s->loss_sum / s->weight : s->last_loss;
    s->verdict = judge(s);
    if (s->verdict != DSP_LOCAL_APPLIED) {
        memset(s->used, 0, s->manifest->n_tensors * sizeof *s->used);
        return DSP_OK;
    }
    if (s->own_optimizer)
        return dsp_inner_scale_gradient(s->inner, (float)(1 / divisor), err);
    DSP_TRY(dsp_inner_reserve(s->inner, s->groups, s->manifest->n_groups, err));
    return dsp_inner_update(s->inner, s->manifest, s->groups, s->used,
                            (float)(dsp_clip_factor(s->clip_norm, s->grad_norm) / divisor), err);
}

static json_t *number_or_null(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* A step in which the worker had no samples has the last loss, since scripts take the mean of all steps'. */
char *dsp_local_step_record(const struct dsp_local_step *s, uint64_t number, uint64_t epoch)
{
    json_t *metrics = json_object();
    for (size_t i = 0; i < s->metrics.n_items; i++)
        json_object_set_new(metrics, s->metrics.items[i]->name, number_or_null(s->metrics.items[i]->sum));
    /* clang-format off */
    json_auto_t *record = json_pack("{sI sI sI sf so so so sb so}",
        "step", (json_int_t)number,
        "epoch", (json_int_t)epoch,
        "samples", (json_int_t)s->samples,
        "weight", s->weight,
        "loss", number_or_null(s->last_loss),
        "grad_norm", number_or_null(s->grad_norm),
        "lr", number_or_null(s->own_optimizer ? NAN : s->groups->lr),
        "skipped", s->verdict >= DSP_LOCAL_OVERFLOWED,
        "metrics", metrics);
    /* clang-format on */
    return json_dumps(record, JSON_COMPACT);
}

enum dsp_status dsp_local_step_clear(struct dsp_local_step *s, struct dsp_error *err)
{
    s->number = s->samples = 0;
    s->weight = s->loss_sum = s->grad_norm = 0;
    s->verdict = DSP_LOCAL_UNDECIDED;
    dsp_metrics_clear(&s->metrics);
    memset(s->used, 0, s->manifest->n_tensors * sizeof *s->used);
    return dsp_inner_clear_gradient(s->inner, err);
}
