/* The worker's parameters and gradient. They are in a region of host memory or, if the caller asked for that,
 * on a GPU. The region is then only a stop on the way to a daemon that cannot reach that GPU, and takes no
 * memory unless there is one.
 *
 * Every call has finished with the GPU when it returns. Those without an `err` end the worker if the GPU
 * fails. */
#pragma once

#include "proto/lending.h"
#include "proto/region.h"
#include "proto/slice.h"
#include "worker/lib/session.h"

struct dsp_vectors {
    struct dsp_session *session;
    bool update_on_workers; /* Pulls bring the mean gradient, so `params` is `gradient`. */
    uint64_t openings;      /* How often they have been opened again. */
    struct dsp_region region;
    float *params, *gradient; /* The caller's: the GPU's if there is one, and otherwise the region's. */
    struct dsp_binned *bins;  /* Likewise. Only a reproducible job has them. */

    struct dsp_device *gpu;
    /* What pulls write and what pushes read. The second is empty if they are the same. */
    struct dsp_shared_memory shared_params, shared_sums;
    struct dsp_lender *lender; /* Of those, or NULL. */
    struct dsp_error not_lent; /* Why they never will be, if so. */
    float probe;
    enum { DSP_REGION_UNUSED, DSP_REGION_COMMITTED, DSP_REGION_PINNED } region_use;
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

/* For a forked child, whose copies of the descriptors would keep the GPU's memory in use. */
void dsp_vectors_disown(const struct dsp_vectors *v);

void dsp_vectors_stop_lending(struct dsp_vectors *v);

/* For a worker on a GPU: commits the region and pins it, unless that has been done. It takes seconds for a
 * large model, so the progress thread has the loop meanwhile. */
enum dsp_status dsp_vectors_use_region(struct dsp_vectors *v, struct dsp_error *err);

/* Registers what messages use of the region with UCX, unless that has been done. The progress thread has the
 * loop meanwhile, so no vector may be on its way. */
enum dsp_status dsp_vectors_register(struct dsp_vectors *v, struct dsp_error *err);

/* Whether UCX can be given the vectors themselves for messages of that type. */
static inline bool dsp_vectors_go_straight(const struct dsp_vectors *v, enum dsp_dtype type)
{
    return v->gpu ? type == DSP_F32 && v->messages == DSP_UCX_DIRECT : dsp_dtype_size(type) >= sizeof(float);
}

/* Moves to new memory wherever a daemon might still write. The parameters stay, and the host's gradient is
 * cleared. Nothing is registered any more, so no transfer may be under way. */
enum dsp_status dsp_vectors_renew(struct dsp_vectors *v, struct dsp_error *err);

/* These do nothing without a GPU. The first waits for it. The second copies what a slice has within an extent
 * of the sum, or of the parameters, to the region. The third copies the slice's parameters from there. */
void dsp_vectors_sync(struct dsp_vectors *v);
void dsp_vectors_export(struct dsp_vectors *v, bool parameters, const struct dsp_slice *slice,
                        struct dsp_extent extent);
void dsp_vectors_import(struct dsp_vectors *v, const struct dsp_slice *slice);

/* Of the gradient or, in a reproducible job, of the bins. No micro-batch may be adding to either. */
double dsp_vectors_squared_norm(struct dsp_vectors *v);

/* It may run the loop. */
void dsp_vectors_clear_gradient(struct dsp_vectors *v);

/* For a reproducible job: adds the gradient to the bins, as dsp_fold() does, and clears it. */
void dsp_vectors_fold_gradient(struct dsp_vectors *v, bool accumulate);
