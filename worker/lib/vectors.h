/* The worker's parameters and gradient. They are in a region of host memory or, if the caller asked for that,
 * on a GPU, with the region as a stop on the way to a shard.
 *
 * No daemon ever reaches parameters on a GPU itself. Their address must stay the same, and CUDA IPC cannot
 * put new memory at an old address, so they could not be taken back from a daemon that has been replaced. A
 * shard writes to a staging buffer instead, which can.
 *
 * Every call has finished with the GPU when it returns. Those without an `err` end the worker if the GPU
 * fails. */
#pragma once

#include "proto/region.h"
#include "worker/lib/session.h"

struct dsp_vectors {
    struct dsp_session *session;
    bool update_on_workers; /* Pulls bring the mean gradient, so `params` is `gradient`. */
    uint64_t openings;      /* How often they have been opened again. */
    struct dsp_region region;
    float *params, *gradient; /* The caller's: the GPU's if there is one, and otherwise the region's. */

    struct dsp_device *gpu;
    struct dsp_binned *gpu_bins; /* Of a reproducible job. They always travel through the region. */
    float *staging;              /* Laid out like `params`. NULL unless a shard has it or may be given it. */
    bool pinned;                 /* The region is. */
    enum {
        DSP_UCX_UNTRIED,
        DSP_UCX_STAGED,
        DSP_UCX_DIRECT
    } messages; /* Whether UCX takes the GPU's memory. */
};

/* `gpu` is as in struct dsp_model. It takes seconds for a large model, and needs no lock. Close them either
 * way. */
enum dsp_status dsp_vectors_open(struct dsp_vectors *v, const struct dsp_layout *layout, uint32_t gpu,
                                 bool share, struct dsp_error *err);
void dsp_vectors_close(struct dsp_vectors *v);

/* Replaces them by zeroed ones of another layout. No transfer may be using them, and the progress thread has
 * the loop meanwhile. */
enum dsp_status dsp_vectors_reopen(struct dsp_vectors *v, const struct dsp_layout *layout, bool share,
                                   struct dsp_error *err);

/* Makes `staging` if it is missing, with room after it for the value by which a shard checks its mapping. */
enum dsp_status dsp_vectors_make_staging(struct dsp_vectors *v, struct dsp_error *err);
void dsp_vectors_drop_staging(struct dsp_vectors *v);

/* Registers the region with UCX, unless that has been done. Messages that go straight to the GPU may need
 * none of it. The progress thread has the loop meanwhile, so no vector may be on its way. */
enum dsp_status dsp_vectors_register(struct dsp_vectors *v, struct dsp_error *err);

/* Moves to new memory wherever a daemon might still write. The parameters stay, and the host's gradient is
 * cleared. The region is no longer registered, so no transfer may be using it. */
enum dsp_status dsp_vectors_renew(struct dsp_vectors *v, struct dsp_error *err);

/* Each copies a range between the GPU and the place where that path has it. Without a GPU they do nothing. */
void dsp_vectors_export_parameters(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent);
void dsp_vectors_export_gradient(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent);
void dsp_vectors_import_parameters(struct dsp_vectors *v, Dsp__DataPath path, struct dsp_extent extent);

/* Of the gradient or, in a reproducible job, of the bins as they were last exported. */
double dsp_vectors_squared_norm(struct dsp_vectors *v);

/* It may run the loop. */
void dsp_vectors_clear_gradient(struct dsp_vectors *v);

/* For a reproducible job: adds the gradient to the bins, as dsp_fold() does, and clears it. */
void dsp_vectors_fold_gradient(struct dsp_vectors *v, bool accumulate);
