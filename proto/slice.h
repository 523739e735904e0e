/* A shard's slice: which elements of the flat vector it owns, and the chunks in which they travel.
 *
 * The vector is cut into stripes of one length, which are dealt to the shards in turn. So any large part of
 * the model is spread over all shards, and a push that follows the backward pass keeps every link busy. A
 * shard keeps its stripes end to end. No chunk spans two stripes. */
#pragma once

#include "proto/layout.h"

struct dsp_slice {
    size_t total, stripe; /* The lengths of the whole vector, and of each stripe but the last. */
    size_t shard, shard_count;
    size_t count;
};

/* Elements that adjoin both in a slice and in the whole vector. */
struct dsp_stretch {
    size_t in_slice, in_vector, count;
};

/* A slice has no more stripes than this, and no more norm blocks. */
#define DSP_MAX_STRIPES DSP_MAX_NORM_BLOCKS

/* It goes by the layout's `count` and `norm_block` alone. The slice is not empty if `shard_count` is at most
 * dsp_layout_most_shards(). */
struct dsp_slice dsp_layout_slice(const struct dsp_layout *layout, size_t shard, size_t shard_count);

/* The slice of `shard` under the same cut as `like`, whose own shard and count do not matter. It is empty if
 * there is no such shard. */
struct dsp_slice dsp_slice_of(struct dsp_slice like, size_t shard);

/* Which shard owns an element of the whole vector. */
static inline size_t dsp_slice_owner(const struct dsp_slice *any, size_t in_vector)
{
    return in_vector / any->stripe % any->shard_count;
}

/* Each gives the rest of a stripe, from an element of a slice or from one of the whole vector. */
struct dsp_stretch dsp_slice_stretch(const struct dsp_slice *s, size_t in_slice);
struct dsp_stretch dsp_vector_stretch(const struct dsp_slice *any, size_t in_vector);

#define DSP_EACH_STRIPE(stripe, slice)                                                \
    for (struct dsp_stretch stripe = dsp_slice_stretch(slice, 0); (stripe).count > 0; \
         (stripe) = dsp_slice_stretch(slice, (stripe).in_slice + (stripe).count))

/* How many chunks of that type the slice travels in, and one of them. */
size_t dsp_slice_chunks(const struct dsp_slice *s, enum dsp_dtype type);
struct dsp_stretch dsp_slice_chunk(const struct dsp_slice *s, enum dsp_dtype type, size_t chunk);

/* Whether there is such a chunk, and `size` is its number of bytes. */
bool dsp_slice_has_chunk(const struct dsp_slice *s, enum dsp_dtype type, size_t chunk, size_t size);
