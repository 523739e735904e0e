#include "worker/lib/vectors.h"

#include "cpu/convert.h"

#define IPC_PAGE ((size_t)2 << 20)    /* A CUDA IPC handle gives away whole pages of this size. */
#define CLEAR_SLICE ((size_t)1 << 22) /* The loop gets a turn between slices. */
#define FOLD_SLICE ((size_t)1 << 12)  /* A slice is cleared while it is still in the cache. */

/* Memory. */

static enum dsp_status allocate_to_share(struct dsp_device *d, size_t count, float **out,
                                         struct dsp_error *err)
{
    return d->ops->alloc(d, dsp_round_up(count * sizeof(float) + sizeof(uint64_t), IPC_PAGE), (void **)out,
                         err);
}

enum dsp_status dsp_vectors_make_staging(struct dsp_vectors *v, struct dsp_error *err)
{
    return v->staging ? DSP_OK : allocate_to_share(v->gpu, v->region.shape.count, &v->staging, err);
}

void dsp_vectors_drop_staging(struct dsp_vectors *v)
{
    v->gpu->ops->release(v->gpu, v->staging);
    v->staging = NULL;
}

/* The staging buffer is taken now, before the caller fills the GPU. If there is no room, the Join will say
 * so. */
static enum dsp_status open_on_gpu(struct dsp_vectors *v, const struct dsp_layout *layout, uint32_t index,
                                   bool share, struct dsp_error *err)
{
    DSP_TRY(dsp_device_open_gpu(index, &v->gpu, err));
    struct dsp_device *d = v->gpu;
    size_t count = layout->count;
    if ((!v->update_on_workers &&
         d->ops->alloc(d, count * sizeof(float), (void **)&v->params, err) != DSP_OK) ||
        (layout->norm_block &&
         d->ops->alloc(d, count * sizeof *v->gpu_bins, (void **)&v->gpu_bins, err) != DSP_OK) ||
        allocate_to_share(d, count, &v->gradient, err) != DSP_OK)
        return dsp_wrap(err, "making room for the parameters and their gradient");
    if (v->update_on_workers)
        v->params = v->gradient;
    if (share && !v->gpu_bins)
        allocate_to_share(d, count, &v->staging, &(struct dsp_error){0});
    return d->ops->sync(d, err);
}

enum dsp_status dsp_vectors_open(struct dsp_vectors *v, const struct dsp_layout *layout, uint32_t gpu,
                                 bool share, struct dsp_error *err)
{
    if (gpu)
        DSP_TRY(open_on_gpu(v, layout, gpu - 1, share, err));
    struct dsp_region_shape shape = {layout->count, layout->norm_block, v->update_on_workers};
    DSP_TRY(dsp_region_create(&v->region, shape, share, err));
    if (!gpu) {
        v->params = v->region.params;
        v->gradient = v->region.gradient;
    }
    return DSP_OK;
}

static void withdraw_gpu(struct dsp_vectors *v)
{
    dsp_vectors_drop_staging(v);
    if (v->pinned)
        v->gpu->sharing->unpin(v->gpu, v->region.base);
    v->pinned = false;
}

enum dsp_status dsp_vectors_register(struct dsp_vectors *v, struct dsp_error *err)
{
    const struct dsp_region *r = &v->region;
    if (v->messages == DSP_UCX_DIRECT && !r->bins && !v->update_on_workers)
        return DSP_OK;
    dsp_progress_leave(v->session->progress);
    enum dsp_status status =
        dsp_ucx_register(v->session->ucx, r->base, dsp_region_size(r->shape), UCS_MEMORY_TYPE_HOST, err);
    dsp_progress_enter(v->session->progress);
    return status;
}

/* RDMA would go on using the old pages under a registration that outlived them. */
enum dsp_status dsp_vectors_renew(struct dsp_vectors *v, struct dsp_error *err)
{
    dsp_ucx_deregister(v->session->ucx, v->region.base);
    if (v->gpu)
        withdraw_gpu(v);
    return dsp_region_renew(&v->region, err);
}

void dsp_vectors_close(struct dsp_vectors *v)
{
    struct dsp_device *d = v->gpu;
    if (d) {
        withdraw_gpu(v);
        d->ops->release(d, v->gpu_bins);
        d->ops->release(d, v->gradient);
        if (v->params != v->gradient)
            d->ops->release(d, v->params);
        d->ops->close(d);
    }
    dsp_region_destroy(&v->region);
}

enum dsp_status dsp_vectors_reopen(struct dsp_vectors *v, const struct dsp_layout *layout, bool share,
                                   struct dsp_error *err)
{
    struct dsp_session *s = v->session;
    uint32_t gpu = v->gpu ? v->gpu->gpu : 0;
    dsp_ucx_deregister(s->ucx, v->region.base);
    if (v->messages == DSP_UCX_DIRECT)
        dsp_ucx_deregister(s->ucx, v->gradient);
    s->progress->gpu = NULL;
    dsp_progress_leave(s->progress);
    dsp_vectors_close(v);
    *v = (struct dsp_vectors){s, v->update_on_workers, .openings = v->openings + 1};
    enum dsp_status status = dsp_vectors_open(v, layout, gpu, share, err);
    dsp_progress_enter(s->progress);
    s->progress->gpu = dsp_ucx_supports_cuda(s->ucx) ? v->gpu : NULL;
    return status;
}

/* Copies. */

static void sync_gpu(struct dsp_vectors *v)
{
    struct dsp_error err;
    if (v->gpu->ops->sync(v->gpu, &err) != DSP_OK)
        dsp_session_end(v->session, &err);
}

void dsp_vectors_export_parameters(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent)
{
    struct dsp_device *d = v->gpu;
    if (!d)
        return;
    size_t at = extent.offset, bytes = extent.count * sizeof(float);
    if (path == DSP__DATA_PATH__CUDA_IPC)
        d->ops->copy(d, v->staging + at, v->params + at, bytes);
    else
        d->ops->download(d, v->region.params + at, v->params + at, bytes);
    sync_gpu(v);
}

void dsp_vectors_export_gradient(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent)
{
    struct dsp_device *d = v->gpu;
    if (!d || path == DSP__DATA_PATH__CUDA_IPC)
        return;
    size_t at = extent.offset;
    if (v->gpu_bins)
        d->ops->download(d, v->region.bins + at, v->gpu_bins + at, extent.count * sizeof *v->gpu_bins);
    else
        d->ops->download(d, v->region.gradient + at, v->gradient + at, extent.count * sizeof(float));
    sync_gpu(v);
}

void dsp_vectors_import_parameters(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent)
{
    struct dsp_device *d = v->gpu;
    if (!d)
        return;
    size_t at = extent.offset, bytes = extent.count * sizeof(float);
    if (path == DSP__DATA_PATH__CUDA_IPC)
        d->ops->copy(d, v->params + at, v->staging + at, bytes);
    else
        d->ops->upload(d, v->params + at, v->region.params + at, bytes);
    sync_gpu(v);
}

/* Measuring, clearing and folding. With no inputs, the device's `reduce` serves to take a norm, or as a
 * memset. */

double dsp_vectors_squared_norm(struct dsp_vectors *v)
{
    if (v->region.bins)
        return dsp_squared_norm(v->region.bins, DSP_BINNED, v->region.shape.count);
    if (!v->gpu)
        return dsp_squared_norm(v->gradient, DSP_F32, v->region.shape.count);
    double squared_norm = 0;
    v->gpu->ops->reduce(v->gpu, &(struct dsp_reduce){v->gradient, v->region.shape.count, .accumulate = true,
                                                     .squared_norm = &squared_norm});
    sync_gpu(v);
    return squared_norm;
}

static void clear_on_gpu(struct dsp_vectors *v)
{
    v->gpu->ops->reduce(v->gpu,
                        &(struct dsp_reduce){v->gradient, v->region.shape.count, .accumulate = false});
    sync_gpu(v);
}

void dsp_vectors_clear_gradient(struct dsp_vectors *v)
{
    if (v->gpu) {
        clear_on_gpu(v);
        return;
    }
    for (size_t at = 0; at < v->region.shape.count; at += CLEAR_SLICE) {
        size_t count = DSP_MIN(CLEAR_SLICE, v->region.shape.count - at);
        if (v->region.shape.count > CLEAR_SLICE)
            dsp_clear(v->gradient + at, count);
        else /* The next backward pass may find a small gradient in the cache. */
            memset(v->gradient + at, 0, count * sizeof(float));
        dsp_progress_turn(v->session->progress);
    }
}

void dsp_vectors_fold_gradient(struct dsp_vectors *v, bool accumulate)
{
    if (v->gpu) {
        struct dsp_part gradient = {v->gradient, DSP_F32, 1};
        v->gpu->ops->merge(v->gpu, &(struct dsp_merge){v->gpu_bins, v->region.shape.count, accumulate,
                                                       &gradient, .part_count = 1});
        clear_on_gpu(v);
        return;
    }
    for (size_t at = 0; at < v->region.shape.count; at += FOLD_SLICE) {
        size_t count = DSP_MIN(FOLD_SLICE, v->region.shape.count - at);
        dsp_fold(v->region.bins + at, accumulate, v->gradient + at, count);
        memset(v->gradient + at, 0, count * sizeof(float));
    }
}
