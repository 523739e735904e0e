/* The workers that a daemon has admitted, and the relays of other nodes, which it treats alike. A peer lives
 * on after it is revoked, for as long as an op refers to it. */
#pragma once

#include "proto/lending.h"
#include "server/shard/core.h"
#include "server/shard/memory.h"

struct dsp_peer {
    struct dsp_shard_core *core;
    unsigned references;
    uint64_t credential;
    struct dsp_link *link;         /* NULL once it is revoked. */
    struct dsp_peer_memory memory; /* The work queue opens it on admission, and closes it on revocation. */
    struct dsp_borrower *borrower; /* NULL unless that is waiting for descriptors. */
    struct dsp_buffer_user buffers;

    struct {
        bool is_init;     /* What it has to send is the job's initial parameters. */
        uint8_t *started; /* By chunk. */
        size_t chunks_in;
        bool is_mapped; /* It has pushed by memory that the shard has mapped. */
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
    } reader;            /* Its part in the pipe. */
};

struct dsp_peers {
    struct dsp_peer **items; /* In the order of their numbers, which is that of a sum's terms. */
    size_t count, capacity;
};

/* None may be added or removed meanwhile. */
#define DSP_EACH_PEER(p, all)                           \
    for (struct dsp_peer **p##_at = (all)->items, *(p); \
         p##_at && p##_at < (all)->items + (all)->count && ((p) = *p##_at); p##_at++)

/* Whether a peer has the number that is in this credential, which one that is added must not. */
bool dsp_peers_have_number(const struct dsp_peers *all, uint64_t credential);
void dsp_peers_add(struct dsp_peers *all, struct dsp_peer *p);
void dsp_peers_remove(struct dsp_peers *all, const struct dsp_peer *p);

/* Returns NULL if that credential is not admitted. */
struct dsp_peer *dsp_peers_find(const struct dsp_peers *all, uint64_t credential);

struct dsp_peer *dsp_peer_ref(struct dsp_peer *p);
void dsp_peer_unref(struct dsp_peer *p);

/* Tells the head, which may revoke the peer at once. */
void dsp_peer_notify_link_down(void *peer, const struct dsp_error *why);
