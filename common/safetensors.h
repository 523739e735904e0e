/* Tensors in a safetensors file: an 8-byte length, that much JSON saying where each tensor lies, then the
 * data. Every error names the path. */
#pragma once

#include "common/bounds.h"
#include "common/file.h"

struct dsp_named_shape {
    const char *name;
    const uint64_t *shape; /* `rank` sizes, outermost first. */
    uint32_t rank;
    const char *type; /* As the format spells it: "F32", "BF16", "BOOL". */
};

/* The bytes in one element of a type such as "I64"; 0 for a type that the format does not have. */
size_t dsp_safetensors_type_size(const char *type);

/* Writes tensors without keeping them in memory. The file gets its name only once it is whole. */
struct dsp_safetensors_writer {
    struct dsp_draft draft;
    uint64_t bytes_left;
};

/* Writes the header. `tensors` is borrowed only for the call. On success, end with
 * publish() or discard(). */
enum dsp_status dsp_safetensors_create(struct dsp_safetensors_writer *w, const char *path,
                                       const struct dsp_named_shape *tensors, size_t count,
                                       struct dsp_error *err);

/* Takes the tensors' bytes in order, in pieces of any size. A failure is kept for publish(). */
void dsp_safetensors_append_bytes(struct dsp_safetensors_writer *w, const void *bytes, size_t size);

/* Needs every value to have been appended, unless a write has failed. Either call ends the writer, whatever
 * the outcome. */
enum dsp_status dsp_safetensors_publish(struct dsp_safetensors_writer *w, struct dsp_error *err);
void dsp_safetensors_discard(struct dsp_safetensors_writer *w);

struct dsp_stored_tensor {
    char *name;
    char type[16]; /* As the file spells it: "F32", "BF16", "BOOL". */
    uint64_t shape[DSP_MAX_RANK];
    uint32_t rank;
    uint64_t count;
    const unsigned char *bytes;
};

/* A file mapped into memory. Any number of threads may read it. */
struct dsp_safetensors {
    char *path;
    struct dsp_stored_tensor *tensors; /* Sorted by name. */
    size_t tensor_count;
    unsigned char *mapping;
    size_t size;
};

/* Checks every offset and size. A missing or damaged file fails with DSP_ERR_INPUT. */
enum dsp_status dsp_safetensors_open(struct dsp_safetensors *f, const char *path, struct dsp_error *err);
void dsp_safetensors_close(struct dsp_safetensors *f); /* Takes a zeroed one. */

/* Returns NULL if there is no such tensor. */
const struct dsp_stored_tensor *dsp_safetensors_find(const struct dsp_safetensors *f, const char *name);

/* Converts `count` of a tensor's values, from `first` on. Fails unless its type is F32, F16 or BF16. */
enum dsp_status dsp_safetensors_read(const struct dsp_safetensors *f, const struct dsp_stored_tensor *t,
                                     uint64_t first, size_t count, float *out, struct dsp_error *err);
