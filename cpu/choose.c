/* Which SIMD levels this processor runs. */

#include "cpu/simd/kernels.h"

enum dsp_status dsp_simd_choose(const char *name, const struct dsp_simd **out, struct dsp_error *err)
{
    const struct dsp_simd *avx2 = NULL, *avx512 = NULL;
#ifdef __x86_64__
    /* Older compilers cannot ask about F16C, which every processor with these two has. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        avx2 = &dsp_simd_avx2;
    if (avx2 && __builtin_cpu_supports("avx512f"))
        avx512 = &dsp_simd_avx512;
#endif

    const struct dsp_simd *widest = avx512 ? avx512 : avx2 ? avx2 : &dsp_simd_portable, *level;
    if (!name || !*name)
        level = widest;
    else if (strcmp(name, "portable") == 0)
        level = &dsp_simd_portable;
    else if (strcmp(name, "avx2") == 0)
        level = avx2;
    else if (strcmp(name, "avx512") == 0)
        level = avx512;
    else
        return dsp_fail(err, DSP_ERR_INPUT, "DSPARAM_SIMD takes portable, avx2 or avx512, not '%s'", name);

    if (!level)
        return dsp_fail(err, DSP_ERR_DEVICE,
                        "DSPARAM_SIMD asks for %s, but this processor goes no further than %s", name,
                        widest->name);
    *out = level;
    return DSP_OK;
}
