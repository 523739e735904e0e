/* The inside of the CPU device, for the files that implement its operations. */
#pragma once

#include "cpu/pool.h"
#include "cpu/simd/kernels.h"

struct dsp_cpu {
    struct dsp_device device;
    const struct dsp_simd *simd;
    struct dsp_pool *pool;
};

static inline struct dsp_cpu *dsp_cpu_of(struct dsp_device *d)
{
    return DSP_OWNER_OF(d, struct dsp_cpu, device);
}

/* The `tile`th piece of `size` in [0, count). */
static inline struct dsp_range dsp_tile_range(size_t tile, size_t size, size_t count)
{
    return (struct dsp_range){tile * size, DSP_MIN((tile + 1) * size, count)};
}
