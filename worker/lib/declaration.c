#include "worker/lib/declaration.h"

#include "common/bounds.h"
#include "proto/data.h"
#include "proto/export_plan.h"

void dsp_declaration_free(struct dsp_declaration *d)
{
    dsp_message_free(d->manifest);
    dsp_message_free(d->join);
    free(d->layout.tensors);
    free(d->config_offer);
    free(d->config_defaults);
    free(d->unfrozen);
    free(d->lengths);
}

/* The model. */

static enum dsp_status check_model(const struct dsp_model *model, const struct dsp_job *job,
                                   struct dsp_error *err)
{
    if (!model->tensors || model->tensor_count == 0 || model->tensor_count > DSP_MAX_TENSORS)
        return dsp_fail(err, DSP_ERR_INPUT, "a model has 1 to %d tensors, not %zu", DSP_MAX_TENSORS,
                        model->tensors ? model->tensor_count : 0);
    if (model->tensor_size != sizeof(struct dsp_tensor))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "`tensor_size` is %zu, and this libdsparam's struct dsp_tensor has %zu bytes",
                        model->tensor_size, sizeof(struct dsp_tensor));
    for (size_t i = 0; i < model->tensor_count; i++)
        if (!model->tensors[i].name || (model->tensors[i].rank > 0 && !model->tensors[i].shape))
            return dsp_fail(err, DSP_ERR_INPUT, "tensor %zu lacks its name or its shape", i);
    for (size_t i = 0; i < model->group_count; i++)
        if (!model->groups || !model->groups[i])
            return dsp_fail(err, DSP_ERR_INPUT, "parameter group %zu is NULL", i);
    if (model->frozen && !model->update_on_workers)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "`frozen` goes with `update_on_workers`; otherwise, leave frozen tensors out");
    if (job->local_steps > 0 && model->update_on_workers)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the job has dsparam.local_steps, so a worker that makes the update must exchange its "
            "parameters too; declare `own_optimizer` in place of `update_on_workers`");
    if (job->local_steps == 0 && model->own_optimizer)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "`own_optimizer` is for a job with dsparam.local_steps; declare `update_on_workers`");
    return DSP_OK;
}

enum dsp_status dsp_declare_model(struct dsp_declaration *d, const struct dsp_model *model,
                                  const struct dsp_job *job, struct dsp_error *err)
{
    static const char *const one_group[] = {"{}"};
    DSP_TRY(check_model(model, job, err));
    DSP_AUTOFREE Dsp__Tensor *tensors = dsp_alloc(model->tensor_count, sizeof *tensors);
    DSP_AUTOFREE Dsp__Tensor **list = dsp_alloc(model->tensor_count, sizeof(Dsp__Tensor *));
    Dsp__Manifest borrowed = {DSP_MESSAGE(manifest),
                              .n_tensors = model->tensor_count,
                              .tensors = list,
                              .n_groups = model->group_count ? model->group_count : 1,
                              .groups = (char **)(model->group_count ? model->groups : one_group),
                              .export_config = (char *)model->export_config,
                              .export_plan = (char *)(model->export_plan ? model->export_plan : ""),
                              .frozen_fingerprint = model->frozen_fingerprint};
    DSP_AUTOFREE uint8_t *frozen = dsp_alloc(model->tensor_count, 1);
    borrowed.update_on_workers = model->update_on_workers;
    borrowed.frozen = (ProtobufCBinaryData){model->update_on_workers ? model->tensor_count : 0, frozen};
    borrowed.own_optimizer = model->own_optimizer;
    borrowed.device = (char *)model->device;
    for (size_t i = 0; i < model->tensor_count; i++) {
        frozen[i] = model->frozen && model->frozen[i];
        const struct dsp_tensor *t = &model->tensors[i];
        tensors[i] =
            (Dsp__Tensor){DSP_MESSAGE(tensor), (char *)t->name, t->rank, (uint64_t *)t->shape, t->group};
        list[i] = &tensors[i];
    }

    DSP_TRY(dsp_layout_make(&d->layout, &borrowed, err));
    if (dsp_export_plan_check(&borrowed, err) != DSP_OK) {
        free(d->layout.tensors);
        d->layout = (struct dsp_layout){0};
        return dsp_error_code(err);
    }
    d->manifest = dsp_message_copy(&borrowed);
    d->config_offer = dsp_strdup(model->config_offer ? model->config_offer : "");
    d->config_defaults = dsp_strdup(model->config_defaults ? model->config_defaults : "");
    d->unfrozen = dsp_alloc(model->tensor_count, sizeof *d->unfrozen);
    if (job->reproducible)
        dsp_layout_cut_norm_blocks(&d->layout);
    return DSP_OK;
}

bool dsp_declaration_outgrows_layout(const struct dsp_declaration *d)
{
    for (size_t i = 0; i < d->manifest->frozen.len; i++)
        if (d->unfrozen[i] && d->manifest->frozen.data[i])
            return true;
    return false;
}

enum dsp_status dsp_declaration_lay_out(struct dsp_declaration *d, const Dsp__Layout *job,
                                        struct dsp_error *err)
{
    ProtobufCBinaryData frozen = d->manifest->frozen;
    if (job && job->frozen.len != frozen.len)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a layout that does not fit the model");
    for (size_t i = 0; i < frozen.len; i++)
        frozen.data[i] = job ? job->frozen.data[i] : frozen.data[i] && !d->unfrozen[i];
    struct dsp_layout old = d->layout;
    DSP_TRY(dsp_layout_make(&d->layout, d->manifest, err));
    if (old.norm_block)
        dsp_layout_cut_norm_blocks(&d->layout);
    free(old.tensors);
    return DSP_OK;
}

/* The data. */

static enum dsp_status check_lengths(const char *what, const uint32_t *lengths, size_t count,
                                     struct dsp_error *err)
{
    if (count == 0)
        return DSP_OK;
    if (!lengths)
        return dsp_fail(err, DSP_ERR_INPUT, "the %ss' lengths are missing", what);
    for (size_t i = 0; i < count; i++)
        if (lengths[i] == 0 || lengths[i] > DSP_MAX_SAMPLE_LENGTH)
            return dsp_fail(err, DSP_ERR_INPUT, "%s %zu has length %u; a length is from 1 to %d", what, i,
                            lengths[i], DSP_MAX_SAMPLE_LENGTH);
    return DSP_OK;
}

static enum dsp_status keep_data(struct dsp_declaration *d, const struct dsp_data *data, Dsp__Data *message,
                                 struct dsp_error *err)
{
    size_t count, training = data->sample_count;
    if ((d->manifest->update_on_workers || d->manifest->own_optimizer) && !data->follows)
        return dsp_fail(err, DSP_ERR_INPUT, "a worker that makes the update must join with `follows`");
    DSP_TRY(dsp_data_check(message, &count, err));
    DSP_TRY(check_lengths("sample", data->lengths, training, err));
    DSP_TRY(check_lengths("validation sample", data->validation_lengths, count - training, err));

    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Dsp__Join join = {DSP_MESSAGE(join),
                      .host = host,
                      .pid = (uint32_t)getpid(),
                      .manifest = d->manifest,
                      .config_offer = d->config_offer,
                      .data = message,
                      .max_tokens = data->max_tokens,
                      .micro_batch = data->micro_batch,
                      .padded = data->padded,
                      .config_defaults = d->config_defaults};
    if (dsp__join__get_packed_size(&join) > DSP_FRAME_LIMIT / 2)
        return dsp_fail(err, DSP_ERR_INPUT, "the model's names and configs take more than %d bytes",
                        DSP_FRAME_LIMIT / 2);

    if (!(d->lengths = malloc((count + 1) * sizeof *d->lengths)))
        return dsp_fail(err, DSP_ERR_MEMORY, "no memory for the lengths of %zu samples", count);
    for (; d->length_count < count; d->length_count++)
        d->lengths[d->length_count] = d->length_count < training
                                          ? data->lengths[d->length_count]
                                          : data->validation_lengths[d->length_count - training];
    message->lengths_hash = dsp_data_hash_lengths(d->lengths, training, count);
    join.manifest = NULL;
    d->join = dsp_message_copy(&join);
    return DSP_OK;
}

enum dsp_status dsp_declare_data(struct dsp_declaration *d, const struct dsp_data *data,
                                 struct dsp_error *err)
{
    Dsp__Data message = {DSP_MESSAGE(data),
                         .stream = data->stream,
                         .sample_count = data->sample_count,
                         .fingerprint = data->fingerprint,
                         .is_cut_into_steps = data->is_cut_into_steps,
                         .n_sets = data->validation_sets
                                       ? DSP_MIN(data->validation_set_count, DSP_MAX_VALIDATION_SETS + 1)
                                       : 0};
    DSP_AUTOFREE Dsp__ValidationSet **list = message.sets = dsp_alloc(message.n_sets, sizeof(void *));
    DSP_AUTOFREE Dsp__ValidationSet *sets = dsp_alloc(message.n_sets, sizeof *sets);
    for (size_t i = 0; i < message.n_sets; i++) {
        dsp__validation_set__init(list[i] = &sets[i]);
        sets[i].name = (char *)data->validation_sets[i].name;
        sets[i].sample_count = data->validation_sets[i].sample_count;
    }
    return keep_data(d, data, &message, err);
}

/* The caps. */

/* This halves what the batch cost and not the cap, which may have been far above that. The token cap keeps
 * room for any sample that the worker could take before, or the job might be left with no worker that can.
 * Below that, the cap on samples is halved.  */
void dsp_declaration_shrink_caps(struct dsp_declaration *d, const Dsp__Lease *lease,
                                 uint32_t config_max_tokens)
{
    Dsp__Join *join = d->join;
    size_t first = lease->kind == DSP_BATCH_VALIDATION ? join->data->sample_count : 0;
    uint64_t sum = 0, longest = 0, needed = 0;
    for (size_t i = 0; i < lease->n_samples && first + lease->samples[i] < d->length_count; i++) {
        uint64_t length = DSP_MIN(d->lengths[first + lease->samples[i]], lease->max_length);
        sum += length;
        longest = DSP_MAX(longest, length);
    }
    uint64_t cap = join->max_tokens ? join->max_tokens : config_max_tokens ? config_max_tokens : UINT32_MAX;
    for (size_t i = 0; i < d->length_count; i++)
        needed = DSP_MAX(needed, DSP_MIN(d->lengths[i], cap));

    uint64_t half = (join->padded ? lease->n_samples * longest : sum) / 2;
    join->has_shrunk = true;
    join->max_tokens = (uint32_t)DSP_MIN(DSP_MAX(half, needed), cap);
    if (half < needed)
        join->micro_batch = (uint32_t)lease->n_samples / 2;
}
