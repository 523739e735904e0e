/* What every part of a shard works with: its slice, its device's work queue, its transport, and the way to
 * its head. */
#pragma once

#include "server/io/work_queue.h"
#include "server/shard/buffer_pool.h"
#include "server/shard/shard.h"

/* A notice around one message, as with DSP_FRAME. */
#define DSP_NOTICE(KIND, field, message) \
    (&(Dsp__Notice){DSP_MESSAGE(notice), .what_case = DSP__NOTICE__WHAT_##KIND, .field = (message)})

struct dsp_shard_core {
    struct dsp_shard_setup setup;
    enum { DSP_SHARD_SERVING, DSP_SHARD_FAILED, DSP_SHARD_CLOSING } state; /* It only ever rises. */
    struct dsp_ucx *ucx;
    struct dsp_transport *transport;

    /* Two daemons may relay for each other, so sends that wait must not hold what receives need. */
    struct dsp_buffer_pool *buffers, *relay_buffers;

    /* These belong to op.c. */
    struct dsp_work_queue *queue, *waits; /* The second is NULL for a device that needs no waiting. */
    size_t device_work;                   /* How many ops are on them. */
    STAILQ_HEAD(, dsp_op) deferred;
    size_t deferred_out;

    /* As the last `init` gave them. */
    uint64_t incarnation; /* 0 before the first. */
    struct dsp_slice slice;
    struct dsp_store_shape shape;
    enum dsp_dtype push_type, broadcast_type;

    /* How many steps the parameters have been through, counting updates that the device has yet to make. Any
     * read is queued behind what it needs of those, and so sees this version. */
    uint64_t version;
    uint64_t pushed_step; /* The last for which anything was pushed. */

    /* Only the work queue touches these. */
    struct dsp_store store;
    bool store_is_reserved; /* It was opened ahead of an `init`, and is still all zeros. */
    struct dsp_error store_error;
};

/* Sends a notice to on_notice() in head/dispatch.c, by way of head/shards.c or shard_server.c. The head may
 * answer with commands before this returns, so never call it from inside a command. */
static inline void dsp_shard_notify(const struct dsp_shard_core *c, const Dsp__Notice *notice,
                                    struct dsp_stamp stamp)
{
    if (c->state != DSP_SHARD_CLOSING)
        c->setup.notice(c->setup.owner, notice, stamp);
}

/* The most chunks that a vector from a worker can have. */
static inline size_t dsp_shard_most_chunks(const struct dsp_shard_core *c)
{
    return dsp_slice_chunks(&c->slice, c->shape.norm_block ? DSP_BINNED : DSP_F32);
}
