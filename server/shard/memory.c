#include "server/shard/memory.h"

#include "common/log.h"

/* The worker looks for the copy too, since a write may seem to work from here and never reach it. */
static enum dsp_status copy_probe(const struct dsp_peer_memory *m, struct dsp_device *d,
                                  const struct dsp_memory_offer *offer, struct dsp_error *err)
{
    float *copy = (float *)m->gpu_params.memory + offer->shape.count + offer->daemon, seen = 0;
    struct dsp_part probe = {dsp_probe_at(m->gpu_sums.memory, offer->shape), DSP_F32, 1};
    d->ops->reduce(d, &(struct dsp_reduce){copy, 1, .parts = &probe, .part_count = 1});
    d->ops->download(d, &seen, copy, sizeof seen);
    DSP_TRY(d->ops->sync(d, err));
    if (seen != (float)offer->handle->gpu->probe)
        return dsp_fail(err, DSP_ERR_DEVICE, "the worker's GPU memory does not show what the worker wrote");
    return DSP_OK;
}

static enum dsp_status open_on_gpu(struct dsp_peer_memory *m, struct dsp_device *d,
                                   const struct dsp_memory_offer *offer, struct dsp_error *err)
{
    const Dsp__GpuHandles *handles = offer->handle->gpu;
    if (handles->params_size < offer->shape.count * sizeof(float) + DSP_PROBE_TAIL_BYTES ||
        handles->sums_size < dsp_region_sums_size(offer->shape) + DSP_PROBE_TAIL_BYTES)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the worker's GPU memory is too small for the model");
    DSP_TRY(d->sharing->import(d, offer->gpu_fds[0], handles->params_size, &m->gpu_params, err));
    DSP_TRY(d->sharing->import(d, offer->gpu_fds[1], handles->sums_size, &m->gpu_sums, err));
    DSP_TRY(copy_probe(m, d, offer, err));
    m->path = DSP__DATA_PATH__CUDA_IPC;
    m->params = m->gpu_params.memory;
    m->sums = m->gpu_sums.memory;
    return DSP_OK;
}

void dsp_peer_memory_open(struct dsp_peer_memory *m, struct dsp_device *d,
                          const struct dsp_memory_offer *offer, struct dsp_error *fallback_reason)
{
    bool on_gpu = offer->gpu_fds && open_on_gpu(m, d, offer, fallback_reason) == DSP_OK;
    if (!on_gpu)
        dsp_peer_memory_close(m, d);
    if ((!on_gpu || offer->shape.has_window) &&
        dsp_mapping_open(&m->mapping, offer->handle, offer->shape, fallback_reason) != DSP_OK) {
        dsp_peer_memory_close(m, d);
        return;
    }
    m->window = offer->shape.has_window ? m->mapping.base : NULL;
    if (on_gpu)
        return;
    struct dsp_region region = dsp_region_at(m->mapping.base, offer->shape);
    m->path = DSP__DATA_PATH__SHARED_MEMORY;
    m->params = region.params;
    m->sums = region.bins ? (const void *)region.bins : region.gradient;
    struct dsp_error why;
    m->pinned = d->sharing && d->sharing->pin(d, m->mapping.base, m->mapping.size, &why) == DSP_OK;
    if (d->sharing && !m->pinned)
        dsp_log("copies to and from a worker's memory will be slower: %s", why.text);
}

void dsp_peer_memory_close(struct dsp_peer_memory *m, struct dsp_device *d)
{
    if (d->sharing) {
        d->sharing->destroy(d, &m->gpu_params);
        d->sharing->destroy(d, &m->gpu_sums);
    }
    if (d->sharing && m->pinned)
        d->sharing->unpin(d, m->mapping.base);
    dsp_mapping_close(&m->mapping);
    *m = (struct dsp_peer_memory){0};
}
