/* The way to one shard, and what is on it. Only exchange.c, push.c and pull.c look inside. */
#pragma once

#include "cpu/quantize.h"
#include "proto/slice.h"
#include "worker/lib/echo.h"
#include "worker/lib/exchange.h"

/* The times of the last two transfers of one kind. The shorter counts, since a shard may have paused in one.
 */
struct dsp_stopwatch {
    double started_s, last_s[2];
    unsigned count;
};

static inline void dsp_stopwatch_stop(struct dsp_stopwatch *w)
{
    w->last_s[w->count++ % 2] = dsp_now_s() - w->started_s;
}

/* A chunk on its way, as a message. */
struct dsp_route_chunk {
    struct dsp_route *route;
    struct dsp_packet packet;
    struct dsp_stretch at;
    struct dsp_staging_buffer *buffer; /* NULL if UCX is given the worker's own vector. */
    STAILQ_ENTRY(dsp_route_chunk) next;
};

struct dsp_route {
    struct dsp_exchange *exchange;
    struct dsp_slice slice;
    Dsp__DataPath path;
    uint64_t version; /* Of the slice in the worker's parameters, or DSP_NO_VERSION. */
    struct dsp_echo echo;
    struct dsp_stopwatch pushes, pulls; /* Of messages only. */

    Dsp__DataPath relay_path; /* By messages if it has no relay. */
    size_t relay;             /* Among the session's links to relays. */

    struct {
        struct dsp_packet packet; /* A newer push replaces one that is under way. */
        bool relayed;
        size_t chunks_unsent, chunks_out; /* The second counts those that are staged. */
        double busy_s; /* For how long it has had chunks on the way, as of the last time that it had none. */
        STAILQ_HEAD(, dsp_route_chunk) staged;
        size_t staged_count;
        struct dsp_feedback feedback;
    } push;

    struct dsp_route_pull {
        bool unanswered, relayed;
        struct dsp_packet
            packet; /* Once it is answered, its type is what the slice was rounded to, if any. */
        size_t chunks_begun, chunks_in;
        uint64_t version; /* Of the chunks so far, or DSP_NO_VERSION if they differ. */
    } pull;
};

#define DSP_EACH_ROUTE(r, exchange)                   \
    for (struct dsp_route * (r) = (exchange)->routes; \
         (r) && (r) < (exchange)->routes + (exchange)->route_count; (r)++)

/* A delta does not, since the shard keeps what the workers get. */
static inline bool dsp_dtype_rounds_pulls(enum dsp_dtype type)
{
    return type == DSP_BF16 || type == DSP_F16;
}

static inline bool dsp_route_has_relay(const struct dsp_route *r)
{
    return r->relay_path != DSP__DATA_PATH__MESSAGES;
}

static inline Dsp__DataPath dsp_route_path(const struct dsp_route *r, bool relayed)
{
    return relayed ? r->relay_path : r->path;
}

/* What a transfer through mapped memory counts as: what the relay passes on, or else what the shard touches.
 */
static inline size_t dsp_route_mapped_bytes(const struct dsp_route *r, bool relayed, enum dsp_dtype type)
{
    return dsp_dtype_bytes(relayed || type == DSP_BINNED ? type : DSP_F32, r->slice.count);
}

/* Returns NULL once the session is down, which a failure of the GPU may cause in the middle of anything. */
static inline struct dsp_link *dsp_route_link(const struct dsp_route *r, bool relayed)
{
    const struct dsp_session *s = r->exchange->session;
    if (s->link_count == 0)
        return NULL;
    return relayed ? s->relay_links[r->relay].link : s->links[r->slice.shard].link;
}

/* Returns NULL if the worker has ended for want of a buffer. */
static inline struct dsp_route_chunk *dsp_route_chunk_new(struct dsp_route *r,
                                                          const struct dsp_packet *packet)
{
    struct dsp_route_chunk c = {r, *packet, .at = dsp_slice_chunk(&r->slice, packet->type, packet->chunk)};
    if (!dsp_vectors_go_straight(r->exchange->vectors, packet->type) &&
        !(c.buffer = dsp_staging_take(&r->exchange->staging)))
        return NULL;
    return dsp_duplicate(&c, sizeof c);
}

static inline ucs_memory_type_t dsp_route_chunk_memory(const struct dsp_route_chunk *c)
{
    return c->route->exchange->vectors->gpu && !c->buffer ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

static inline void dsp_route_chunk_free(struct dsp_route_chunk *c)
{
    dsp_staging_give_back(&c->route->exchange->staging, c->buffer);
    free(c);
}
