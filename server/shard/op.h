/* An op is one piece of a shard's work, such as adding a chunk or updating the slice. It may wait for a
 * buffer, then for the network, and then for the work queue, and it keeps its peer alive throughout. */
#pragma once

#include "server/shard/peer.h"

struct dsp_op;
typedef enum dsp_status dsp_op_work_fn(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err);

struct dsp_op {
    struct dsp_shard_core *core;
    struct dsp_peer *peer;    /* May be NULL. */
    struct dsp_packet packet; /* For a command, only its stamp is set. */
    struct dsp_payload payload;
    struct dsp_extent extent;
    bool accumulate; /* As in dsp_store_add(). */
    struct dsp_buffer buffer;

    dsp_op_work_fn *work;
    void (*done)(struct dsp_op *op);
    bool failed;
};

/* `size` allows a larger struct that starts with the op. */
void *dsp_op_new(struct dsp_shard_core *c, struct dsp_peer *peer, size_t size);
void dsp_op_free(struct dsp_op *op);

/* Calls `granted` with the op once it has a buffer, which may be at once. */
void dsp_op_request_buffer(struct dsp_op *op, void (*granted)(void *op));

/* Runs `work` on the work queue, unless it is NULL or the device has failed, and then `done` on the loop. */
void dsp_op_run(struct dsp_op *op, dsp_op_work_fn *work, void (*done)(struct dsp_op *op));
