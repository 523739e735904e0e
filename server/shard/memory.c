#include "server/shard/memory.h"

#include "common/log.h"

/* A handle says nothing of what it leads to, so the worker has left a value after the vector. */
static enum dsp_status attach(struct dsp_device *d, ProtobufCBinaryData bytes, size_t total, uint64_t probe,
                              void **out, struct dsp_error *err)
{
    struct dsp_memory_handle handle;
    if (bytes.len != sizeof handle)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the worker's handle to its GPU is malformed");
    memcpy(&handle, bytes.data, sizeof handle);
    DSP_TRY(d->sharing->attach(d, &handle, out, err));
    uint64_t seen;
    d->ops->download(d, &seen, (const float *)*out + total, sizeof seen);
    DSP_TRY(d->ops->sync(d, err));
    if (seen != probe)
        return dsp_fail(err, DSP_ERR_DEVICE, "CUDA IPC does not show what the worker wrote");
    return DSP_OK;
}

static enum dsp_status open_on_gpu(struct dsp_peer_memory *m, struct dsp_device *d,
                                   const Dsp__GpuHandles *handle, size_t total, size_t offset,
                                   struct dsp_error *err)
{
    if (!d->sharing)
        return dsp_fail(err, DSP_ERR_DEVICE, "the daemon is not on a GPU");
    if (handle->failure[0])
        return dsp_fail(err, DSP_ERR_DEVICE, "the worker cannot offer its GPU: %s", handle->failure);
    DSP_TRY(attach(d, handle->staging, total, handle->probe, &m->staging, err));
    DSP_TRY(attach(d, handle->gradient, total, handle->probe, &m->attached_gradient, err));
    m->path = DSP__DATA_PATH__CUDA_IPC;
    m->params = (float *)m->staging + offset;
    m->gradient = (const float *)m->attached_gradient + offset;
    return DSP_OK;
}

/* Both slices are pinned as one range, since they may share a page. */
static void pin(struct dsp_peer_memory *m, struct dsp_device *d, size_t gradient_bytes)
{
    struct dsp_error why;
    size_t bytes = (size_t)((const char *)m->gradient - (const char *)m->params) + gradient_bytes;
    m->pinned = d->sharing->pin(d, m->params, bytes, &why) == DSP_OK;
    if (!m->pinned)
        dsp_log("copies to and from a worker's memory will be slower: %s", why.text);
}

void dsp_peer_memory_open(struct dsp_peer_memory *m, struct dsp_device *d, const Dsp__Region *handle,
                          struct dsp_region_shape shape, struct dsp_extent slice,
                          struct dsp_error *fallback_reason)
{
    bool on_gpu = handle->gpu && !shape.binned &&
                  open_on_gpu(m, d, handle->gpu, shape.count, slice.offset, fallback_reason) == DSP_OK;
    if (!on_gpu)
        dsp_peer_memory_close(m, d);
    if ((!on_gpu || shape.has_window) &&
        dsp_mapping_open(&m->mapping, handle, shape, slice.offset, fallback_reason) != DSP_OK) {
        dsp_peer_memory_close(m, d);
        return;
    }
    m->window = shape.has_window ? m->mapping.base : NULL;
    if (on_gpu)
        return;
    m->path = DSP__DATA_PATH__SHARED_MEMORY;
    m->params = m->mapping.params;
    m->gradient = m->mapping.gradient;
    if (d->sharing)
        pin(m, d, slice.count * dsp_dtype_size(shape.binned ? DSP_BINNED : DSP_F32));
}

void dsp_peer_memory_close(struct dsp_peer_memory *m, struct dsp_device *d)
{
    if (m->staging)
        d->sharing->detach(d, m->staging);
    if (m->attached_gradient)
        d->sharing->detach(d, m->attached_gradient);
    /* The worker may be dead, and a complaint about its memory must not be taken for the next step's. */
    if (m->staging)
        d->ops->sync(d, &(struct dsp_error){0});
    if (m->pinned)
        d->sharing->unpin(d, m->params);
    dsp_mapping_close(&m->mapping);
    *m = (struct dsp_peer_memory){0};
}
