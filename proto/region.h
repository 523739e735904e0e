/* A worker's parameter and gradient vectors, in memory that a daemon on the same machine can map.
 *
 * A mapping is writable and cannot be revoked, so it is always the daemon that maps the worker's memory: a
 * worker that has been evicted can then spoil nothing but its own. The mapping outlives the worker. The other
 * way round, a worker shakes off a daemon that has been replaced by moving to new memory.
 *
 * The memory is a memfd, and not UCX's: UCX 1.13 crashes on the key of a process that has just died, and
 * needs room in /dev/shm, of which containers have little. */
#pragma once

#include "common/bounds.h"
#include "proto/layout.h"
#include "proto/machine.h"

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
    bool sparse;        /* It was made so. */
};

static inline struct dsp_region dsp_region_at(float *base, struct dsp_region_shape shape)
{
    float *gradient = base + dsp_region_front(shape);
    return (struct dsp_region){base,     shape.has_window ? gradient : base,
                               gradient, shape.binned ? (void *)(gradient + shape.count) : NULL,
                               shape,    DSP__REGION__INIT,
                               false};
}

/* The memory may end up private even if `share` is set. A `sparse` region takes none but its window's, and
 * its vectors may be used only after dsp_region_commit(). */
enum dsp_status dsp_region_create(struct dsp_region *r, struct dsp_region_shape shape, bool share,
                                  bool sparse, struct dsp_error *err);
enum dsp_status dsp_region_commit(struct dsp_region *r, struct dsp_error *err);

/* Puts new memory at the same addresses, so that no mapping made so far reaches them. It has the same window,
 * a zero gradient and, unless it is sparse, the same parameters. The handle changes. A failure changes
 * nothing. */
enum dsp_status dsp_region_renew(struct dsp_region *r, struct dsp_error *err);
void dsp_region_destroy(struct dsp_region *r); /* Takes a zeroed one. */

/* A daemon's view of a worker's region, for dsp_region_at(). */
struct dsp_mapping {
    void *base; /* NULL if nothing is mapped. */
    size_t size;
};

/* A failure leaves `*m` alone. */
enum dsp_status dsp_mapping_open(struct dsp_mapping *m, const Dsp__Region *handle,
                                 struct dsp_region_shape shape, struct dsp_error *err);
void dsp_mapping_close(struct dsp_mapping *m); /* Takes a zeroed one. */

/* A worker on a GPU shares two allocations there: the vector that pulls write, and the one that pushes read.
 * Peer access can be claimed and yet not work, so each has a tail. The second's holds the probe, a float,
 * which every daemon that maps them has a kernel copy to its own place in the first's. */
#define DSP_PROBE_TAIL_BYTES ((DSP_MAX_DAEMONS + 1) * sizeof(float))
#define DSP_MAX_PROBE (1 << 24)

static inline size_t dsp_region_sums_size(struct dsp_region_shape shape)
{
    return shape.count * dsp_dtype_size(shape.binned ? DSP_BINNED : DSP_F32);
}

/* The two may be one allocation, so the probe comes after every daemon's place. */
static inline float *dsp_probe_at(void *sums, struct dsp_region_shape shape)
{
    return (float *)sums + dsp_region_sums_size(shape) / sizeof(float) + DSP_MAX_DAEMONS;
}
