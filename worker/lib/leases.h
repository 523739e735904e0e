/* The leases that the worker has been given. It runs the lowest step first, and within a step the oldest
 * lease. */
#pragma once

#include "proto/frame.h"

struct dsp_leased_batch {
    uint64_t step;
    Dsp__Lease *lease;
};

struct dsp_leases {
    struct dsp_leased_batch *waiting; /* Oldest first. */
    size_t count, capacity;
    struct dsp_leased_batch
        running; /* Its `lease` is NULL unless the caller is between next() and report(). */
    double running_since_s;
};

void dsp_leases_add(struct dsp_leases *l, const Dsp__Lease *lease, uint64_t step);

/* The one to run next, or NULL. */
const struct dsp_leased_batch *dsp_leases_first(const struct dsp_leases *l);

/* These make the first one the running one, and drop the running one. */
void dsp_leases_begin(struct dsp_leases *l);
void dsp_leases_finish(struct dsp_leases *l);

/* Leaves it empty, and fit for use. */
void dsp_leases_clear(struct dsp_leases *l);
