/* A sum of floats that does not depend on their order or grouping, written once for all devices.
 *
 * Every float is a whole number of 2^-149s. Write that number in base 2^32, and call a place a bin. A sum
 * keeps the highest bin in which any of its terms has a digit, and the one below. Each is the exact total of
 * the terms' digits there, with no carry between them, so dropping a bin later is the same as never having
 * had it. A term loses less than 2^-32 of the largest, where fp32 loses up to 2^-24 of the running total.
 *
 * Define DSP_INLINE before including this. */
#pragma once

#include "common/device.h"

/* The top bin's number is in the last bits of `low`, which leaves room for 2^27 terms. */
#define DSP_BIN_NUMBERS 16
#define DSP_BIN_NOT_FINITE (DSP_BIN_NUMBERS - 1)

DSP_INLINE int64_t dsp_binned_top(struct dsp_binned x)
{
    return x.low & (DSP_BIN_NUMBERS - 1);
}

DSP_INLINE struct dsp_binned dsp_binned_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    int64_t exponent = bits >> 23 & 0xff, sign = bits >> 31 ? -1 : 1;
    int64_t place = exponent > 0 ? exponent - 1 : 0;
    int64_t digits = (int64_t)((bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0)) << (place & 31);
    int64_t upper = sign * (digits >> 32), lower = sign * (digits & 0xffffffff);
    int64_t top = exponent == 0xff ? DSP_BIN_NOT_FINITE : (place >> 5) + (upper != 0);
    struct dsp_binned x = {upper ? upper : lower, (upper ? lower : 0) * DSP_BIN_NUMBERS + top};
    return x;
}

/* Its digits under a top bin that is no lower than its own, without that number. */
DSP_INLINE struct dsp_binned dsp_binned_under(struct dsp_binned x, int64_t top)
{
    int64_t own = dsp_binned_top(x);
    struct dsp_binned y = {own == top ? x.high : 0, own == top       ? x.low - own
                                                    : own + 1 == top ? x.high * DSP_BIN_NUMBERS
                                                                     : 0};
    return y;
}

DSP_INLINE struct dsp_binned dsp_binned_add(struct dsp_binned a, struct dsp_binned b)
{
    int64_t top = dsp_binned_top(a) > dsp_binned_top(b) ? dsp_binned_top(a) : dsp_binned_top(b);
    a = dsp_binned_under(a, top);
    b = dsp_binned_under(b, top);
    /* Unsigned, so that whatever a peer has sent wraps around. */
    struct dsp_binned sum = {(int64_t)((uint64_t)a.high + (uint64_t)b.high),
                             (int64_t)((uint64_t)a.low + (uint64_t)b.low + (uint64_t)top)};
    return sum;
}

/* NaN if any term was not finite. */
DSP_INLINE float dsp_binned_value(struct dsp_binned x)
{
    int64_t top = dsp_binned_top(x);
    uint64_t unit_bits = (uint64_t)(1023 - 149 + 32 * top) << 52;
    double unit;
    memcpy(&unit, &unit_bits, sizeof unit);
    double total = (double)x.high + (double)(x.low - top) * (0x1p-32 / DSP_BIN_NUMBERS);
    return top == DSP_BIN_NOT_FINITE ? NAN : (float)(total * unit);
}
