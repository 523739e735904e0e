#include <math.h>

#include "proto/handshake.h"
#include "worker/lib/worker.h"

#define IPC_PAGE ((size_t)2 << 20) /* A handle gives away whole ones. */

/* Memory. */

/* The probe's value goes after the vector. */
static enum dsp_status allocate_to_share(struct dsp_device *d, size_t count, float **out,
                                         struct dsp_error *err)
{
    return d->ops->alloc(d, dsp_round_up(count * sizeof(float) + sizeof(uint64_t), IPC_PAGE), (void **)out,
                         err);
}

static void drop_inbox(struct dsp_worker_gpu *g)
{
    g->device->ops->release(g->device, g->inbox);
    g->inbox = NULL;
}

/* The inbox is taken now, before the caller fills the GPU. If there is no room, the offer will say so. */
enum dsp_status dsp_gpu_vectors_open(struct dsp_worker_gpu *g, uint32_t index,
                                     const struct dsp_layout *layout, bool share, struct dsp_error *err)
{
    DSP_TRY(dsp_device_open_gpu(index, &g->device, err));
    struct dsp_device *d = g->device;
    size_t count = layout->count;
    if (d->ops->alloc(d, count * sizeof(float), (void **)&g->params, err) != DSP_OK ||
        (layout->norm_block && d->ops->alloc(d, count * sizeof *g->bins, (void **)&g->bins, err) != DSP_OK) ||
        allocate_to_share(d, count, &g->gradient, err) != DSP_OK)
        return dsp_wrap(err, "making room for the parameters and their gradient");
    if (share && !g->bins)
        allocate_to_share(d, count, &g->inbox, &g->no_offer);
    return d->ops->sync(d, err);
}

void dsp_gpu_withdraw(struct dsp_worker *w)
{
    struct dsp_worker_gpu *g = &w->gpu;
    if (!g->device)
        return;
    drop_inbox(g);
    if (g->pinned)
        g->device->sharing->unpin(g->device, w->region.params);
    g->pinned = false;
}

void dsp_gpu_vectors_close(struct dsp_worker *w)
{
    struct dsp_device *d = w->gpu.device;
    if (!d)
        return;
    dsp_gpu_withdraw(w);
    d->ops->release(d, w->gpu.bins);
    d->ops->release(d, w->gpu.gradient);
    d->ops->release(d, w->gpu.params);
    d->ops->close(d);
    w->gpu = (struct dsp_worker_gpu){0};
}

/* Joining. */

static enum dsp_status share(struct dsp_worker_gpu *g, size_t count, struct dsp_error *err)
{
    struct dsp_device *d = g->device;
    if (!g->inbox)
        DSP_TRY(allocate_to_share(d, count, &g->inbox, err));
    g->offer.probe = dsp_secret_number();
    d->ops->upload(d, g->inbox + count, &g->offer.probe, sizeof g->offer.probe);
    d->ops->upload(d, g->gradient + count, &g->offer.probe, sizeof g->offer.probe);
    DSP_TRY(d->ops->sync(d, err));
    DSP_TRY(d->sharing->share(d, g->inbox, &g->inbox_handle, err));
    DSP_TRY(d->sharing->share(d, g->gradient, &g->gradient_handle, err));
    g->offer.staging = (ProtobufCBinaryData){sizeof g->inbox_handle, g->inbox_handle.bytes};
    g->offer.gradient = (ProtobufCBinaryData){sizeof g->gradient_handle, g->gradient_handle.bytes};
    return DSP_OK;
}

Dsp__GpuHandles *dsp_gpu_offer(struct dsp_worker *w)
{
    struct dsp_worker_gpu *g = &w->gpu;
    if (!g->device)
        return NULL;
    dsp__gpu_handles__init(&g->offer);
    if (share(g, w->layout.count, &g->no_offer) != DSP_OK)
        g->offer.failure = g->no_offer.text;
    return &g->offer;
}

static bool has_route(const struct dsp_worker *w, Dsp__DataPath place)
{
    for (size_t i = 0; i < w->route_count; i++)
        if (w->routes[i].in_place == place)
            return true;
    return false;
}

static void choose_messages(struct dsp_worker *w)
{
    struct dsp_error why;
    if (dsp_gpu_probe_ucx(w, &why) == DSP_OK) {
        w->gpu.messages = DSP_UCX_DIRECT;
        dsp_worker_log(w, "messages of fp32 go straight between the GPU and UCX");
    } else {
        w->gpu.messages = DSP_UCX_STAGED;
        dsp_error_prefix(&why, "messages are staged through the host");
        dsp_worker_log(w, why.text);
    }
}

/* It takes as long as clearing the region did. No vector is on its way yet, so the loop needs no GPU. */
static void pin_region(struct dsp_worker *w)
{
    struct dsp_device *d = w->gpu.device;
    struct dsp_error why;
    dsp_pump_leave(&w->pump);
    bool pinned = d->sharing->pin(d, w->region.params, dsp_region_size(w->region.count, w->region.bins),
                                  &why) == DSP_OK;
    dsp_pump_enter(&w->pump);
    w->gpu.pinned = pinned;
    if (!pinned) {
        dsp_error_prefix(&why, "copies to and from the GPU will be slower");
        dsp_worker_log(w, why.text);
    }
}

void dsp_gpu_settle(struct dsp_worker *w)
{
    struct dsp_worker_gpu *g = &w->gpu;
    if (!g->device || !w->channel)
        return;
    if (!has_route(w, DSP__DATA_PATH__CUDA_IPC))
        drop_inbox(g);
    bool sends = has_route(w, DSP__DATA_PATH__MESSAGES);
    if (sends && g->messages == DSP_UCX_UNTRIED)
        choose_messages(w);
    bool narrows = w->welcome->push_type != DSP_F32 || w->welcome->broadcast_type != DSP_F32;
    bool stages = sends && (g->messages == DSP_UCX_STAGED || narrows);
    if (!g->pinned && (stages || has_route(w, DSP__DATA_PATH__SHARED_MEMORY)))
        pin_region(w);
}

/* Steps. */

static void finish(struct dsp_worker *w)
{
    struct dsp_error err;
    if (w->gpu.device->ops->sync(w->gpu.device, &err) != DSP_OK)
        dsp_worker_end(w, &err);
}

void dsp_gpu_put_parameters(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent)
{
    struct dsp_device *d = w->gpu.device;
    if (!d)
        return;
    size_t at = extent.offset, bytes = extent.count * sizeof(float);
    if (place == DSP__DATA_PATH__CUDA_IPC)
        d->ops->copy(d, w->gpu.inbox + at, w->gpu.params + at, bytes);
    else
        d->ops->download(d, w->region.params + at, w->gpu.params + at, bytes);
    finish(w);
}

void dsp_gpu_put_gradient(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent)
{
    struct dsp_device *d = w->gpu.device;
    if (!d || place == DSP__DATA_PATH__CUDA_IPC)
        return;
    size_t at = extent.offset;
    if (w->gpu.bins)
        d->ops->download(d, w->region.bins + at, w->gpu.bins + at, extent.count * sizeof *w->gpu.bins);
    else
        d->ops->download(d, w->region.gradient + at, w->gpu.gradient + at, extent.count * sizeof(float));
    finish(w);
}

void dsp_gpu_take_parameters(struct dsp_worker *w, Dsp__DataPath place, struct dsp_extent extent)
{
    struct dsp_device *d = w->gpu.device;
    if (!d)
        return;
    size_t at = extent.offset, bytes = extent.count * sizeof(float);
    if (place == DSP__DATA_PATH__CUDA_IPC)
        d->ops->copy(d, w->gpu.params + at, w->gpu.inbox + at, bytes);
    else
        d->ops->upload(d, w->gpu.params + at, w->region.params + at, bytes);
    finish(w);
}

/* A sum of no parts is its own norm if it is kept, and zeros if it is not. */
bool dsp_gpu_clear_gradient(struct dsp_worker *w, bool check)
{
    struct dsp_device *d = w->gpu.device;
    double squared_norm = 0;
    if (check)
        d->ops->reduce(d, &(struct dsp_reduce){w->gpu.gradient, w->layout.count, .keep = true,
                                               .squared_norm = &squared_norm});
    d->ops->reduce(d, &(struct dsp_reduce){w->gpu.gradient, w->layout.count, .keep = false});
    finish(w);
    return isfinite(squared_norm);
}

void dsp_gpu_fold_gradient(struct dsp_worker *w, bool keep)
{
    struct dsp_device *d = w->gpu.device;
    struct dsp_part gradient = {w->gpu.gradient, DSP_F32, 1};
    d->ops->merge(d, &(struct dsp_merge){w->gpu.bins, w->layout.count, keep, &gradient, .part_count = 1});
    dsp_gpu_clear_gradient(w, false);
}
