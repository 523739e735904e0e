/* What the parts of a relay share. relay.h says what a relay is. */
#pragma once

#include "cpu/quantize.h"
#include "server/shard/op.h"

/* A worker of the node, as far as one distant shard goes. */
struct dsp_relay_client {
    struct dsp_peer *peer;
    bool is_member;         /* Of the sum that the head last asked for. */
    struct dsp_packet push; /* Its latest. */

    struct dsp_packet pull; /* Likewise. */
    bool is_waiting;        /* For an answer to that. */
    bool is_recipient;      /* Of the chunks that are arriving, which may answer an earlier pull. */
    uint64_t written;       /* The newest version of which it has been written any part. */
};

/* A distant shard, and the relay's link to it. */
struct dsp_upstream {
    struct dsp_relay *relay;
    struct dsp_slice slice;
    struct dsp_link *link; /* NULL once the relay is closed. */
    bool is_proven;
    struct dsp_relay_client *clients;
    size_t client_count, client_capacity;

    struct {
        struct dsp_stamp attempt;
        size_t chunks_unsent, ops_out;
        struct dsp_feedback feedback; /* Only the work queue touches it. */
    } push;

    struct {
        enum { DSP_UPSTREAM_IDLE, DSP_UPSTREAM_ASKED, DSP_UPSTREAM_RECEIVING } state;
        struct dsp_packet request;
        size_t chunks_in;
        uint64_t version; /* Of the chunks so far, or DSP_NO_VERSION if they differ. */
        uint64_t newest;  /* No worker has been written a later version from here. */
    } pull;
};

#define DSP_EACH_CLIENT(client, upstream)                          \
    for (struct dsp_relay_client * (client) = (upstream)->clients; \
         (client) && (client) < (upstream)->clients + (upstream)->client_count; (client)++)

struct dsp_relay {
    struct dsp_shard_core *core;
    struct dsp_stamp stamp;          /* The incarnation, and its credential. */
    struct dsp_transport *transport; /* Its own, as a worker has one for each session. */
    struct dsp_buffer_user buffers;
    struct dsp_upstream *upstreams;
    size_t upstream_count, unproven;
    uint64_t moves;      /* How many chunks have left or arrived. */
    uint64_t moves_told; /* The same with the transport's own, when the head was last told. */
};

/* A chunk on its way between a shard and the memory of several workers. */
struct dsp_relay_op {
    struct dsp_op op;
    struct dsp_upstream *upstream;
    bool binned;
    size_t worker_count;
    const struct dsp_peer_memory *workers[]; /* A peer's memory is closed after all work that was run. */
};

/* Makes the op for the chunk that `packet` names, with room for every client that there is now. It calls
 * `granted` with the op once that has a buffer, or once the relay is closed. */
void dsp_upstream_begin_chunk(struct dsp_upstream *u, const struct dsp_packet *packet,
                              struct dsp_payload payload, void (*granted)(void *op));

/* Adds the worker if it is new. The result is good until the next is added or removed. */
struct dsp_relay_client *dsp_upstream_client(struct dsp_upstream *u, struct dsp_peer *p);

/* Returns what there was of it, without the peer. */
struct dsp_relay_client dsp_upstream_remove_client(struct dsp_upstream *u, const struct dsp_peer *p);

/* Tells the head, which may close the relay at once. */
void dsp_upstream_notify_down(void *upstream, const struct dsp_error *why);
