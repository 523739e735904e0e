/* Copies ranges of vectors through the head: from the shards to a file, or from a checkpoint to either.
 *
 * A few chunks are on the way at a time, and they arrive in order. */
#pragma once

#include "server/checkpoint/vectors.h"
#include "server/head/shards.h"
#include "server/io/work_queue.h"

struct dsp_range {
    enum dsp_vector vector;
    struct dsp_extent extent;
};

/* Fills `out` with the whole of each vector that a store of that shape has, and returns their number. */
size_t dsp_ranges_of_store(struct dsp_store_shape shape, struct dsp_range out[DSP_VECTOR_COUNT]);

struct dsp_transfer_request {
    const struct dsp_range *ranges; /* They are copied. */
    size_t range_count;
    char *from; /* The directory of a checkpoint, which is freed; or NULL for the shards. */
    struct dsp_safetensors_writer *to; /* It is appended to on the disk queue; or NULL for the shards. */
    /* Comes from the loop, never from inside a call. `error` is DSP_OK on success, and DSP_ERR_SYSTEM if `to`
     * cannot be written. */
    void (*done)(void *owner, const struct dsp_error *error);
    void *owner;
};

struct dsp_transfers {
    struct dsp_shards *shards;
    struct dsp_work_queue *disk;
    struct dsp_transfer *active; /* There is at most one. */
    uint32_t serial;             /* Of the last, which is the attempt in its stamps. */
};

void dsp_transfer_start(struct dsp_transfers *all, const struct dsp_transfer_request *request);

/* Fails the active transfer with DSP_ERR_LOST, if it needs the shards. Another may start at once. */
void dsp_transfer_abort(struct dsp_transfers *all, const char *why);

/* Takes a shard's answer to a `read` or a `write`. One that a failed transfer had asked for is dropped. */
enum dsp_status dsp_transfer_on_chunk(struct dsp_transfers *all, size_t shard, const Dsp__Chunk *answer,
                                      struct dsp_stamp stamp, struct dsp_error *err);
bool dsp_transfer_awaits(const struct dsp_transfers *all, size_t shard);
