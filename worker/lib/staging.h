/* Host buffers for chunks that cannot travel straight from the worker's vectors or into them: those of 16
 * bits, and a GPU's unless UCX takes its memory. There are only as many as are in use at once.
 *
 * Nobody waits for the GPU after each copy. A buffer carries the event of its last one, and is waited for
 * only when it is next needed, by which time several others have been. A failure ends the worker. */
#pragma once

#include <sys/queue.h>

#include "worker/lib/vectors.h"

struct dsp_staging_buffer {
    void *bytes; /* Registered with UCX. */
    bool pinned;
    struct dsp_device_event *event;
    STAILQ_ENTRY(dsp_staging_buffer) next;
};

STAILQ_HEAD(dsp_staging_list, dsp_staging_buffer);

struct dsp_staging {
    struct dsp_vectors *vectors;
    struct dsp_staging_list spare; /* The longest idle first. Initialise it. */
    size_t spare_count;
    bool is_slow; /* A buffer could not be pinned, and the log has said so. */
};

/* Returns NULL after a failure. */
struct dsp_staging_buffer *dsp_staging_take(struct dsp_staging *s);
void dsp_staging_give_back(struct dsp_staging *s, struct dsp_staging_buffer *b); /* Takes NULL. */

/* Begins to fill the buffer with values of the worker's: bins as they are, and others multiplied by `scale`
 * and rounded to `type`. It is full once dsp_staging_await() has returned. */
void dsp_staging_fill(struct dsp_staging *s, struct dsp_staging_buffer *b, enum dsp_dtype type,
                      const void *from, size_t count, float scale);
void dsp_staging_await(struct dsp_staging *s, struct dsp_staging_buffer *b);

/* Begins to copy the buffer's values to the worker's. They are there once dsp_vectors_sync() has returned. */
void dsp_staging_empty(struct dsp_staging *s, struct dsp_staging_buffer *b, enum dsp_dtype type, float *to,
                       size_t count);

/* Frees the buffers, which must all have been given back. */
void dsp_staging_clear(struct dsp_staging *s);
