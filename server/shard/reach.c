#include "server/shard/reach.h"

#include "common/log.h"
#include "common/text.h"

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

static enum dsp_status open_on_gpu(struct dsp_reach *r, struct dsp_device *d, const Dsp__GpuHandles *offer,
                                   size_t total, size_t offset, struct dsp_error *err)
{
    if (!d->sharing)
        return dsp_fail(err, DSP_ERR_DEVICE, "the daemon is not on a GPU");
    if (offer->failure[0]) {
        dsp_error_set(err, DSP_ERR_DEVICE, "the worker cannot offer its GPU: ");
        size_t used = strlen(err->text);
        dsp_text_escape(err->text + used, sizeof err->text - used, offer->failure);
        return DSP_ERR_DEVICE;
    }
    DSP_TRY(attach(d, offer->staging, total, offer->probe, &r->inbox, err));
    DSP_TRY(attach(d, offer->gradient, total, offer->probe, &r->attached_gradient, err));
    r->place = DSP__DATA_PATH__CUDA_IPC;
    r->params = (float *)r->inbox + offset;
    r->gradient = (const float *)r->attached_gradient + offset;
    return DSP_OK;
}

/* Both slices are pinned as one range, since they may share a page. */
static void pin(struct dsp_reach *r, struct dsp_device *d, size_t gradient_bytes)
{
    struct dsp_error why;
    size_t bytes = (size_t)((const char *)r->gradient - (const char *)r->params) + gradient_bytes;
    r->pinned = d->sharing->pin(d, r->params, bytes, &why) == DSP_OK;
    if (!r->pinned)
        dsp_log("copies to and from a worker's memory will be slower: %s", why.text);
}

void dsp_reach_open(struct dsp_reach *r, struct dsp_device *d, const Dsp__Region *offer, size_t total,
                    bool binned, struct dsp_extent slice, struct dsp_error *remark)
{
    if (offer->gpu && !binned && open_on_gpu(r, d, offer->gpu, total, slice.offset, remark) == DSP_OK)
        return;
    dsp_reach_close(r, d);
    if (dsp_mapping_open(&r->mapping, offer, total, binned, slice.offset, remark) != DSP_OK)
        return;
    r->place = DSP__DATA_PATH__SHARED_MEMORY;
    r->params = r->mapping.params;
    r->gradient = r->mapping.gradient;
    if (d->sharing)
        pin(r, d, slice.count * dsp_dtype_size(binned ? DSP_BINNED : DSP_F32));
}

void dsp_reach_close(struct dsp_reach *r, struct dsp_device *d)
{
    if (r->inbox)
        d->sharing->detach(d, r->inbox);
    if (r->attached_gradient)
        d->sharing->detach(d, r->attached_gradient);
    /* The worker may be dead, and a complaint about its memory must not be taken for the next step's. */
    if (r->inbox)
        d->ops->sync(d, &(struct dsp_error){0});
    if (r->pinned)
        d->sharing->unpin(d, r->params);
    dsp_mapping_close(&r->mapping);
    *r = (struct dsp_reach){0};
}
