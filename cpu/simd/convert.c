/* Changing a vector's element type, or clearing it. */
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

#include "common/binned.h"

#define MERGE_BLOCK 512 /* Its bins stay in the first-level cache while each part is added. */

static void narrow(void *to, enum dsp_dtype type, const float *from, size_t count, float scale)
{
    for (size_t i = 0; i < count; i += DSP_LANES) {
        vec x = scale * vec_load(from + i, count - i);
        if (type == DSP_F32)
            vec_store((float *)to + i, count - i, x);
        else
            vec_store_halves((uint16_t *)to + i, count - i, vec_narrow(x, type));
    }
}

static void widen(float *to, const void *from, enum dsp_dtype type, size_t count)
{
    for (size_t i = 0; i < count; i += DSP_LANES)
        vec_store(to + i, count - i, vec_load_as(type, from, i, count - i));
}

static void add_floats(struct dsp_binned *restrict bins, const float *restrict part, size_t count)
{
    for (size_t i = 0; i < count; i++)
        bins[i] = dsp_binned_add(bins[i], dsp_binned_of(part[i]));
}

static void add_bins(struct dsp_binned *restrict bins, const struct dsp_binned *restrict part, size_t count)
{
    for (size_t i = 0; i < count; i++)
        bins[i] = dsp_binned_add(bins[i], part[i]);
}

static void merge(const struct dsp_merge *args, struct dsp_range elements)
{
    for (size_t at = elements.begin; at < elements.end; at += MERGE_BLOCK) {
        size_t count = DSP_MIN(MERGE_BLOCK, elements.end - at);
        struct dsp_binned *bins = args->bins + at;
        if (!args->accumulate)
            memset(bins, 0, count * sizeof *bins);
        for (size_t i = 0; i < args->part_count; i++) {
            const struct dsp_part *p = &args->parts[i];
            if (p->type == DSP_BINNED)
                add_bins(bins, (const struct dsp_binned *)p->values + at, count);
            else
                add_floats(bins, (const float *)p->values + at, count);
        }
        for (size_t i = 0; args->sum && i < count; i++)
            args->sum[at + i] = dsp_binned_value(bins[i]);
    }
}

static void clear(float *values, size_t count)
{
    size_t i = 0;
    for (; i < count && (uintptr_t)(values + i) % sizeof(vec) != 0; i++)
        values[i] = 0;
    for (; i + DSP_LANES <= count; i += DSP_LANES)
        vec_store_non_temporal((vec *)(values + i), vec_all(0));
    for (; i < count; i++)
        values[i] = 0;
    vec_store_fence();
}

const struct dsp_convert_kernels DSP_AT_LEVEL(dsp_convert_kernels) = {
    .narrow = narrow, .widen = widen, .merge = merge, .clear = clear};
