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

/* Several sums side by side keep the processor busy, and compilers vectorise them. */
static double squared_norm_of_floats(const float *values, size_t count)
{
    double sums[8] = {0}, total = 0;
    size_t at = 0;
    for (; at + DSP_COUNT_OF(sums) <= count; at += DSP_COUNT_OF(sums))
        for (size_t i = 0; i < DSP_COUNT_OF(sums); i++)
            sums[i] += (double)values[at + i] * values[at + i];
    for (; at < count; at++)
        total += (double)values[at] * values[at];
    for (size_t i = 0; i < DSP_COUNT_OF(sums); i++)
        total += sums[i];
    return total;
}

double dsp_squared_norm(const void *values, enum dsp_dtype type, size_t count)
{
    if (type == DSP_F32)
        return squared_norm_of_floats(values, count);
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        double value = dsp_binned_value(((const struct dsp_binned *)values)[i]);
        total += value * value;
    }
    return total;
}
