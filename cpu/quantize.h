/* Host vectors to and from DSP_Q8 and DSP_Q4. Any thread may call.
 *
 * A block is its scale as bf16, and then a signed integer for each value. Their product is exact in fp32, so
 * every machine gets the same bits from it. A block with a value that is not finite is all NaN. */
#pragma once

#include "common/device.h"

/* Leaves in `values` what the rounding has lost. */
void dsp_quantize(void *to, enum dsp_dtype type, float *values, size_t count);

/* to = (accumulate ? to : 0) + from. Without `accumulate`, the two may begin at the same address. */
void dsp_dequantize(float *to, bool accumulate, const void *from, enum dsp_dtype type, size_t count);

/* Error feedback: what one round's push has lost to rounding goes with the next. Start it zeroed. */
struct dsp_feedback {
    float *carried; /* From the round before `step`. It stays as it is, since a push may be made again. */
    float *lost;
    uint64_t step;
};

/* Quantizes the `count` values that stand at `offset` in a push of `total`. `to` may be `values`. */
void dsp_feedback_quantize(struct dsp_feedback *f, uint64_t step, size_t total, size_t offset, void *to,
                           enum dsp_dtype type, const float *values, size_t count);

void dsp_feedback_clear(struct dsp_feedback *f);
