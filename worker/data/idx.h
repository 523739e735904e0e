/* IDX, the format of MNIST: an array of bytes after its shape, perhaps gzipped. Errors name the path. */
#pragma once

#include "common/error.h"

#define DSP_IDX_MAX_RANK 4

struct dsp_idx {
    uint32_t rank;
    uint32_t shape[DSP_IDX_MAX_RANK]; /* Ones past the rank. */
    unsigned char *bytes;             /* Release it with free(). */
    size_t size;
};

/* `idx` must start zeroed, and its bytes must be freed whatever the outcome. */
enum dsp_status dsp_idx_load(struct dsp_idx *idx, const char *path, struct dsp_error *err);

static inline uint32_t dsp_big_endian(const unsigned char bytes[4])
{
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}
