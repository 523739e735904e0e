#include "cpu/quantize.h"

#define BLOCK DSP_QUANTIZED_BLOCK
#define BF16_NAN 0x7fc0

static float read_scale(const uint8_t *block)
{
    uint32_t bits = (uint32_t)block[0] << 16 | (uint32_t)block[1] << 24;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

static void write_scale(uint8_t *block, float scale)
{
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    bits = isfinite(scale) ? (bits + 0x8000) >> 16 : BF16_NAN;
    block[0] = (uint8_t)bits;
    block[1] = (uint8_t)(bits >> 8);
}

/* It is not finite if any value is not. Magnitudes are in the order of their bits, with NaN above all. */
static float largest_of(const float *values, size_t count)
{
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        largest = DSP_MAX(largest, bits & INT32_MAX);
    }
    float value;
    memcpy(&value, &largest, sizeof value);
    return value;
}

static void quantize_block(uint8_t *block, enum dsp_dtype type, float *values, size_t count)
{
    int top = type == DSP_Q4 ? 7 : 127;
    write_scale(block, largest_of(values, count) / (float)top);
    float scale = read_scale(block);
    int8_t levels[BLOCK] = {0};
    for (size_t i = 0; i < count && isnormal(scale); i++) {
        int level = (int)(values[i] / scale + copysignf(0.5F, values[i]));
        levels[i] = (int8_t)DSP_MIN(DSP_MAX(level, -top), top);
        values[i] -= scale * (float)levels[i];
    }
    if (type == DSP_Q8)
        memcpy(block + 2, levels, count);
    for (size_t i = 0; type == DSP_Q4 && i < count; i += 2)
        block[2 + i / 2] = (uint8_t)((levels[i] + 8) | (levels[i + 1] + 8) << 4);
}

void dsp_quantize(void *to, enum dsp_dtype type, float *values, size_t count)
{
    for (size_t at = 0; at < count; at += BLOCK)
        quantize_block((uint8_t *)to + dsp_dtype_bytes(type, at), type, values + at,
                       DSP_MIN(BLOCK, count - at));
}

static void dequantize_block(float *to, bool accumulate, const uint8_t *block, enum dsp_dtype type,
                             size_t count)
{
    float scale = read_scale(block);
    int8_t levels[BLOCK] = {0};
    if (type == DSP_Q8)
        memcpy(levels, block + 2, count);
    for (size_t i = 0; type == DSP_Q4 && i < count; i += 2) {
        levels[i] = (int8_t)((block[2 + i / 2] & 15) - 8);
        levels[i + 1] = (int8_t)((block[2 + i / 2] >> 4) - 8);
    }
    for (size_t i = 0; i < count; i++)
        to[i] = (accumulate ? to[i] : 0) + scale * (float)levels[i];
}

/* From the last block to the first, so that none is overwritten before it is read. */
void dsp_dequantize(float *to, bool accumulate, const void *from, enum dsp_dtype type, size_t count)
{
    for (size_t block = dsp_ceil_div(count, BLOCK); block-- > 0;) {
        size_t at = block * BLOCK;
        dequantize_block(to + at, accumulate, (const uint8_t *)from + dsp_dtype_bytes(type, at), type,
                         DSP_MIN(BLOCK, count - at));
    }
}

/* An error that outweighs the whole block is left behind, since it may be that of a sum which was dropped for
 * being far too large. */
static void add_carried(float *to, const float *values, const float *carried, size_t count)
{
    for (size_t at = 0; at < count; at += BLOCK) {
        size_t end = DSP_MIN(at + BLOCK, count);
        float largest = largest_of(values + at, end - at);
        for (size_t i = at; i < end; i++)
            to[i] = values[i] + (fabsf(carried[i]) <= largest ? carried[i] : 0);
    }
}

void dsp_feedback_quantize(struct dsp_feedback *f, uint64_t step, size_t total, size_t offset, void *to,
                           enum dsp_dtype type, const float *values, size_t count)
{
    if (!f->lost) {
        f->carried = dsp_alloc(total, sizeof(float));
        f->lost = dsp_alloc(total, sizeof(float));
    }
    if (step != f->step) {
        float *spare = f->carried;
        f->carried = f->lost;
        f->lost = spare;
        f->step = step;
    }
    add_carried(f->lost + offset, values, f->carried + offset, count);
    dsp_quantize(to, type, f->lost + offset, count);
}

void dsp_feedback_clear(struct dsp_feedback *f)
{
    free(f->carried);
    free(f->lost);
    *f = (struct dsp_feedback){0};
}
