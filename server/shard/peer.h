/* The workers that a shard has admitted. A peer lives on after it is revoked, for as long as an op refers to
 * it. */
#pragma once

#include "server/shard/core.h"
#include "server/shard/memory.h"

struct dsp_peer {
    struct dsp_shard_core *core;
    unsigned references;
    uint64_t credential;
    struct dsp_link *link;         /* NULL once it is revoked. */
    struct dsp_peer_memory memory; /* The work queue opens it on admission, and closes it on revocation. */
    struct dsp_buffer_user buffers;

    struct {
        bool is_init;     /* What it has to send is the job's initial parameters. */
        uint8_t *started; /* By chunk. */
        size_t chunks_in;
        struct dsp_part
            mapped; /* `values` is NULL unless it has pushed by memory that the shard has mapped. */
    } push;

    struct {
        bool waiting;
        struct dsp_packet request; /* The one that is waiting. */
        struct dsp_packet answer;  /* The header for the one that is being answered. */
        size_t chunks_unsent, ops_out;
    } pull;

    struct dsp_reader {
        enum { DSP_READER_NONE, DSP_READER_IDLE, DSP_READER_ASKING, DSP_READER_COPYING } state;
        uint32_t pieces; /* How many it has had. */
    } reader;            /* Its part in the relay. */
};

struct dsp_peers {
    struct dsp_peer **by_worker; /* NULL where there is none. */
    size_t count, capacity;
};

/* Returns NULL if that credential is not admitted. */
struct dsp_peer *dsp_peers_find(const struct dsp_peers *all, uint64_t credential);

struct dsp_peer *dsp_peer_ref(struct dsp_peer *p);
void dsp_peer_unref(struct dsp_peer *p);

/* Tells the head, which may revoke the peer at once. */
void dsp_peer_notify_link_down(void *peer, const struct dsp_error *why);
