/* What the shard's files share:
 *
 *     shard.c   its life, and the head's orders
 *     peers.c   admitted workers
 *     intake.c  their pushes
 *     outlet.c  their pulls
 *     passes.c  measuring and updating
 *     errand.c  the unit of work that all of those use
 */
#pragma once

#include "server/lane.h"
#include "server/shard/reach.h"
#include "server/shard/shard.h"

/* Chunks pass through this many buffers, however many workers there are; see errand.c for the exception. */
#define DSP_SHARD_BUFFERS 16

/* An admitted worker. It lives on after it is revoked, for as long as an errand holds it. */
struct dsp_peer {
    struct dsp_shard *shard;
    unsigned references;
    uint64_t credential;
    struct dsp_link *link;  /* NULL once revoked. */
    struct dsp_reach reach; /* The lane opens it before the worker is welcomed, and closes it once revoked. */
    bool supplying;
    int buffers_out;

    /* The vector that it is sending. */
    uint8_t *offered; /* Per chunk. */
    size_t chunks_in;
    struct dsp_part in_place; /* `values` is NULL until it has pushed that way. */

    /* The pull that is waiting, and the one being answered. */
    struct dsp_packet pull;
    bool pull_waiting;
    uint32_t serial;
    enum dsp_dtype type;
    size_t chunks_unsent, errands_out;
};

/* Something to do on the lane, perhaps for a peer, perhaps with a buffer. */
struct dsp_errand {
    struct dsp_chore chore;
    struct dsp_shard *shard;
    struct dsp_peer *peer;
    struct dsp_packet packet; /* Or only its stamp, for an order. */
    struct dsp_payload payload;
    struct dsp_extent extent;
    bool keep;
    void *buffer;
    STAILQ_ENTRY(dsp_errand) next;

    enum dsp_status (*work)(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err);
    void (*then)(struct dsp_errand *e);
    struct dsp_error error; /* Of `work`. */
};

struct dsp_shard {
    struct dsp_shard_setup setup;
    ucp_context_h context;
    struct dsp_transport *transport;
    struct dsp_lane *lane;
    bool closing;
    bool failed;

    struct dsp_peer **peers; /* By worker; NULL where there is none. */
    size_t peer_count, peer_capacity;

    uint64_t incarnation; /* 0 until it is founded. */
    uint16_t index;
    size_t total, offset; /* The whole vector's length, and where in it the slice starts. */
    struct dsp_store_shape shape;
    enum dsp_dtype broadcast_type;
    uint64_t version; /* Counting the updates that are still on the lane, since reads queue behind them. */

    struct dsp_stamp attempt; /* The latest for which anything was pushed. */
    bool gathering;           /* It has not been measured. */
    uint8_t *summed;          /* Per chunk: whether the sum holds anything of it. */

    float (*buffers)[DSP_CHUNK_ELEMENTS]; /* DSP_SHARD_BUFFERS of them. */
    void *spare_buffers[DSP_SHARD_BUFFERS];
    size_t spare_count;
    int buffers_out, extra_buffers;
    size_t errands_on_lane;
    uv_timer_t stall_timer;
    bool handing_out, buffers_pinned;
    STAILQ_HEAD(, dsp_errand) buffer_queue;

    /* The lane's alone. */
    struct dsp_store store;
    struct dsp_error store_error;
};

/* The most that a vector from a worker can have. */
static inline size_t dsp_shard_most_chunks(const struct dsp_shard *s)
{
    return dsp_chunk_count(s->shape.count, s->shape.norm_block ? DSP_BINNED : DSP_F32);
}

/* A notice around one message, as with DSP_FRAME. */
#define DSP_NOTICE(KIND, field, message)                               \
    (&(Dsp__Notice){PROTOBUF_C_MESSAGE_INIT(&dsp__notice__descriptor), \
                    .what_case = DSP__NOTICE__WHAT_##KIND, .field = (message)})

/* shard.c */

/* Never from inside one of the owner's calls. */
void dsp_shard_notify(struct dsp_shard *s, const Dsp__Notice *notice, struct dsp_stamp stamp);

/* peers.c */

dsp_packet_fn dsp_peers_packet;
enum dsp_status dsp_peers_admit(struct dsp_shard *s, const Dsp__Admit *admit, struct dsp_stamp stamp,
                                struct dsp_error *err);

/* Returns NULL if that credential is not admitted. */
struct dsp_peer *dsp_peers_find(const struct dsp_shard *s, uint64_t credential);
void dsp_peer_revoke(struct dsp_peer *p);

/* Tells the head, which may revoke it at once. */
void dsp_peer_cut_off(void *peer, const struct dsp_error *why);

struct dsp_peer *dsp_peer_hold(struct dsp_peer *p);
void dsp_peer_release(struct dsp_peer *p);

/* passes.c */

void dsp_pass_measure(struct dsp_shard *s, struct dsp_stamp stamp);
enum dsp_status dsp_pass_update(struct dsp_shard *s, const Dsp__Update *order, bool only_lamb_norms,
                                struct dsp_stamp stamp, struct dsp_error *err);

/* errand.c */

/* Both use the device, so the lane must be idle. */
void dsp_errand_buffers_open(struct dsp_shard *s);
void dsp_errand_buffers_close(struct dsp_shard *s);

/* `size` allows a larger struct that starts with the errand. `peer` may be NULL. */
void *dsp_errand_new(struct dsp_shard *s, struct dsp_peer *peer, size_t size);
void dsp_errand_free(struct dsp_errand *e);

/* Calls `then` with `buffer` set, now or when one comes free. Buffers go to errands in the order of asking.
 */
void dsp_errand_get_buffer(struct dsp_errand *e, void (*then)(struct dsp_errand *e));

/* Runs `work` on the lane, unless it is NULL or the store has failed, and then `then` on the loop. */
void dsp_errand_run(struct dsp_errand *e,
                    enum dsp_status (*work)(struct dsp_errand *e, struct dsp_store *store,
                                            struct dsp_error *err),
                    void (*then)(struct dsp_errand *e));

/* intake.c */

/* Takes a SUPPLY or a PUSH. On failure the payload is still the caller's. */
enum dsp_status dsp_intake_packet(struct dsp_peer *p, const struct dsp_packet *packet,
                                  struct dsp_payload payload, struct dsp_error *err);

/* outlet.c */

/* Answers the peer's pull, if it has one and its time has come. */
void dsp_outlet_serve(struct dsp_peer *p);

/* Lets a commit answer a pull in its own pass. If this returns true, write the parameters to the peer's
 * reach and then call dsp_outlet_written(). */
bool dsp_outlet_claim(struct dsp_peer *p);
void dsp_outlet_written(struct dsp_peer *p, uint64_t version);
