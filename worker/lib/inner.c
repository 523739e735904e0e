#include "worker/lib/inner.h"

#include "cpu/cpu.h"

static enum dsp_status allocate(const struct dsp_inner *in, struct dsp_device *d, float **vector,
                                const char *what, struct dsp_error *err)
{
    if (d->ops->alloc(d, in->layout->count * sizeof(float), (void **)vector, err) != DSP_OK)
        return dsp_wrap(err, "making room for %s", what);
    return d->ops->sync(d, err);
}

enum dsp_status dsp_inner_open(struct dsp_inner *in, const struct dsp_layout *layout, uint32_t gpu,
                               bool own_optimizer, struct dsp_error *err)
{
    *in = (struct dsp_inner){layout, .tensor_steps = dsp_alloc(layout->tensor_count, sizeof(uint64_t))};
    DSP_TRY(dsp_cpu_open(1, &in->cpu, err));
    in->device = in->cpu;
    if (gpu)
        DSP_TRY(dsp_device_open_gpu(gpu - 1, &in->device, err));
    in->home = own_optimizer ? in->cpu : in->device;
    DSP_TRY(allocate(in, in->home, &in->params, "the parameters", err));
    return allocate(in, in->device, &in->gradient, "the gradient", err);
}

void dsp_inner_close(struct dsp_inner *in)
{
    if (in->home) {
        in->home->ops->release(in->home, in->params);
        in->device->ops->release(in->device, in->gradient);
        in->device->ops->release(in->device, in->moments[0]);
        in->device->ops->release(in->device, in->moments[1]);
    }
    if (in->device != in->cpu)
        in->device->ops->close(in->device);
    if (in->cpu)
        in->cpu->ops->close(in->cpu);
    free(in->tensor_steps);
}

enum dsp_status dsp_inner_reserve(struct dsp_inner *in, const struct dsp_optimizer *groups,
                                  size_t group_count, struct dsp_error *err)
{
    for (size_t group = 0; group < group_count; group++)
        for (unsigned i = 0; i < dsp_optimizer_moments(&groups[group]); i++)
            if (!in->moments[i])
                DSP_TRY(allocate(in, in->device, &in->moments[i],
                                 "the optimizer's state, which each worker keeps under local steps", err));
    return DSP_OK;
}

enum dsp_status dsp_inner_load(struct dsp_inner *in, const float *from, struct dsp_error *err)
{
    in->home->ops->upload(in->home, in->params, from, in->layout->count * sizeof(float));
    return in->home->ops->sync(in->home, err);
}

enum dsp_status dsp_inner_store(struct dsp_inner *in, float *to, struct dsp_error *err)
{
    in->home->ops->download(in->home, to, in->params, in->layout->count * sizeof(float));
    return in->home->ops->sync(in->home, err);
}

/* With no parts, the device's `reduce` serves to take a norm, or as a memset. */

enum dsp_status dsp_inner_squared_norm(struct dsp_inner *in, double *out, struct dsp_error *err)
{
    struct dsp_device *d = in->device;
    d->ops->reduce(d, &(struct dsp_reduce){in->gradient, in->layout->count, true, .squared_norm = out});
    return d->ops->sync(d, err);
}

enum dsp_status dsp_inner_clear_gradient(struct dsp_inner *in, struct dsp_error *err)
{
    struct dsp_device *d = in->device;
    d->ops->reduce(d, &(struct dsp_reduce){in->gradient, in->layout->count, .accumulate = false});
    return d->ops->sync(d, err);
}

/* The rule keeps none of the old values, and adds the scaled ones. */
enum dsp_status dsp_inner_scale_gradient(struct dsp_inner *in, float scale, struct dsp_error *err)
{
    struct dsp_device *d = in->device;
    struct dsp_span all = {0, in->layout->count, {DSP_RULE_SGD, .rate = -1, .shrink = 0}};
    d->ops->update(d, &(struct dsp_update){in->gradient, .sum = in->gradient, scale, &all, .span_count = 1});
    return d->ops->sync(d, err);
}

enum dsp_status dsp_inner_update(struct dsp_inner *in, const Dsp__Manifest *manifest,
                                 const struct dsp_optimizer *groups, const bool *used, float scale,
                                 struct dsp_error *err)
{
    struct dsp_device *d = in->device;
    size_t count = in->layout->tensor_count;
    DSP_AUTOFREE struct dsp_span *spans = dsp_alloc(count, sizeof *spans);
    for (size_t i = 0; i < count; i++) {
        spans[i] = (struct dsp_span){
            in->layout->tensors[i].offset, in->layout->tensors[i].count, {.kind = DSP_RULE_KEEP}};
        if (used[i])
            spans[i].rule = dsp_optimizer_rule(&groups[manifest->tensors[i]->group], ++in->tensor_steps[i]);
    }
    struct dsp_update update = {in->params, in->moments[0], in->moments[1],     in->gradient,
                                scale,      spans,          .span_count = count};
    if (groups->kind == DSP_OPTIMIZER_LAMB) {
        DSP_AUTOFREE struct dsp_norms *norms = dsp_alloc(count, sizeof *norms);
        d->ops->lamb_norms(d, &update, norms);
        DSP_TRY(d->ops->sync(d, err));
        for (size_t i = 0; i < count; i++)
            spans[i].rule.rate *= dsp_optimizer_trust(&groups[manifest->tensors[i]->group], norms[i]);
    }
    d->ops->update(d, &update);
    return d->ops->sync(d, err);
}
