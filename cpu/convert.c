#include "cpu/convert.h"

#include "cpu/simd/kernels.h"

#define DSP_INLINE static inline
#include "common/binned.h"

/* Named one by one, since a level's whole table would link every kernel into libdsparam. */
extern const struct dsp_convert_kernels dsp_convert_kernels_portable, dsp_convert_kernels_avx2;

/* Converting is bound by memory, so AVX-512 has nothing to add. */
static const struct dsp_convert_kernels *kernels(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &dsp_convert_kernels_avx2;
#endif
    return &dsp_convert_kernels_portable;
}

void dsp_narrow(void *to, enum dsp_dtype type, const float *from, size_t count, float scale)
{
    kernels()->narrow(to, type, from, count, scale);
}

void dsp_widen(float *to, const void *from, enum dsp_dtype type, size_t count)
{
    kernels()->widen(to, from, type, count);
}

void dsp_fold(struct dsp_binned *bins, bool accumulate, const float *from, size_t count)
{
    struct dsp_merge merge = {bins, count, accumulate, &(struct dsp_part){from, DSP_F32, 1}, .part_count = 1};
    kernels()->merge(&merge, (struct dsp_range){0, count});
}

void dsp_clear(float *values, size_t count)
{
    kernels()->clear(values, count);
}

bool dsp_is_finite(const void *values, enum dsp_dtype type, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!isfinite(type == DSP_BINNED ? dsp_binned_value(((const struct dsp_binned *)values)[i])
                                         : ((const float *)values)[i]))
            return false;
    return true;
}
