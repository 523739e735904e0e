/* Where a model's tensors lie in one flat vector. Workers and daemons work it out alike, from the manifest.
 */
#pragma once

#include "common/device.h"
#include "proto/frame.h"

/* Tensors start at multiples of this many elements. The gaps are zeros. */
#define DSP_TENSOR_ALIGN 16

/* It travels in chunks of up to this many elements, which pay no heed to where tensors begin. */
#ifndef DSP_CHUNK_ELEMENTS /* The simulator makes them tiny. */
#define DSP_CHUNK_ELEMENTS ((size_t)1 << 18)
#endif
#define DSP_CHUNK_BYTES (DSP_CHUNK_ELEMENTS * sizeof(float))

/* The training state travels in pieces of this many bytes. */
#define DSP_PIECE_SIZE DSP_CHUNK_BYTES

struct dsp_extent {
    size_t offset, count;
};

struct dsp_layout {
    struct dsp_extent *tensors; /* Release with free(). Those of frozen tensors are empty. */
    size_t tensor_count;
    size_t count;           /* Of the whole vector. */
    size_t parameter_count; /* The same without the gaps. */
    size_t norm_block;      /* 0 unless the job is reproducible. */
};

static inline bool dsp_manifest_is_frozen(const Dsp__Manifest *manifest, size_t tensor)
{
    return manifest->frozen.len > 0 && manifest->frozen.data[tensor];
}

/* Checks the manifest, which may be NULL or come from anywhere. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_layout_make(struct dsp_layout *layout, const Dsp__Manifest *manifest,
                                struct dsp_error *err);

/* Cuts the vector into at most this many equal norm blocks. A shard owns whole ones, and norms are taken by
 * the block, so that no sum depends on the number of shards. */
#define DSP_MAX_NORM_BLOCKS 256
void dsp_layout_cut_norm_blocks(struct dsp_layout *layout);

size_t dsp_layout_most_shards(const struct dsp_layout *layout);
