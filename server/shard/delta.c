#include "server/shard/delta.h"

#include "cpu/quantize.h"

#define CHUNK_SLACK 4 /* A chunk that ends inside a block takes a scale and half a byte more. */

static size_t offset_of(enum dsp_dtype type, size_t chunk, struct dsp_stretch at)
{
    return dsp_dtype_bytes(type, at.in_slice) + chunk * CHUNK_SLACK;
}

enum dsp_status dsp_delta_update(struct dsp_store *s, struct dsp_update update, enum dsp_dtype type,
                                 size_t chunk, struct dsp_stretch at, struct dsp_error *err)
{
    DSP_AUTOFREE float *params = dsp_alloc(3 * at.count, sizeof *params);
    float *exact = params + at.count, *lost = exact + at.count;
    dsp_store_get(s, DSP_VECTOR_PARAMETERS, at, params);
    dsp_store_update(s, update, NULL);
    dsp_store_get(s, DSP_VECTOR_PARAMETERS, at, exact);
    dsp_store_get(s, DSP_VECTOR_MOMENT2, at, lost);
    DSP_TRY(s->device->ops->sync(s->device, err));

    for (size_t i = 0; i < at.count; i++)
        lost[i] += exact[i] - params[i];
    size_t offset = offset_of(type, chunk, at);
    s->delta = dsp_reserve(s->delta, &s->delta_capacity, offset + dsp_dtype_bytes(type, at.count), 1);
    dsp_quantize(s->delta + offset, type, lost, at.count);
    dsp_dequantize(params, true, s->delta + offset, type, at.count);

    dsp_store_put(s, DSP_VECTOR_PARAMETERS, at, params);
    dsp_store_put(s, DSP_VECTOR_MOMENT2, at, lost);
    return s->device->ops->sync(s->device, err);
}

void dsp_delta_read(const struct dsp_store *s, enum dsp_dtype type, size_t chunk, struct dsp_stretch at,
                    void *to)
{
    memcpy(to, s->delta + offset_of(type, chunk, at), dsp_dtype_bytes(type, at.count));
}
