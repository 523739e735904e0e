#include "server/shard/store.h"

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
    if (status != DSP_OK)
        return dsp_wrap(
            err, "the daemon needs %u bytes for each of %zu parameters; more --shards would share them",
            4 * (1 + !shape.sum_only + shape.moments + shape.averaged) + (shape.norm_block ? 16 : 0),
            shape.count);
    return DSP_OK;
}

void dsp_store_close(struct dsp_store *s)
{
    if (!s->device)
        return;
    s->device->ops->release(s->device, s->sum);
    s->device->ops->release(s->device, s->bins);
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        if (s->vectors[v] != s->sum)
            s->device->ops->release(s->device, s->vectors[v]);
    *s = (struct dsp_store){0};
}

enum dsp_status dsp_store_put(struct dsp_store *s, enum dsp_vector vector, struct dsp_extent extent,
                              const float *values, struct dsp_error *err)
{
    s->device->ops->upload(s->device, s->vectors[vector] + extent.offset, values,
                           extent.count * sizeof(float));
    return s->device->ops->sync(s->device, err);
}

enum dsp_status dsp_store_get(struct dsp_store *s, enum dsp_vector vector, struct dsp_extent extent,
                              float *values, struct dsp_error *err)
{
    s->device->ops->download(s->device, values, s->vectors[vector] + extent.offset,
                             extent.count * sizeof(float));
    return s->device->ops->sync(s->device, err);
}

enum dsp_status dsp_store_init_parameters(struct dsp_store *s, struct dsp_extent extent, const float *values,
                                          bool on_device, struct dsp_error *err)
{
    struct dsp_device *d = s->device;
    float *params = s->vectors[DSP_VECTOR_PARAMETERS] + extent.offset;
    size_t bytes = extent.count * sizeof(float);
    (on_device ? d->ops->copy : d->ops->upload)(d, params, values, bytes);
    if (s->vectors[DSP_VECTOR_AVERAGE])
        d->ops->copy(d, s->vectors[DSP_VECTOR_AVERAGE] + extent.offset, params, bytes);
    return d->ops->sync(d, err);
}

enum dsp_status dsp_store_read(struct dsp_store *s, struct dsp_extent extent, enum dsp_dtype type,
                               bool widened, void *values, struct dsp_error *err)
{
    float *params = s->vectors[DSP_VECTOR_PARAMETERS] + extent.offset;
    if (widened) { /* That is the copy made by an update which changes nothing. */
        struct dsp_update no_change = {
            .params = params,
            .spans = &(struct dsp_span){.count = extent.count, .rule.kind = DSP_RULE_KEEP},
            .span_count = 1,
            .copies = (float *[]){values},
            .copy_count = 1,
            .copy_type = type,
        };
        s->device->ops->update(s->device, &no_change);
    } else {
        s->device->ops->download_as(s->device, values, type, params, extent.count, 1);
    }
    return s->device->ops->sync(s->device, err);
}

static void reduce_norm_blocks(const struct dsp_store *s, double *squared_norms)
{
    for (size_t at = 0; at < s->shape.count; at += s->shape.norm_block) {
        struct dsp_reduce block = {s->sum + at, DSP_MIN(s->shape.norm_block, s->shape.count - at),
                                   .accumulate = true, .squared_norm = squared_norms++};
        s->device->ops->reduce(s->device, &block);
    }
}

enum dsp_status dsp_store_add(struct dsp_store *s, struct dsp_extent extent, bool accumulate,
                              const struct dsp_part *parts, size_t part_count, double *squared_norms,
                              struct dsp_error *err)
{
    struct dsp_device *d = s->device;
    float *sum = s->sum + extent.offset;
    if (s->bins)
        d->ops->merge(d, &(struct dsp_merge){s->bins + extent.offset, extent.count, accumulate, parts,
                                             part_count, squared_norms ? sum : NULL});
    else
        d->ops->reduce(d,
                       &(struct dsp_reduce){sum, extent.count, accumulate, parts, part_count, squared_norms});
    if (s->bins && squared_norms)
        reduce_norm_blocks(s, squared_norms);
    return d->ops->sync(d, err);
}

/* Taken together, the rounding of a span's norms could depend on the spans before it. */
static void lamb_norms_apart(struct dsp_device *d, struct dsp_update update, struct dsp_norms *norms)
{
    size_t count = update.span_count;
    update.span_count = 1;
    for (size_t i = 0; i < count; i++, update.spans++)
        d->ops->lamb_norms(d, &update, &norms[i]);
}

enum dsp_status dsp_store_update(struct dsp_store *s, struct dsp_update update, struct dsp_norms *norms,
                                 struct dsp_error *err)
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
    return s->device->ops->sync(s->device, err);
}

enum dsp_status dsp_store_digest(struct dsp_store *s, size_t offset, uint64_t *digest, struct dsp_error *err)
{
    DSP_AUTOFREE uint32_t *bits = dsp_alloc(DSP_CHUNK_ELEMENTS, sizeof *bits);
    uint64_t total = 0;
    for (size_t chunk = 0; chunk < dsp_chunk_count(s->shape.count, DSP_F32); chunk++) {
        struct dsp_extent extent = dsp_chunk_extent(s->shape.count, DSP_F32, chunk);
        DSP_TRY(dsp_store_get(s, DSP_VECTOR_PARAMETERS, extent, (float *)bits, err));
        for (size_t i = 0; i < extent.count; i++)
            total += dsp_mix((uint64_t)(offset + extent.offset + i) << 32 | bits[i]);
    }
    *digest = total;
    return DSP_OK;
}
