#include "server/head/spec.h"

#include "common/bounds.h"
#include "common/log.h"
#include "proto/data.h"
#include "proto/export_plan.h"
#include "proto/match.h"
#include "server/config/offer.h"

void dsp_spec_clear(struct dsp_spec *s)
{
    dsp_config_free(&s->config);
    dsp_message_free(s->manifest);
    free(s->layout.tensors);
    free(s->groups);
    free(s->tensors);
    dsp_message_free(s->data);
    free(s->offer);
    free(s->defaults);
    free(s->set_sizes);
    free(s->lengths);
    *s = (struct dsp_spec){.setup = s->setup};
}

/* The data. */

static enum dsp_status take_data(struct dsp_spec *s, const Dsp__Data *data, struct dsp_error *err)
{
    DSP_TRY(dsp_data_check(data, &s->length_count, err));
    s->data = dsp_message_copy(data);
    s->set_sizes = dsp_alloc(data->n_sets, sizeof *s->set_sizes);
    for (size_t i = 0; i < data->n_sets; i++)
        s->set_sizes[i] = (uint32_t)data->sets[i]->sample_count;
    if (!(s->lengths = malloc((s->length_count + 1) * sizeof *s->lengths)))
        return dsp_fail(err, DSP_ERR_MEMORY, "the daemon has no memory for the lengths of %zu samples",
                        s->length_count);
    return DSP_OK;
}

enum dsp_status dsp_spec_take_lengths(struct dsp_spec *s, const Dsp__Lengths *lengths, struct dsp_error *err)
{
    if (lengths->n_lengths > s->length_count - s->lengths_in)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent more lengths than it has samples");
    for (size_t i = 0; i < lengths->n_lengths; i++) {
        uint32_t length = lengths->lengths[i];
        if (length == 0 || length > DSP_MAX_SAMPLE_LENGTH)
            return dsp_fail(err, DSP_ERR_PROTOCOL, "it gave sample %zu a length of %u", s->lengths_in,
                            length);
        s->epoch_tokens += s->lengths_in < s->data->sample_count ? length : 0;
        s->lengths[s->lengths_in++] = length;
        s->longest = DSP_MAX(s->longest, length);
    }
    return DSP_OK;
}

/* The config. */

static enum dsp_status parse_object(const char *what, const char *text, json_t **out, struct dsp_error *err)
{
    json_error_t fault;
    *out = json_loads(text[0] ? text : "{}", JSON_REJECT_DUPLICATES, &fault);
    if (json_is_object(*out))
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_INPUT, "%s is not a JSON object: %s", what,
                    *out ? "it is a list" : fault.text);
}

static void log_new_warnings(const json_t *now, const json_t *before)
{
    for (size_t i = 0; i < json_array_size(now); i++) {
        bool known = false;
        for (size_t j = 0; j < json_array_size(before); j++)
            known |= json_equal(json_array_get(now, i), json_array_get(before, j));
        if (!known)
            dsp_warn("%s", json_string_value(json_array_get(now, i)));
    }
}

static enum dsp_status complete_config(struct dsp_spec *s, const Dsp__Join *join, struct dsp_error *err)
{
    json_auto_t *offer = NULL, *defaults = NULL;
    s->offer = dsp_strdup(join->config_offer);
    s->defaults = dsp_strdup(join->config_defaults);
    DSP_TRY(parse_object("the worker's config defaults", s->defaults, &defaults, err));
    s->has_defaults = json_object_size(defaults) > 0;
    DSP_TRY(parse_object("the worker's config offer", s->offer, &offer, err));
    if (s->data->stream) /* The worker counts its own passes. */
        json_object_del(json_object_get(defaults, "dsparam"), "epochs");
    DSP_TRY(dsp_offer_add_defaults(offer, s->setup->source->values, defaults, err));
    bool on_workers = join->manifest && (join->manifest->update_on_workers || join->manifest->own_optimizer);
    json_auto_t *place = json_pack("{s{ss}}", "dsparam", "update", on_workers ? "workers" : "daemons");
    json_object_update_recursive(offer, place);
    enum dsp_config_purpose purpose = s->data->stream ? DSP_CONFIG_STREAMED : DSP_CONFIG_LEASED;
    DSP_TRY(dsp_config_read(&s->config, s->setup->source, purpose, offer, s->setup->workers, err));
    if (s->config.eval_every > 0 && s->data->n_sets == 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.eval_every is set, but the first worker has no validation data; dsworker "
                        "reads it from dsparam.data.validation");
    /* The worker has made its buffers by now. */
    if (s->config.reproducible != s->setup->config->reproducible)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.reproducible must be in the config, not in a worker's offer");
    if (s->config.local.steps != s->setup->config->local.steps)
        return dsp_fail(err, DSP_ERR_INPUT,
                        DSP_LOCAL_STEPS_KEY " must be in the daemon's config, not in a worker's offer; give "
                                            "--set " DSP_LOCAL_STEPS_KEY "=%" PRId64 " to dsrun or dsparamd",
                        s->config.local.steps);
    if (join->manifest && s->config.update_on_workers != join->manifest->update_on_workers)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "the job began %s " DSP_LOCAL_STEPS_KEY ", and cannot go on %s; put that back, or "
                        "choose another --job-dir",
                        s->config.local.steps ? "without" : "with",
                        s->config.local.steps ? "with it" : "without it");
    if (s->config.replicas != s->setup->config->replicas)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.replicas must be in the daemon's config, not in a worker's offer; give "
                        "--replicas to dsrun or dsparamd");
    log_new_warnings(s->config.warnings, s->setup->config->warnings);
    return DSP_OK;
}

/* The model. */

static enum dsp_status read_groups(struct dsp_spec *s, struct dsp_error *err)
{
    s->groups = dsp_alloc(s->manifest->n_groups, sizeof *s->groups);
    for (size_t i = 0; i < s->manifest->n_groups; i++) {
        json_auto_t *params = NULL;
        DSP_TRY(parse_object("a parameter group", s->manifest->groups[i], &params, err));
        if (dsp_config_group(&s->config, params, &s->groups[i], err) != DSP_OK)
            return dsp_wrap(err, "parameter group %zu", i);
    }
    return DSP_OK;
}

static enum dsp_status take_model(struct dsp_spec *s, const Dsp__Manifest *manifest, struct dsp_error *err)
{
    DSP_TRY(dsp_layout_make(&s->layout, manifest, err));
    DSP_TRY(dsp_export_plan_check(manifest, err));
    s->manifest = dsp_message_copy(manifest);
    DSP_TRY(read_groups(s, err));
    if (s->config.reproducible)
        dsp_layout_cut_norm_blocks(&s->layout);
    s->shape =
        (struct dsp_store_shape){s->layout.count, .averaged = s->config.ema_decay > 0,
                                 .norm_block = s->layout.norm_block, .sum_only = manifest->update_on_workers};
    s->tensors = dsp_alloc(manifest->n_tensors, sizeof *s->tensors);
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        s->tensors[i].group = &s->groups[manifest->tensors[i]->group];
        if (!s->shape.sum_only)
            s->shape.moments = DSP_MAX(s->shape.moments, dsp_config_moments(&s->config, s->tensors[i].group));
    }
    return DSP_OK;
}

void dsp_spec_adopt_export_plan(struct dsp_spec *s, const Dsp__Manifest *offered,
                                const struct dsp_user_states *states)
{
    if (s->manifest->export_plan[0] || !offered->export_plan[0])
        return;
    DSP_SCOPED(dsp_export_plan_free) struct dsp_export_plan plan = {0};
    DSP_AUTOFREE struct dsp_stored_tensor *tensors = dsp_manifest_sources(offered);
    struct dsp_error err;
    if (dsp_export_plan_make(&plan, offered, tensors, offered->n_tensors, states, &err) != DSP_OK) {
        dsp_warn("the job began without an export plan, and cannot take this worker's, so from_pretrained() "
                 "may not "
                 "load its export; call save_pretrained() in the script (%s)",
                 err.text);
        return;
    }
    dsp_message_free(s->manifest);
    s->manifest = dsp_message_copy(offered);
}

/* The whole. */

enum dsp_status dsp_spec_build(struct dsp_spec *s, const Dsp__Join *join, bool *config_at_fault,
                               struct dsp_error *err)
{
    dsp_spec_clear(s);
    bool has_data = take_data(s, join->data, err) == DSP_OK;
    *config_at_fault = has_data && complete_config(s, join, err) != DSP_OK;
    if (has_data && !*config_at_fault && take_model(s, join->manifest, err) == DSP_OK)
        return DSP_OK;
    dsp_spec_clear(s);
    return dsp_error_code(err);
}

Dsp__Join *dsp_spec_encode(const struct dsp_spec *s)
{
    Dsp__Join join = {DSP_MESSAGE(join), .manifest = s->manifest, .data = s->data, .config_offer = s->offer,
                      .config_defaults = s->defaults};
    return dsp_message_copy(&join);
}

enum dsp_status dsp_spec_renew(struct dsp_spec *s, const Dsp__Join *join, struct dsp_error *err)
{
    Dsp__Manifest manifest = *s->manifest;
    manifest.frozen = join->manifest->frozen;
    Dsp__Join mixed = {DSP_MESSAGE(join), .manifest = &manifest, .data = s->data, .config_offer = s->offer,
                       .config_defaults = join->config_defaults};
    struct dsp_spec made = {.setup = s->setup};
    if (!manifest.update_on_workers && strcmp(s->defaults, join->config_defaults) == 0)
        return DSP_OK;
    DSP_TRY(dsp_spec_build(&made, &mixed, &(bool){0}, err));
    for (size_t i = 0; i < made.layout.tensor_count; i++)
        made.tensors[i].steps = s->tensors[i].steps;
    dsp_spec_clear(s);
    *s = made;
    return DSP_OK;
}

enum dsp_status dsp_spec_match(const struct dsp_spec *s, const Dsp__Join *join, struct dsp_error *err)
{
    struct dsp_layout layout;
    DSP_TRY(dsp_layout_make(&layout, join->manifest, err));
    free(layout.tensors);
    DSP_TRY(dsp_data_check(join->data, &(size_t){0}, err));
    if (dsp_manifest_match(s->manifest, join->manifest, err) != DSP_OK)
        return dsp_wrap(err, "the worker's model is not the job's");
    if (s->config.reproducible && strcmp(s->manifest->device, join->manifest->device) != 0)
        return dsp_fail(
            err, DSP_ERR_MISMATCH,
            "dsparam.reproducible with the update on the workers needs them all alike, but the job's are "
            "on %.150s and this one is on %.150s",
            s->manifest->device, join->manifest->device);
    if (dsp_data_match(s->data, join->data, err) != DSP_OK)
        return dsp_wrap(err, "the worker's data is not the job's");
    return DSP_OK;
}
