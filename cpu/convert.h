/* Passes over host vectors, such as to and from their 16-bit and binned forms, with no device. Any thread may
 * call.
 *
 * The first two take DSP_F32 too, any count, and any alignment that suits the element type. `to` and `from`
 * must not overlap. */
#pragma once

#include "common/device.h"

/* to = scale * from, worked out in fp32 and then rounded as enum dsp_dtype says. */
void dsp_narrow(void *to, enum dsp_dtype type, const float *from, size_t count, float scale);

/* Exact. */
void dsp_widen(float *to, const void *from, enum dsp_dtype type, size_t count);

/* bins = (accumulate ? bins : 0) + from. */
void dsp_fold(struct dsp_binned *bins, bool accumulate, const float *from, size_t count);

/* Writes zeros past the cache. For a vector that does not fit there, that is twice as fast as memset(). */
void dsp_clear(float *values, size_t count);

/* The type is DSP_F32 or DSP_BINNED. */
double dsp_squared_norm(const void *values, enum dsp_dtype type, size_t count);
