#include "worker/lib/vectors.h"

#include "cpu/convert.h"

#define CLEAR_SLICE ((size_t)1 << 22) /* The loop gets a turn between slices. */
#define FOLD_SLICE ((size_t)1 << 12)  /* A slice is cleared while it is still in the cache. */

/* Memory. */

static enum dsp_status allocate_on_gpu(struct dsp_vectors *v, struct dsp_region_shape shape,
                                       struct dsp_error *err)
{
    struct dsp_device *d = v->gpu;
    size_t bytes = shape.count * sizeof(float);
    DSP_TRY(d->sharing->create(d, bytes + DSP_PROBE_TAIL_BYTES, &v->shared_params, err));
    if (shape.binned || !v->update_on_workers)
        DSP_TRY(
            d->sharing->create(d, dsp_region_sums_size(shape) + DSP_PROBE_TAIL_BYTES, &v->shared_sums, err));
    v->params = v->shared_params.memory;
    v->bins = shape.binned ? v->shared_sums.memory : NULL;
    if (shape.binned && !v->update_on_workers)
        return d->ops->alloc(d, bytes, (void **)&v->gradient, err);
    v->gradient = v->update_on_workers ? v->params : v->shared_sums.memory;
    return DSP_OK;
}

enum dsp_status dsp_vectors_open(struct dsp_vectors *v, const struct dsp_layout *layout, uint32_t gpu,
                                 bool share, struct dsp_error *err)
{
    struct dsp_region_shape shape = {layout->count, layout->norm_block, v->update_on_workers};
    DSP_TRY(dsp_region_create(&v->region, shape, share, gpu > 0, err));
    if (!gpu) {
        v->params = v->region.params;
        v->gradient = v->region.gradient;
        v->bins = v->region.bins;
        return DSP_OK;
    }
    DSP_TRY(dsp_device_open_gpu(gpu - 1, &v->gpu, err));
    if (allocate_on_gpu(v, shape, err) != DSP_OK)
        return dsp_wrap(err, "making room for the parameters and their gradient");
    return v->gpu->ops->sync(v->gpu, err);
}

void dsp_vectors_disown(const struct dsp_vectors *v)
{
    if (v->shared_params.memory)
        close(v->shared_params.fd);
    if (v->shared_sums.memory)
        close(v->shared_sums.fd);
}

void dsp_vectors_stop_lending(struct dsp_vectors *v)
{
    dsp_lender_close(v->lender);
    v->lender = NULL;
}

enum dsp_status dsp_vectors_use_region(struct dsp_vectors *v, struct dsp_error *err)
{
    if (!v->gpu || v->region_use != DSP_REGION_UNUSED)
        return DSP_OK;
    struct dsp_error why;
    dsp_progress_leave(v->session->progress);
    enum dsp_status status = dsp_region_commit(&v->region, err);
    bool pinned = status == DSP_OK && v->gpu->sharing->pin(v->gpu, v->region.base,
                                                           dsp_region_size(v->region.shape), &why) == DSP_OK;
    dsp_progress_enter(v->session->progress);
    DSP_TRY(status);
    v->region_use = pinned ? DSP_REGION_PINNED : DSP_REGION_COMMITTED;
    if (!pinned) {
        dsp_error_prefix(&why, "copies to and from the GPU will be slower");
        dsp_session_log(v->session, why.text);
    }
    return DSP_OK;
}

static void give_up_region(struct dsp_vectors *v)
{
    if (v->region_use == DSP_REGION_PINNED)
        v->gpu->sharing->unpin(v->gpu, v->region.base);
    v->region_use = DSP_REGION_UNUSED;
}

enum dsp_status dsp_vectors_register(struct dsp_vectors *v, struct dsp_error *err)
{
    const struct dsp_region *r = &v->region;
    if (v->gpu && !r->shape.has_window)
        return DSP_OK;
    dsp_progress_leave(v->session->progress);
    enum dsp_status status =
        dsp_ucx_register(v->session->ucx, r->base, v->gpu ? DSP_PIECE_SIZE : dsp_region_size(r->shape),
                         UCS_MEMORY_TYPE_HOST, err);
    dsp_progress_enter(v->session->progress);
    return status;
}

/* RDMA would go on using the old pages under a registration that outlived them. */
static void deregister(struct dsp_vectors *v)
{
    dsp_ucx_deregister(v->session->ucx, v->region.base);
    dsp_ucx_deregister(v->session->ucx, v->params);
    dsp_ucx_deregister(v->session->ucx, v->gradient);
    v->messages = DSP_UCX_UNTRIED;
}

enum dsp_status dsp_vectors_renew(struct dsp_vectors *v, struct dsp_error *err)
{
    deregister(v);
    give_up_region(v);
    if (v->gpu &&
        v->gpu->sharing->renew(v->gpu, &v->shared_params, v->session->job->reconnect_s, err) != DSP_OK)
        return dsp_wrap(err, "moving the parameters out of a lost daemon's reach");
    return dsp_region_renew(&v->region, err);
}

void dsp_vectors_close(struct dsp_vectors *v)
{
    struct dsp_device *d = v->gpu;
    DSP_ASSERT(!v->lender);
    if (d) {
        give_up_region(v);
        if (v->bins && !v->update_on_workers)
            d->ops->release(d, v->gradient);
        d->sharing->destroy(d, &v->shared_params);
        d->sharing->destroy(d, &v->shared_sums);
        d->ops->close(d);
    }
    dsp_region_destroy(&v->region);
}

enum dsp_status dsp_vectors_reopen(struct dsp_vectors *v, const struct dsp_layout *layout, bool share,
                                   struct dsp_error *err)
{
    struct dsp_session *s = v->session;
    uint32_t gpu = v->gpu ? v->gpu->gpu : 0;
    deregister(v);
    dsp_vectors_stop_lending(v);
    s->progress->gpu = NULL;
    dsp_progress_leave(s->progress);
    dsp_vectors_close(v);
    *v = (struct dsp_vectors){s, v->update_on_workers, .openings = v->openings + 1, .not_lent = v->not_lent};
    enum dsp_status status = dsp_vectors_open(v, layout, gpu, share, err);
    dsp_progress_enter(s->progress);
    s->progress->gpu = dsp_ucx_supports_cuda(s->ucx) ? v->gpu : NULL;
    return status;
}

/* Copies. */

void dsp_vectors_sync(struct dsp_vectors *v)
{
    struct dsp_error err;
    if (v->gpu && v->gpu->ops->sync(v->gpu, &err) != DSP_OK)
        dsp_session_end(v->session, &err);
}

void dsp_vectors_export(struct dsp_vectors *v, bool parameters, const struct dsp_slice *slice,
                        struct dsp_extent extent)
{
    if (!v->gpu)
        return;
    const struct dsp_region *r = &v->region;
    char *to = parameters ? (char *)r->params : v->bins ? (char *)r->bins : (char *)r->gradient;
    const char *from = parameters ? (char *)v->params : v->bins ? (char *)v->bins : (char *)v->gradient;
    size_t size = dsp_dtype_size(v->bins && !parameters ? DSP_BINNED : DSP_F32);
    DSP_EACH_STRIPE(stripe, slice) {
        size_t first = DSP_MAX(stripe.in_vector, extent.offset);
        size_t end = DSP_MIN(stripe.in_vector + stripe.count, extent.offset + extent.count);
        if (first < end)
            v->gpu->ops->download(v->gpu, to + first * size, from + first * size, (end - first) * size);
    }
    dsp_vectors_sync(v);
}

void dsp_vectors_import(struct dsp_vectors *v, const struct dsp_slice *slice)
{
    if (!v->gpu)
        return;
    DSP_EACH_STRIPE(stripe, slice)
        v->gpu->ops->upload(v->gpu, v->params + stripe.in_vector, v->region.params + stripe.in_vector,
                            stripe.count * sizeof(float));
    dsp_vectors_sync(v);
}

/* Measuring, clearing and folding. With no inputs, the device's `reduce` serves to take a norm, or as a
 * memset. */

static void clear_on_gpu(struct dsp_vectors *v)
{
    v->gpu->ops->reduce(v->gpu,
                        &(struct dsp_reduce){v->gradient, v->region.shape.count, .accumulate = false});
    dsp_vectors_sync(v);
}

/* A reproducible job's gradient is clear between micro-batches, so the bins' values can pass through it. */
double dsp_vectors_squared_norm(struct dsp_vectors *v)
{
    struct dsp_device *d = v->gpu;
    size_t count = v->region.shape.count;
    if (!d)
        return v->bins ? dsp_squared_norm(v->bins, DSP_BINNED, count)
                       : dsp_squared_norm(v->gradient, DSP_F32, count);
    double squared_norm = 0;
    if (v->bins)
        d->ops->merge(d, &(struct dsp_merge){v->bins, count, .accumulate = true, .sum = v->gradient});
    d->ops->reduce(
        d, &(struct dsp_reduce){v->gradient, count, .accumulate = true, .squared_norm = &squared_norm});
    if (v->bins)
        clear_on_gpu(v);
    dsp_vectors_sync(v);
    return squared_norm;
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
        v->gpu->ops->merge(v->gpu, &(struct dsp_merge){v->bins, v->region.shape.count, accumulate, &gradient,
                                                       .part_count = 1});
        clear_on_gpu(v);
        return;
    }
    for (size_t at = 0; at < v->region.shape.count; at += FOLD_SLICE) {
        size_t count = DSP_MIN(FOLD_SLICE, v->region.shape.count - at);
        dsp_fold(v->bins + at, accumulate, v->gradient + at, count);
        memset(v->gradient + at, 0, count * sizeof(float));
    }
}
