/* Bytes that grow with the data, so that running out of memory is an error rather than a panic. */
#pragma once

#include "common/error.h"

struct dsp_buffer {
    char *bytes; /* Release it with free(). */
    size_t size, capacity;
};

/* Makes room for `extra` bytes past `size`. A failure leaves the buffer as it was. */
static inline enum dsp_status dsp_buffer_reserve(struct dsp_buffer *b, size_t extra, struct dsp_error *err)
{
    if (b->bytes && extra <= b->capacity - b->size)
        return DSP_OK;
    size_t capacity = b->size + b->size / 4 + extra + 4096;
    char *bytes = realloc(b->bytes, capacity);
    if (!bytes)
        return dsp_fail(err, DSP_ERR_MEMORY, "no memory for %zu bytes of data", capacity);
    b->bytes = bytes;
    b->capacity = capacity;
    return DSP_OK;
}

static inline enum dsp_status dsp_buffer_append(struct dsp_buffer *b, const void *bytes, size_t size,
                                                struct dsp_error *err)
{
    DSP_TRY(dsp_buffer_reserve(b, size, err));
    memcpy(b->bytes + b->size, bytes, size);
    b->size += size;
    return DSP_OK;
}

static inline bool dsp_starts_with(const void *bytes, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}
