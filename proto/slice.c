#include "proto/slice.h"

/* How many stripes a shard gets of a large model. More would only make each pass over one shorter. */
#define STRIPES 16

static size_t stripe_length(const struct dsp_layout *layout, size_t shard_count)
{
    if (shard_count == 1)
        return layout->count;
    size_t even = layout->count / shard_count;
    size_t length = even / DSP_MAX(DSP_MIN(even / DSP_CHUNK_ELEMENTS, STRIPES), 1);
    size_t unit = layout->norm_block ? layout->norm_block : length >= DSP_TENSOR_ALIGN ? DSP_TENSOR_ALIGN : 1;
    return DSP_MAX(length / unit, 1) * unit;
}

struct dsp_slice dsp_layout_slice(const struct dsp_layout *layout, size_t shard, size_t shard_count)
{
    return dsp_slice_of(
        (struct dsp_slice){layout->count, stripe_length(layout, shard_count), .shard_count = shard_count},
        shard);
}

struct dsp_slice dsp_slice_of(struct dsp_slice like, size_t shard)
{
    size_t round = like.stripe * like.shard_count, rest = like.total % round, before = shard * like.stripe;
    size_t in_last_round = rest > before ? DSP_MIN(rest - before, like.stripe) : 0;
    like.shard = shard;
    like.count = shard < like.shard_count ? like.total / round * like.stripe + in_last_round : 0;
    return like;
}

struct dsp_stretch dsp_slice_stretch(const struct dsp_slice *s, size_t in_slice)
{
    size_t into = in_slice % s->stripe;
    return (struct dsp_stretch){in_slice, (in_slice - into) * s->shard_count + s->shard * s->stripe + into,
                                DSP_MIN(s->stripe - into, s->count - in_slice)};
}

struct dsp_stretch dsp_vector_stretch(const struct dsp_slice *any, size_t in_vector)
{
    size_t into = in_vector % any->stripe;
    return (struct dsp_stretch){in_vector / any->stripe / any->shard_count * any->stripe + into, in_vector,
                                DSP_MIN(any->stripe - into, any->total - in_vector)};
}

/* A stripe is cut evenly, since a short chunk costs as many round trips as a long one. Binned elements are
 * wider, so a chunk has fewer of them. */
static size_t chunk_length(const struct dsp_slice *s, enum dsp_dtype type)
{
    size_t most = DSP_CHUNK_BYTES / DSP_MAX(dsp_dtype_size(type), sizeof(float));
    size_t even = dsp_ceil_div(s->stripe, dsp_ceil_div(s->stripe, most));
    return DSP_MIN(dsp_round_up(even, DSP_TENSOR_ALIGN), most);
}

size_t dsp_slice_chunks(const struct dsp_slice *s, enum dsp_dtype type)
{
    size_t length = chunk_length(s, type);
    return s->count / s->stripe * dsp_ceil_div(s->stripe, length) +
           dsp_ceil_div(s->count % s->stripe, length);
}

struct dsp_stretch dsp_slice_chunk(const struct dsp_slice *s, enum dsp_dtype type, size_t chunk)
{
    size_t length = chunk_length(s, type), per_stripe = dsp_ceil_div(s->stripe, length);
    struct dsp_stretch at =
        dsp_slice_stretch(s, chunk / per_stripe * s->stripe + chunk % per_stripe * length);
    at.count = DSP_MIN(at.count, length);
    return at;
}

bool dsp_slice_has_chunk(const struct dsp_slice *s, enum dsp_dtype type, size_t chunk, size_t size)
{
    return chunk < dsp_slice_chunks(s, type) &&
           size == dsp_dtype_bytes(type, dsp_slice_chunk(s, type, chunk).count);
}
