/* An op is one piece of a daemon's work, such as adding a chunk or updating a stripe. It may wait for a
 * buffer, then for the network, and then for the device, and it keeps its peer alive throughout.
 *
 * The work queue only enqueues an op's work on a GPU. A second thread waits for that work to end, so the GPU
 * has the next chunk before it is done with the last. Ops end in the order in which they were run. */
#pragma once

#include "server/shard/peer.h"

struct dsp_op;
typedef enum dsp_status dsp_op_work_fn(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err);
typedef void dsp_op_done_fn(struct dsp_op *op);

struct dsp_op {
    struct dsp_shard_core *core;
    struct dsp_peer *peer;    /* May be NULL. */
    struct dsp_packet packet; /* For a command, only its stamp is set. */
    struct dsp_payload payload;
    struct dsp_stretch at;
    bool accumulate; /* As in dsp_store_add(). */
    struct dsp_buffer buffer;

    dsp_op_work_fn *work;
    dsp_op_done_fn *done;
    bool was_deferred;
    STAILQ_ENTRY(dsp_op) next_deferred;
    struct dsp_device_event *event;
    struct dsp_error fault; /* Of the device. */
};

/* `size` allows a larger struct that starts with the op. */
void *dsp_op_new(struct dsp_shard_core *c, struct dsp_peer *peer, size_t size);
void dsp_op_free(struct dsp_op *op);

/* Calls `granted` with the op once it has a buffer for its peer, which may be at once. */
void dsp_op_request_buffer(struct dsp_op *op, void (*granted)(void *op));

/* Runs `work` on the work queue, unless it is NULL or the device has failed. `done` follows on the loop, once
 * the device has finished. */
void dsp_op_run(struct dsp_op *op, dsp_op_work_fn *work, dsp_op_done_fn *done);

/* Deferred ops are the parts of a pass over the slice, in order. They go to the work queue one at a time, so
 * that others can overtake the rest. An op that is run as above overtakes none. */
void dsp_op_defer(struct dsp_op *op, dsp_op_work_fn *work, dsp_op_done_fn *done);

/* Runs an op that needs only so many of the slice's first elements, ahead of the parts beyond them. */
void dsp_op_run_needing(struct dsp_op *op, size_t count, dsp_op_work_fn *work, dsp_op_done_fn *done);

/* Sends a notice in answer to a command, which may not be done from inside one. It is copied. */
void dsp_op_notify(struct dsp_shard_core *c, const Dsp__Notice *notice, struct dsp_stamp stamp);

enum dsp_status dsp_op_queues_open(struct dsp_daemon_core *d, struct dsp_error *err);
bool dsp_op_queues_are_busy(const struct dsp_daemon_core *d);

/* Ends every op that has been run or deferred. The daemon must be closing. */
void dsp_op_queues_close(struct dsp_daemon_core *d);
