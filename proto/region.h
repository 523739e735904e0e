/* A worker's parameter and gradient vectors, in memory that a daemon on the same machine can map.
 *
 * A mapping is writable and cannot be revoked, so it is always the daemon that maps the worker's memory: a
 * worker that has been evicted can then spoil nothing but its own. The mapping outlives the worker. The other
 * way round, a worker shakes off a daemon that has been replaced by moving to new memory.
 *
 * The memory is a memfd, and not UCX's: UCX 1.13 crashes on the key of a process that has just died, and
 * needs room in /dev/shm, of which containers have little. */
#pragma once

#include "proto/layout.h"

/* Equal only between processes that can map each other's memory. Empty if that cannot be told, or is not
 * wanted. */
struct dsp_machine {
    char id[96];
};

/* `data_path` is "auto" or "messages"; NULL leaves the choice to DSPARAM_DATA_PATH. */
enum dsp_status dsp_machine_identify(struct dsp_machine *m, const char *data_path, struct dsp_error *err);

/* The parts lie end to end: the parameters, the gradient and any bins. If the update is on the workers, pulls
 * write to the gradient, and a window for one piece of the training state takes the parameters' place. */
struct dsp_region_shape {
    size_t count;
    bool binned, has_window;
};

static inline size_t dsp_region_front(struct dsp_region_shape shape)
{
    return shape.has_window ? DSP_CHUNK_ELEMENTS : shape.count;
}

static inline size_t dsp_region_size(struct dsp_region_shape shape)
{
    return (dsp_region_front(shape) + shape.count) * sizeof(float) +
           shape.binned * shape.count * sizeof(struct dsp_binned);
}

struct dsp_region {
    void *base;               /* Any window is here. */
    float *params, *gradient; /* Zeroed at first. With a window, they are the same. */
    struct dsp_binned *bins;  /* NULL unless the job is reproducible. It is then these that are pushed. */
    struct dsp_region_shape shape;
    Dsp__Region handle; /* Its `secret` is 0 if the memory is private. The caller adds the machine. */
};

static inline struct dsp_region dsp_region_at(float *base, struct dsp_region_shape shape)
{
    float *gradient = base + dsp_region_front(shape);
    return (struct dsp_region){base,     shape.has_window ? gradient : base,
                               gradient, shape.binned ? (void *)(gradient + shape.count) : NULL,
                               shape,    DSP__REGION__INIT};
}

/* The memory may end up private even if `share` is set. */
enum dsp_status dsp_region_create(struct dsp_region *r, struct dsp_region_shape shape, bool share,
                                  struct dsp_error *err);

/* Puts new memory at the same addresses, with the same parameters and a zero gradient, so that no mapping
 * made so far reaches them. The handle changes. A failure changes nothing. */
enum dsp_status dsp_region_renew(struct dsp_region *r, struct dsp_error *err);
void dsp_region_destroy(struct dsp_region *r); /* Takes a zeroed one. */

/* One slice of each vector. */
struct dsp_mapping {
    float *params;        /* NULL if nothing is mapped. */
    const void *gradient; /* Or the bins. */
    void *base;
    size_t size;
};

static inline struct dsp_mapping dsp_mapping_at(float *base, struct dsp_region_shape shape, size_t offset)
{
    struct dsp_region r = dsp_region_at(base, shape);
    return (struct dsp_mapping){r.params + offset, r.bins ? (void *)(r.bins + offset) : r.gradient + offset,
                                base, dsp_region_size(shape)};
}

/* A failure leaves `*m` alone. */
enum dsp_status dsp_mapping_open(struct dsp_mapping *m, const Dsp__Region *handle,
                                 struct dsp_region_shape shape, size_t offset, struct dsp_error *err);
void dsp_mapping_close(struct dsp_mapping *m); /* Takes a zeroed one. */
