#include "server/shard/store.h"

#include "common/device_copies.h"
#include "common/random.h"

bool dsp_store_has(struct dsp_store_shape shape, enum dsp_vector vector)
{
    return vector == DSP_VECTOR_AVERAGE ? shape.averaged
                                        : vector <= DSP_MIN(shape.moments, DSP_VECTOR_MOMENT2);
}

enum dsp_status dsp_store_open(struct dsp_store *s, struct dsp_device *device, struct dsp_store_shape shape,
                               struct dsp_error *err)
{
    *s = (struct dsp_store){.device = device, .shape = shape};
    enum dsp_status status = device->ops->alloc(device, shape.count * sizeof(float), (void **)&s->sum, err);
    if (shape.sum_only)
        s->vectors[DSP_VECTOR_PARAMETERS] = s->sum;
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT && status == DSP_OK; v++)
        if (dsp_store_has(shape, v) && !s->vectors[v])
            status = device->ops->alloc(device, shape.count * sizeof(float), (void **)&s->vectors[v], err);
    if (status == DSP_OK && shape.norm_block)
        status = device->ops->alloc(device, shape.count * sizeof *s->bins, (void **)&s->bins, err);
    if (status == DSP_OK)
        status = device->ops->alloc(device, DSP_CHUNK_BYTES, &s->scratch, err);
    if (status != DSP_OK)
        return dsp_wrap(err,
                        "the daemon needs %u bytes for each of %zu parameters; more --shards would share "
                        "them among more devices, and dsrun --daemon-device cpu would keep them off the GPUs",
                        4 * (1 + !shape.sum_only + shape.moments + shape.averaged) +
                            (shape.norm_block ? 16 : 0),
                        shape.count);
    return DSP_OK;
}

void dsp_store_close(struct dsp_store *s)
{
    if (!s->device)
        return;
    s->device->ops->release(s->device, s->sum);
    s->device->ops->release(s->device, s->bins);
    s->device->ops->release(s->device, s->scratch);
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        if (s->vectors[v] != s->sum)
            s->device->ops->release(s->device, s->vectors[v]);
    free(s->delta);
    *s = (struct dsp_store){0};
}

static float *start_of(const struct dsp_store *s, enum dsp_vector vector, struct dsp_stretch at)
{
    return (vector == DSP_VECTOR_SUM ? s->sum : s->vectors[vector]) + at.in_slice;
}

void dsp_store_put(struct dsp_store *s, enum dsp_vector vector, struct dsp_stretch at, const float *values)
{
    s->device->ops->upload(s->device, start_of(s, vector, at), values, at.count * sizeof(float));
}

void dsp_store_get(struct dsp_store *s, enum dsp_vector vector, struct dsp_stretch at, float *values)
{
    s->device->ops->download(s->device, values, start_of(s, vector, at), at.count * sizeof(float));
}

void dsp_store_init_parameters(struct dsp_store *s, struct dsp_stretch at, const float *values,
                               bool on_device)
{
    struct dsp_device *d = s->device;
    float *params = s->vectors[DSP_VECTOR_PARAMETERS] + at.in_slice;
    size_t bytes = at.count * sizeof(float);
    (on_device ? d->ops->copy : d->ops->upload)(d, params, values, bytes);
    if (s->vectors[DSP_VECTOR_AVERAGE])
        d->ops->copy(d, s->vectors[DSP_VECTOR_AVERAGE] + at.in_slice, params, bytes);
}

void dsp_store_read(struct dsp_store *s, struct dsp_stretch at, enum dsp_dtype type, bool widened,
                    void *values)
{
    float *params = s->vectors[DSP_VECTOR_PARAMETERS] + at.in_slice;
    if (widened)
        dsp_device_broadcast(s->device, (float *[]){values}, 1, type, params, at.count);
    else
        s->device->ops->download_as(s->device, values, type, params, at.count, 1);
}

static void reduce_norm_blocks(const struct dsp_store *s, struct dsp_stretch stripe, double *squared_norms)
{
    for (size_t at = 0; at < stripe.count; at += s->shape.norm_block) {
        struct dsp_reduce block = {s->sum + stripe.in_slice + at,
                                   DSP_MIN(s->shape.norm_block, stripe.count - at), .accumulate = true,
                                   .squared_norm = squared_norms++};
        s->device->ops->reduce(s->device, &block);
    }
}

void dsp_store_add(struct dsp_store *s, struct dsp_stretch at, bool accumulate, const struct dsp_part *parts,
                   size_t part_count, double *squared_norms)
{
    struct dsp_device *d = s->device;
    float *sum = s->sum + at.in_slice;
    if (s->bins)
        d->ops->merge(d, &(struct dsp_merge){s->bins + at.in_slice, at.count, accumulate, parts, part_count,
                                             squared_norms ? sum : NULL});
    else
        d->ops->reduce(d, &(struct dsp_reduce){sum, at.count, accumulate, parts, part_count, squared_norms});
    if (s->bins && squared_norms)
        reduce_norm_blocks(s, at, squared_norms);
}

/* Taken together, the rounding of a span's norms could depend on the spans before it. */
static void lamb_norms_apart(struct dsp_device *d, struct dsp_update update, struct dsp_norms *norms)
{
    size_t count = update.span_count;
    update.span_count = 1;
    for (size_t i = 0; i < count; i++, update.spans++)
        d->ops->lamb_norms(d, &update, &norms[i]);
}

void dsp_store_update(struct dsp_store *s, struct dsp_update update, struct dsp_norms *norms)
{
    update.params = s->vectors[DSP_VECTOR_PARAMETERS];
    update.moment1 = s->vectors[DSP_VECTOR_MOMENT1];
    update.moment2 = s->vectors[DSP_VECTOR_MOMENT2];
    update.average = update.average_gain > 0 ? s->vectors[DSP_VECTOR_AVERAGE] : NULL;
    update.sum = s->sum;
    if (norms && s->shape.norm_block)
        lamb_norms_apart(s->device, update, norms);
    else if (norms)
        s->device->ops->lamb_norms(s->device, &update, norms);
    else
        s->device->ops->update(s->device, &update);
}

enum dsp_status dsp_store_digest(struct dsp_store *s, const struct dsp_slice *slice, uint64_t *digest,
                                 struct dsp_error *err)
{
    DSP_AUTOFREE uint32_t *bits = dsp_alloc(DSP_CHUNK_ELEMENTS, sizeof *bits);
    uint64_t total = 0;
    for (size_t chunk = 0; chunk < dsp_slice_chunks(slice, DSP_F32); chunk++) {
        struct dsp_stretch at = dsp_slice_chunk(slice, DSP_F32, chunk);
        dsp_store_get(s, DSP_VECTOR_PARAMETERS, at, (float *)bits);
        DSP_TRY(s->device->ops->sync(s->device, err));
        for (size_t i = 0; i < at.count; i++)
            total += dsp_mix((uint64_t)(at.in_vector + i) << 32 | bits[i]);
    }
    *digest = total;
    return DSP_OK;
}
