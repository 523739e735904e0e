/* The files that have a checkpoint's vectors. Each shard's slice is a file of its own, a *part*, so that its
 * daemon can write it. A reader sees whole vectors, and so a job resumes on any number of shards. All of it
 * does disk I/O. */
#pragma once

#include "common/safetensors.h"
#include "server/shard/store.h"

#define DSP_VECTORS_FILE "vectors.safetensors" /* The only part, or a training state. */

struct dsp_part_name {
    char text[48];
} dsp_part_name(size_t shard, size_t shard_count);

/* Begins the part of that slice, with the vectors of `shape`. They are to be appended in order. */
enum dsp_status dsp_part_create(struct dsp_safetensors_writer *w, const char *directory,
                                const struct dsp_slice *slice, struct dsp_store_shape shape,
                                struct dsp_error *err);

/* Start it with `directory`, which is borrowed, and the rest zeroed. */
struct dsp_parts_reader {
    const char *directory;
    struct dsp_slice cut;
    struct dsp_safetensors *parts; /* NULL until the first read. */
};

/* Reads `count` values of a whole vector. An average that the checkpoint lacks starts at the parameters, and
 * a moment that it lacks leaves `values` alone. */
enum dsp_status dsp_parts_read(struct dsp_parts_reader *r, enum dsp_vector vector, size_t offset,
                               size_t count, float *values, struct dsp_error *err);
void dsp_parts_reader_close(struct dsp_parts_reader *r);

/* Finds a vector of at least `count` floats in one part, likewise. */
enum dsp_status dsp_vector_find(const struct dsp_safetensors *file, enum dsp_vector vector, size_t count,
                                const struct dsp_stored_tensor **out, struct dsp_error *err);
