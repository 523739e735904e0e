/* The vector that every kernel is written over: the compiler's own vector types, which have the arithmetic
 * operators, and the few things that those lack.
 *
 * The build compiles this directory once per SIMD level, with DSP_LEVEL naming it and DSP_LANES floats in a
 * vector. It never lets the compiler fuse a * b + c, so code without vec_fma() gives the same bits at every
 * level. */
#pragma once

#include "common/device.h"

#define DSP_INLINE static inline __attribute__((always_inline))

/* Keeps the levels' external names apart: DSP_AT_LEVEL(table) is table_avx2. */
#define DSP_AT_LEVEL(name) DSP_JOIN(name, DSP_LEVEL)
#define DSP_JOIN(name, level) DSP_JOIN_EXPANDED(name, level)
#define DSP_JOIN_EXPANDED(name, level) name##_##level

typedef float vec __attribute__((vector_size(4 * DSP_LANES)));
typedef float vec_unaligned __attribute__((vector_size(4 * DSP_LANES), aligned(4)));
typedef int32_t vec_mask __attribute__((vector_size(4 * DSP_LANES))); /* What a comparison gives. */
typedef uint32_t vec_bits __attribute__((vector_size(4 * DSP_LANES)));
typedef uint16_t vec_halves __attribute__((vector_size(2 * DSP_LANES), aligned(2)));

#if DSP_LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#define X86(name) _mm512_##name
typedef __m256i x86_halves;
#elif DSP_LANES == 8 && defined(__AVX2__)
#include <immintrin.h>
#define X86(name) _mm256_##name
typedef __m128i x86_halves;
#endif

/* Loads and stores take the number of elements `left` in the array and stay within them, so that one loop
 * serves an array's body and its tail. Lanes past the end load as 0. */
DSP_INLINE vec vec_load(const float *from, size_t left)
{
    if (__builtin_expect(left >= DSP_LANES, true))
        return *(const vec_unaligned *)from;
    vec tail = {0};
    memcpy(&tail, from, left * sizeof *from);
    return tail;
}

DSP_INLINE vec_halves vec_load_halves(const uint16_t *from, size_t left)
{
    if (__builtin_expect(left >= DSP_LANES, true))
        return *(const vec_halves *)from;
    vec_halves tail = {0};
    memcpy(&tail, from, left * sizeof *from);
    return tail;
}

DSP_INLINE void vec_store(float *to, size_t left, vec x)
{
    if (__builtin_expect(left >= DSP_LANES, true)) {
        *(vec_unaligned *)to = x;
    } else {
        vec tail = x; /* Taking the address of x would keep it out of a register on the common path too. */
        memcpy(to, &tail, left * sizeof *to);
    }
}

DSP_INLINE void vec_store_halves(uint16_t *to, size_t left, vec_halves halves)
{
    if (__builtin_expect(left >= DSP_LANES, true)) {
        *(vec_halves *)to = halves;
    } else {
        vec_halves tail = halves;
        memcpy(to, &tail, left * sizeof *to);
    }
}

DSP_INLINE vec vec_all(float x)
{
    return x - (vec){0};
}

DSP_INLINE vec vec_select(vec_mask mask, vec yes, vec no)
{
    return (vec)(((vec_mask)yes & mask) | ((vec_mask)no & ~mask));
}

DSP_INLINE vec_bits vec_select_bits(vec_mask mask, vec_bits yes, vec_bits no)
{
    return (vec_bits)vec_select(mask, (vec)yes, (vec)no);
}

DSP_INLINE vec vec_sign(vec x)
{
    return vec_select(x > 0, vec_all(1), vec_select(x < 0, vec_all(-1), vec_all(0)));
}

DSP_INLINE vec_mask vec_is_nan(vec x)
{
    return ((vec_mask)x & 0x7fffffff) > 0x7f800000;
}

/* Shifts right, to nearest and ties to even. */
DSP_INLINE vec_bits vec_round_off(vec_bits bits, int count)
{
    return (bits + ((1U << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

/* True in the first `count` lanes. */
DSP_INLINE vec_mask vec_first(size_t count)
{
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_mask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes < (int32_t)DSP_MIN(count, DSP_LANES);
}

DSP_INLINE float vec_sum(vec x)
{
    float sum = 0;
    for (int lane = 0; lane < DSP_LANES; lane++)
        sum += x[lane];
    return sum;
}

#ifdef X86

DSP_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return X86(fmadd_ps)(a, b, c);
}

DSP_INLINE vec vec_max(vec a, vec b)
{
    return X86(max_ps)(a, b);
}

DSP_INLINE vec vec_sqrt(vec x)
{
    return X86(sqrt_ps)(x);
}

DSP_INLINE vec vec_from_bf16(vec_halves halves)
{
    return (vec)((vec_bits)X86(cvtepu16_epi32)((x86_halves)halves) << 16);
}

DSP_INLINE vec vec_from_f16(vec_halves halves)
{
    return X86(cvtph_ps)((x86_halves)halves);
}

DSP_INLINE vec_halves vec_to_f16(vec x)
{
    return (vec_halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
}

/* A store that bypasses the cache, and so need not read the line first. Other threads may not see it before
 * vec_store_fence(). */
DSP_INLINE void vec_store_non_temporal(vec *to, vec x)
{
    X86(stream_ps)((float *)to, x);
}

DSP_INLINE void vec_store_fence(void)
{
    _mm_sfence();
}

#else

DSP_INLINE vec vec_fma(vec a, vec b, vec c)
{
#ifdef FP_FAST_FMAF
    for (int lane = 0; lane < DSP_LANES; lane++)
        c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

DSP_INLINE vec vec_max(vec a, vec b)
{
    return vec_select(a > b, a, b);
}

DSP_INLINE vec vec_sqrt(vec x)
{
    for (int lane = 0; lane < DSP_LANES; lane++)
        x[lane] = sqrtf(x[lane]);
    return x;
}

DSP_INLINE vec vec_from_bf16(vec_halves halves)
{
    return (vec)(__builtin_convertvector(halves, vec_bits) << 16);
}

DSP_INLINE vec vec_from_f16(vec_halves halves)
{
    vec_bits bits = __builtin_convertvector(halves, vec_bits);
    vec_bits sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
    vec finite = (vec)rest * 0x1p112F; /* Moves the exponent's bias from 15 to 127, subnormals included. */
    vec_bits special = (vec_bits)(finite >= 0x1p16F) & 0x7f800000;
    return (vec)(sign | (vec_bits)finite | special);
}

DSP_INLINE vec_halves vec_to_f16(vec x)
{
    vec_bits sign = (vec_bits)x >> 16 & 0x8000, rest = (vec_bits)x & 0x7fffffff;
    vec size = vec_select((vec)rest > 0x1p16F, vec_all(0x1p16F), (vec)rest); /* 2^16 comes out as infinity. */
    vec_bits normal = vec_round_off((vec_bits)size - ((127 - 15) << 23), 13);
    vec_bits subnormal = (vec_bits)(size + 0.5F) & 0x7ff; /* The last place of 0.5 is worth 2^-24. */
    vec_bits number = vec_select_bits(size < 0x1p-14F, subnormal, normal);
    vec_bits nan = 0x7e00 | (rest >> 13 & 0x3ff);
    return __builtin_convertvector(sign | vec_select_bits(vec_is_nan(x), nan, number), vec_halves);
}

DSP_INLINE void vec_store_non_temporal(vec *to, vec x)
{
    *to = x;
}

DSP_INLINE void vec_store_fence(void)
{
}

#endif

DSP_INLINE vec_halves vec_to_bf16(vec x)
{
    vec_bits nan = (vec_bits)x >> 16 | 0x40; /* Rounding one could make it infinite, or zero. */
    return __builtin_convertvector(vec_select_bits(vec_is_nan(x), nan, vec_round_off((vec_bits)x, 16)),
                                   vec_halves);
}

/* These two take a 16-bit type. */
DSP_INLINE vec_halves vec_narrow(vec x, enum dsp_dtype type)
{
    return type == DSP_BF16 ? vec_to_bf16(x) : vec_to_f16(x);
}

DSP_INLINE vec vec_widen(vec_halves halves, enum dsp_dtype type)
{
    return type == DSP_BF16 ? vec_from_bf16(halves) : vec_from_f16(halves);
}

/* Loads from element `at` of an array of any type. */
DSP_INLINE vec vec_load_as(enum dsp_dtype type, const void *array, size_t at, size_t left)
{
    if (type == DSP_F32)
        return vec_load((const float *)array + at, left);
    return vec_widen(vec_load_halves((const uint16_t *)array + at, left), type);
}

/* Good to about 2e-7. Gives 0 below -87 and infinity above 87, so never a subnormal, and keeps a NaN. */
DSP_INLINE vec vec_exp(vec x)
{
    /* x = n ln 2 + r. Adding `rounder` leaves n + 127, the exponent field of 2^n, in the lowest bits. */
    const float rounder = 0x1.8p23F + 127, ln2_high = 0x1.63p-1F, ln2_low = (float)(M_LN2 - 0x1.63p-1);
    vec rounded = vec_fma(x, vec_all((float)M_LOG2E), vec_all(rounder)), n = rounded - rounder;
    vec r = vec_fma(n, vec_all(-ln2_low), vec_fma(n, vec_all(-ln2_high), x));

    static const float taylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    vec y = vec_all(1.0F / 720);
    for (size_t i = 0; i < DSP_COUNT_OF(taylor); i++)
        y = vec_fma(y, r, vec_all(taylor[i]));
    y *= (vec)((vec_bits)rounded << 23);
    return vec_select(x < -87.0F, vec_all(0), vec_select(x > 87.0F, vec_all(INFINITY), y));
}
