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

struct dsp_region {
    float *params, *gradient; /* Zeroed at first. */
    struct dsp_binned *bins;  /* NULL unless the job is reproducible. It is then these that are pushed. */
    size_t count;
    Dsp__Region handle; /* Its `secret` is 0 if the memory is private. The caller adds the machine. */
};

/* The vectors lie end to end. */
static inline size_t dsp_region_size(size_t count, bool binned)
{
    return count * (2 * sizeof(float) + binned * sizeof(struct dsp_binned));
}

/* Makes vectors of `count` elements. They may end up private even if `share` is set. */
enum dsp_status dsp_region_create(struct dsp_region *r, size_t count, bool binned, bool share,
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

static inline struct dsp_mapping dsp_mapping_at(float *base, size_t count, bool binned, size_t offset)
{
    const void *gradient = base + count + offset,
               *bins = (struct dsp_binned *)(base + 2 * count) + offset * binned;
    return (struct dsp_mapping){base + offset, binned ? bins : gradient, base,
                                dsp_region_size(count, binned)};
}

/* A failure leaves `*m` alone. */
enum dsp_status dsp_mapping_open(struct dsp_mapping *m, const Dsp__Region *handle, size_t count, bool binned,
                                 size_t offset, struct dsp_error *err);
void dsp_mapping_close(struct dsp_mapping *m); /* Takes a zeroed one. */
