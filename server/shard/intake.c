/* Taking vectors from workers. A chunk is added to the sum as it arrives. A push in place is only noted: the
 * sum of all of those is taken at the end, in the pass that measures it. */
#include <string.h>

#include "server/shard/internal.h"

static void reset(struct dsp_peer *p)
{
    memset(p->offered, 0, dsp_shard_most_chunks(p->shard));
    p->chunks_in = 0;
    p->in_place.values = NULL;
}

/* A push can overtake any word from the head, so it is the first push of an attempt that ends the one before.
 */
static void keep_up(struct dsp_shard *s, struct dsp_stamp stamp)
{
    if (stamp.step != s->version + 1 ||
        (stamp.step == s->attempt.step && stamp.attempt <= s->attempt.attempt))
        return;
    s->attempt = stamp;
    s->gathering = true;
    memset(s->summed, 0, dsp_shard_most_chunks(s));
    for (size_t w = 0; w < s->peer_count; w++)
        if (s->peers[w])
            reset(s->peers[w]);
}

/* Asked again after every wait, since the attempt may have been voided or the worker revoked meanwhile. */
static bool is_wanted(const struct dsp_peer *p, const struct dsp_packet *packet)
{
    const struct dsp_shard *s = p->shard;
    if (!p->link)
        return false;
    if (p->supplying)
        return packet->kind == DSP_PACKET_INIT_PUSH;
    return packet->kind == DSP_PACKET_PUSH && s->gathering && packet->stamp.step == s->attempt.step &&
           packet->stamp.attempt == s->attempt.attempt && !p->in_place.values;
}

/* It is enough that the work is on the lane: whatever this leads to will queue behind it. */
static void announce(struct dsp_peer *p, struct dsp_stamp stamp)
{
    p->supplying = false;
    dsp_shard_notify(p->shard, DSP_NOTICE(PUSHED, pushed, &(Dsp__Empty)DSP__EMPTY__INIT), stamp);
}

static enum dsp_status write_parameters(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    const struct dsp_reach *r = &e->peer->reach;
    return dsp_store_init_parameters(store, e->extent, e->buffer ? e->buffer : r->params,
                                     r->place == DSP__DATA_PATH__CUDA_IPC, err);
}

static enum dsp_status add_chunk(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    struct dsp_part part = {e->buffer, e->packet.type, e->packet.scale};
    return dsp_store_add(store, e->extent, e->keep, &part, 1, NULL, err);
}

static void on_received(void *errand, bool ok)
{
    struct dsp_errand *e = errand;
    struct dsp_peer *p = e->peer;
    if (!ok && p->link)
        dsp_peer_cut_off(p, &(struct dsp_error){DSP_ERR_LOST, "a transfer from it broke off"});
    if (!ok || !is_wanted(p, &e->packet)) {
        dsp_errand_free(e);
        return;
    }

    if (p->supplying) {
        dsp_errand_run(e, write_parameters, dsp_errand_free);
    } else {
        e->keep = e->shard->summed[e->packet.chunk];
        e->shard->summed[e->packet.chunk] = true;
        dsp_errand_run(e, add_chunk, dsp_errand_free);
    }
    if (++p->chunks_in == dsp_chunk_count(e->shard->shape.count, e->packet.type))
        announce(p, e->packet.stamp);
}

static void receive_chunk(struct dsp_errand *e)
{
    if (is_wanted(e->peer, &e->packet)) {
        dsp_transport_receive(e->shard->transport, e->payload, e->buffer, UCS_MEMORY_TYPE_HOST, on_received,
                              e);
    } else {
        dsp_transport_decline(e->shard->transport, e->payload);
        dsp_errand_free(e);
    }
}

static enum dsp_status take_chunk(struct dsp_peer *p, const struct dsp_packet *packet,
                                  struct dsp_payload payload, struct dsp_error *err)
{
    size_t chunks = dsp_chunk_count(p->shard->shape.count, packet->type);
    if (packet->chunk >= chunks || p->offered[packet->chunk])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent chunk %u of %zu out of turn", packet->chunk, chunks);
    struct dsp_extent extent = dsp_chunk_extent(p->shard->shape.count, packet->type, packet->chunk);
    if (payload.size != extent.count * dsp_dtype_size(packet->type))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent %zu bytes for %zu values", payload.size,
                        extent.count);

    p->offered[packet->chunk] = true;
    struct dsp_errand *e = dsp_errand_new(p->shard, p, sizeof *e);
    e->packet = *packet;
    e->payload = payload;
    e->extent = extent;
    dsp_errand_get_buffer(e, receive_chunk);
    return DSP_OK;
}

static void take_in_place(struct dsp_peer *p, const struct dsp_packet *packet)
{
    if (p->supplying) {
        struct dsp_errand *e = dsp_errand_new(p->shard, p, sizeof *e);
        e->extent.count = p->shard->shape.count;
        dsp_errand_run(e, write_parameters, dsp_errand_free);
    } else {
        p->in_place = (struct dsp_part){p->reach.gradient, packet->type, packet->scale};
    }
    announce(p, packet->stamp);
}

enum dsp_status dsp_intake_packet(struct dsp_peer *p, const struct dsp_packet *packet,
                                  struct dsp_payload payload, struct dsp_error *err)
{
    if (packet->kind == DSP_PACKET_PUSH)
        keep_up(p->shard, packet->stamp);
    if (!is_wanted(p, packet)) {
        dsp_transport_decline(p->shard->transport, payload);
        return DSP_OK;
    }
    if (p->supplying && packet->type != DSP_F32)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its initial parameters are not fp32");
    if (!p->supplying && (packet->type == DSP_BINNED) != (p->shard->shape.norm_block > 0))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the job takes no %s pushes", dsp_dtype_name(packet->type));
    if (!p->reach.params == !payload.descriptor)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it did not use the data path that it was given");
    if (payload.descriptor)
        return take_chunk(p, packet, payload, err);
    take_in_place(p, packet);
    return DSP_OK;
}
