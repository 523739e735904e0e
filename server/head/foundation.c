#include "server/head/foundation.h"

#include <stdlib.h>

#include "common/bounds.h"
#include "proto/data.h"

void dsp_foundation_free(struct dsp_foundation *f)
{
    dsp_config_free(&f->config);
    dsp_message_free(f->manifest);
    free(f->layout.tensors);
    free(f->groups);
    free(f->segments);
    dsp_message_free(f->data);
    free(f->offer);
    free(f->set_sizes);
    free(f->lengths);
    *f = (struct dsp_foundation){0};
}

enum dsp_status dsp_foundation_take_data(struct dsp_foundation *f, const Dsp__Data *data,
                                         struct dsp_error *err)
{
    DSP_TRY(dsp_data_check(data, &f->length_count, err));
    f->data = dsp_message_copy(data);
    f->set_sizes = dsp_alloc(data->n_sets, sizeof *f->set_sizes);
    for (size_t i = 0; i < data->n_sets; i++)
        f->set_sizes[i] = (uint32_t)data->sets[i]->sample_count;
    f->lengths = malloc((f->length_count + 1) * sizeof *f->lengths);
    if (!f->lengths)
        return dsp_fail(err, DSP_ERR_MEMORY, "the daemon has no memory for the lengths of %zu samples",
                        f->length_count);
    return DSP_OK;
}

static enum dsp_status parse_object(const char *what, const char *text, json_t **out, struct dsp_error *err)
{
    json_error_t fault;
    *out = json_loads(text[0] ? text : "{}", JSON_REJECT_DUPLICATES, &fault);
    if (json_is_object(*out))
        return DSP_OK;
    const char *cause = *out ? "it is a list" : fault.text;
    json_decref(*out);
    return dsp_fail(err, DSP_ERR_INPUT, "%s is not a JSON object: %s", what, cause);
}

enum dsp_status dsp_foundation_complete_config(struct dsp_foundation *f,
                                               const struct dsp_config_source *source, const char *offer_text,
                                               uint32_t workers, struct dsp_error *err)
{
    json_t *offer;
    f->offer = dsp_strdup(offer_text);
    DSP_TRY(parse_object("the worker's config offer", offer_text, &offer, err));
    enum dsp_status status = (f->data->stream ? dsp_config_read_streamed
                                              : dsp_config_read)(&f->config, source, offer, workers, err);
    json_decref(offer);
    DSP_TRY(status);
    if (f->config.eval_every > 0 && f->data->n_sets == 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.eval_every is set, but the first worker has no validation data; dsworker "
                        "reads it from dsparam.data.validation");
    return DSP_OK;
}

enum dsp_status dsp_foundation_take_lengths(struct dsp_foundation *f, const Dsp__Lengths *lengths,
                                            struct dsp_error *err)
{
    if (lengths->n_lengths > f->length_count - f->lengths_in)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent more lengths than it has samples");
    for (size_t i = 0; i < lengths->n_lengths; i++) {
        uint32_t length = lengths->lengths[i];
        if (length == 0 || length > DSP_MAX_SAMPLE_LENGTH)
            return dsp_fail(err, DSP_ERR_PROTOCOL, "it gave sample %zu a length of %u", f->lengths_in,
                            length);
        f->epoch_tokens += f->lengths_in < f->data->sample_count ? length : 0;
        f->lengths[f->lengths_in++] = length;
        f->longest = DSP_MAX(f->longest, length);
    }
    return DSP_OK;
}

static enum dsp_status read_groups(struct dsp_foundation *f, struct dsp_error *err)
{
    f->groups = dsp_alloc(f->manifest->n_groups, sizeof *f->groups);
    for (size_t i = 0; i < f->manifest->n_groups; i++) {
        json_t *params;
        DSP_TRY(parse_object("a parameter group", f->manifest->groups[i], &params, err));
        enum dsp_status status = dsp_config_group(&f->config, params, &f->groups[i], err);
        json_decref(params);
        if (status != DSP_OK)
            return dsp_wrap(err, "parameter group %zu", i);
    }
    return DSP_OK;
}

enum dsp_status dsp_foundation_take_model(struct dsp_foundation *f, const Dsp__Manifest *manifest,
                                          struct dsp_error *err)
{
    DSP_TRY(dsp_layout_make(&f->layout, manifest, err));
    f->manifest = dsp_message_copy(manifest);
    DSP_TRY(read_groups(f, err));
    if (f->config.reproducible)
        dsp_layout_cut_norm_blocks(&f->layout);
    f->shape = (struct dsp_store_shape){f->layout.count, .averaged = f->config.ema_decay > 0,
                                        .norm_block = f->layout.norm_block};
    f->segments = dsp_alloc(manifest->n_tensors, sizeof *f->segments);
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        f->segments[i].group = &f->groups[manifest->tensors[i]->group];
        f->shape.moments = DSP_MAX(f->shape.moments, dsp_optimizer_moments(f->segments[i].group));
    }
    return DSP_OK;
}

struct dsp_ledger_setup dsp_foundation_ledger_setup(const struct dsp_foundation *f, uint32_t quorum)
{
    return (struct dsp_ledger_setup){
        .config = &f->config,
        .quorum = quorum,
        .tensor_count = f->layout.tensor_count,
        .lengths = f->lengths,
        .sample_count = (uint32_t)f->data->sample_count,
        .validation_lengths = f->lengths + f->data->sample_count,
        .set_sizes = f->set_sizes,
        .set_count = f->data->n_sets,
    };
}

Dsp__Join *dsp_foundation_summary(const struct dsp_foundation *f)
{
    Dsp__Join summary = DSP__JOIN__INIT;
    summary.manifest = f->manifest;
    summary.data = f->data;
    summary.config_offer = f->offer;
    return dsp_message_copy(&summary);
}

enum dsp_status dsp_foundation_match(const struct dsp_foundation *f, const Dsp__Join *join,
                                     struct dsp_error *err)
{
    struct dsp_layout layout;
    size_t length_count;
    DSP_TRY(dsp_layout_make(&layout, join->manifest, err));
    free(layout.tensors);
    DSP_TRY(dsp_data_check(join->data, &length_count, err));
    DSP_TRY(dsp_manifest_match(f->manifest, join->manifest, err));
    return dsp_data_match(f->data, join->data, err);
}
