/* Copies ranges of vectors from the shards to a file, from a file to the shards, or from one file to another.
 *
 * A few chunks are on the way at a time, and they arrive in order. So a checkpoint has no trace of the number
 * of shards, and only the head needs a disk. */
#pragma once

#include "common/safetensors.h"
#include "server/head/shards.h"
#include "server/io/work_queue.h"

extern const char *const dsp_vector_names[DSP_VECTOR_COUNT];

struct dsp_range {
    enum dsp_vector vector;
    struct dsp_extent extent;
};

/* Fills `out` with the whole of each vector that a store of that shape has, and returns their number. */
size_t dsp_ranges_of_store(struct dsp_store_shape shape, struct dsp_range out[DSP_VECTOR_COUNT]);

/* Finds a vector of at least `count` floats in a checkpoint's file. An average that the file lacks starts at
 * the parameters. */
enum dsp_status dsp_vector_find(const struct dsp_safetensors *file, enum dsp_vector vector, size_t count,
                                const struct dsp_stored_tensor **out, struct dsp_error *err);

struct dsp_transfer_request {
    const struct dsp_range *ranges; /* They are copied. */
    size_t range_count;
    char *from; /* The path of a checkpoint's vectors, which is freed; or NULL for the shards. */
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
