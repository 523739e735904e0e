/* What every part of a shard works with: its slice and its transport, and its daemon's device, queues and way
 * to the head. */
#pragma once

#include "server/io/work_queue.h"
#include "server/shard/buffer_pool.h"
#include "server/shard/setup.h"

/* A notice around one message, as with DSP_FRAME. */
#define DSP_NOTICE(KIND, field, message) \
    (&(Dsp__Notice){DSP_MESSAGE(notice), .what_case = DSP__NOTICE__WHAT_##KIND, .field = (message)})

/* What the copies of one daemon share. */
struct dsp_daemon_core {
    struct dsp_daemon_setup setup;
    enum { DSP_DAEMON_SERVING, DSP_DAEMON_FAILED, DSP_DAEMON_CLOSING } state; /* It only ever rises. */
    struct dsp_ucx *ucx;

    /* Two daemons may relay for each other, so sends that wait must not hold what receives need. */
    struct dsp_buffer_pool *buffers, *relay_buffers;

    struct dsp_work_queue *queue, *waits; /* The second is NULL for a device that needs no waiting. */
    size_t device_work;                   /* How many ops are on them. */

    struct dsp_work_queue *disk; /* NULL until it has a part of a checkpoint to write. */
    bool fetch_moved;            /* As in a Pong. */
};

struct dsp_shard_core {
    struct dsp_daemon_core *daemon;
    uint32_t copy; /* Its number there. */
    struct dsp_transport *transport;

    /* These belong to op.c. */
    STAILQ_HEAD(, dsp_op) deferred;
    size_t deferred_out;

    /* As the last `init` gave them. */
    uint64_t incarnation; /* 0 before the first. */
    struct dsp_slice slice;
    struct dsp_store_shape shape;
    enum dsp_dtype push_type, broadcast_type;
    bool is_replica;

    /* How many steps the parameters have been through, counting updates that the device has yet to make. Any
     * read is queued behind what it needs of those, and so sees this version. */
    uint64_t version;
    uint64_t delta_base;  /* The version to which the store's delta adds, or DSP_NO_VERSION if it has none. */
    uint64_t pushed_step; /* The last for which anything was pushed. */

    /* Lamb's first pass changes the moments, so it is made once, and a head that asks again gets these. */
    struct {
        uint64_t step;
        struct dsp_norms *norms;
        size_t count;
    } lamb;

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
    Dsp__Notice signed_notice = *notice;
    signed_notice.copy = c->copy;
    if (c->daemon->state != DSP_DAEMON_CLOSING)
        c->daemon->setup.notice(c->daemon->setup.owner, &signed_notice, stamp);
}

/* Whether what the device gives can be believed, and is still wanted. */
static inline bool dsp_shard_is_serving(const struct dsp_shard_core *c)
{
    return c->daemon->state == DSP_DAEMON_SERVING;
}

/* The most chunks that a vector from a worker can have. */
static inline size_t dsp_shard_most_chunks(const struct dsp_shard_core *c)
{
    return dsp_slice_chunks(&c->slice, c->shape.norm_block ? DSP_BINNED : DSP_F32);
}
