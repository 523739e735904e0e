/* The caller's model: its manifest, and the memory of its parameters and their gradient. */
#include <stdlib.h>

#include "common/bounds.h"
#include "worker/lib/worker.h"

static enum dsp_status check_model(const struct dsp_model *model, struct dsp_error *err)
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
    return DSP_OK;
}

static enum dsp_status make_manifest(struct dsp_worker *w, const struct dsp_model *model,
                                     struct dsp_error *err)
{
    static const char *const one_group[] = {"{}"};
    Dsp__Tensor *tensors = dsp_alloc(model->tensor_count, sizeof *tensors);
    Dsp__Manifest borrowed = DSP__MANIFEST__INIT;
    borrowed.n_tensors = model->tensor_count;
    borrowed.tensors = dsp_alloc(model->tensor_count, sizeof(Dsp__Tensor *));
    borrowed.n_groups = model->group_count ? model->group_count : 1;
    borrowed.groups = (char **)(model->group_count ? model->groups : one_group);
    borrowed.export_config = (char *)model->export_config;
    borrowed.frozen_fingerprint = model->frozen_fingerprint;
    for (size_t i = 0; i < model->tensor_count; i++) {
        Dsp__Tensor *t = borrowed.tensors[i] = &tensors[i];
        dsp__tensor__init(t);
        t->name = (char *)model->tensors[i].name;
        t->n_shape = model->tensors[i].rank;
        t->shape = (uint64_t *)model->tensors[i].shape;
        t->group = model->tensors[i].group;
    }

    enum dsp_status status = dsp_layout_make(&w->layout, &borrowed, err);
    if (status == DSP_OK)
        w->manifest = dsp_message_copy(&borrowed);
    free(borrowed.tensors);
    free(tensors);
    return status;
}

/* Clearing a large region takes seconds, so the loop is left to its thread meanwhile, for the heartbeats. */
static enum dsp_status make_buffers(struct dsp_worker *w, uint32_t gpu, struct dsp_error *err)
{
    bool share = w->may_share;
    dsp_pump_leave(&w->pump);
    enum dsp_status status = gpu ? dsp_gpu_vectors_open(&w->gpu, gpu - 1, &w->layout, share, err) : DSP_OK;
    if (status == DSP_OK)
        status = dsp_ucx_open(&w->local, &w->context, err);
    if (status == DSP_OK)
        status = dsp_region_create(&w->region, w->layout.count, w->job.reproducible, share, err);
    dsp_pump_enter(&w->pump);
    if (status == DSP_OK && dsp_ucx_supports_cuda(w->context))
        w->pump.gpu = w->gpu.device;
    return status;
}

static enum dsp_status declare(struct dsp_worker *w, const struct dsp_model *given, struct dsp_error *err)
{
    struct dsp_model model;
    DSP_TRY(dsp_worker_expect_stage(w, DSP_WORKER_CONNECTED, "a worker declares its model once", err));
    DSP_TRY(dsp_read_sized(&model, sizeof model, given, "dsp_model", err));
    DSP_TRY(check_model(&model, err));
    DSP_TRY(make_manifest(w, &model, err));
    if (w->job.reproducible)
        dsp_layout_cut_norm_blocks(&w->layout);
    w->config_offer = dsp_strdup(model.config_offer ? model.config_offer : "");

    if (make_buffers(w, model.gpu, err) != DSP_OK) {
        dsp_worker_end(w, err);
        return dsp_error_code(err);
    }
    w->stage = DSP_WORKER_DECLARED;
    return DSP_OK;
}

enum dsp_status dsp_worker_declare(struct dsp_worker *w, const struct dsp_model *model, struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    enum dsp_status status = declare(w, model, err);
    dsp_pump_leave(&w->pump);
    return status;
}

static float *tensor_in(const struct dsp_worker *w, float *vector, size_t tensor)
{
    return w->stage >= DSP_WORKER_DECLARED && tensor < w->layout.tensor_count
               ? vector + w->layout.tensors[tensor].offset
               : NULL;
}

float *dsp_worker_parameters(const struct dsp_worker *w, size_t tensor)
{
    return tensor_in(w, w->gpu.device ? w->gpu.params : w->region.params, tensor);
}

float *dsp_worker_gradient(const struct dsp_worker *w, size_t tensor)
{
    return tensor_in(w, w->gpu.device ? w->gpu.gradient : w->region.gradient, tensor);
}
