#include "worker/lib/push.h"

/* As messages. */

static const void *values_of(const struct dsp_route_chunk *c)
{
    const struct dsp_vectors *v = c->route->exchange->vectors;
    if (c->packet.type == DSP_BINNED)
        return v->bins + c->at.in_vector;
    return (c->packet.kind == DSP_PACKET_INIT_PUSH ? v->params : v->gradient) + c->at.in_vector;
}

/* Returns false if no chunk is ready. A GPU stages a window of them ahead of those on the network. */
static bool stage_chunk(struct dsp_route *r)
{
    struct dsp_exchange *x = r->exchange;
    struct dsp_packet packet = r->push.packet;
    packet.chunk = (uint32_t)r->push.chunks_unsent - 1;
    if (r->push.chunks_unsent == 0 ||
        r->push.chunks_out >= (x->vectors->gpu ? 2 : 1) * (size_t)DSP_PACKET_WINDOW ||
        dsp_slice_chunk(&r->slice, packet.type, packet.chunk).in_vector < packet.ready_from)
        return false;
    struct dsp_route_chunk *c = dsp_route_chunk_new(r, &packet);
    if (!c)
        return false;
    if (dsp_dtype_is_quantized(packet.type))
        dsp_feedback_quantize(&r->push.feedback, packet.stamp.step, r->slice.count, c->at.in_slice,
                              c->buffer->bytes, packet.type, values_of(c), c->at.count);
    else if (c->buffer)
        dsp_staging_fill(&x->staging, c->buffer, packet.type, values_of(c), c->at.count, 1 / packet.scale);
    STAILQ_INSERT_TAIL(&r->push.staged, c, next);
    r->push.staged_count++;
    r->push.chunks_unsent--;
    r->push.chunks_out++;
    return true;
}

static struct dsp_route_chunk *take_staged(struct dsp_route *r)
{
    struct dsp_route_chunk *c = STAILQ_FIRST(&r->push.staged);
    STAILQ_REMOVE_HEAD(&r->push.staged, next);
    r->push.staged_count--;
    return c;
}

void dsp_route_drop_push(struct dsp_route *r)
{
    r->push.chunks_unsent = 0;
    r->push.chunks_out -= r->push.staged_count;
    while (r->push.staged_count > 0)
        dsp_route_chunk_free(take_staged(r));
}

static void send_more(struct dsp_route *r);

/* A send fails only with its link, which says so itself. */
static void on_sent(void *chunk, DSP_UNUSED bool ok)
{
    struct dsp_route_chunk *c = chunk;
    struct dsp_route *r = c->route;
    r->exchange->session->bytes_sent += dsp_dtype_bytes(c->packet.type, c->at.count);
    dsp_route_chunk_free(c);
    r->exchange->moves++;
    if (--r->push.chunks_out == 0) {
        r->push.busy_s = dsp_now_s() - r->pushes.started_s;
        if (r->push.chunks_unsent == 0)
            dsp_stopwatch_stop(&r->pushes);
    }
    send_more(r);
}

static void send_more(struct dsp_route *r)
{
    while (dsp_route_link(r, false) && stage_chunk(r))
        continue;
    while (r->push.staged_count > 0 && r->push.chunks_out - r->push.staged_count < DSP_PACKET_WINDOW) {
        struct dsp_route_chunk *c = STAILQ_FIRST(&r->push.staged);
        if (c->buffer)
            dsp_staging_await(&r->exchange->staging, c->buffer);
        if (!dsp_route_link(r, false))
            return;
        dsp_link_send(dsp_route_link(r, false), &c->packet, c->buffer ? c->buffer->bytes : values_of(c),
                      dsp_dtype_bytes(c->packet.type, c->at.count), dsp_route_chunk_memory(c), on_sent,
                      take_staged(r));
    }
}

/* On any path. */

static void begin(struct dsp_route *r, struct dsp_packet packet, bool relayed)
{
    dsp_route_drop_push(r);
    packet.shard = (uint16_t)r->slice.shard;
    packet.ready_from = r->slice.total;
    r->push.packet = packet;
    r->push.relayed = relayed;
    r->push.busy_s = 0;
    r->pushes.started_s = dsp_now_s();
    if (dsp_route_path(r, relayed) == DSP__DATA_PATH__MESSAGES)
        r->push.chunks_unsent = dsp_slice_chunks(&r->slice, packet.type);
}

/* A shard that has mapped the worker's memory reads it only at the end, so it is told nothing sooner. */
static void release(struct dsp_route *r, size_t from)
{
    struct dsp_packet *packet = &r->push.packet;
    Dsp__DataPath path = dsp_route_path(r, r->push.relayed);
    if (from >= packet->ready_from)
        return;
    struct dsp_extent released = {from, packet->ready_from - from};
    packet->ready_from = from;
    if (path == DSP__DATA_PATH__MESSAGES) {
        if (r->push.chunks_out ==
            0) /* An early push's waits for the backward pass are not the link's time. */
            r->pushes.started_s = dsp_now_s() - r->push.busy_s;
        send_more(r);
        return;
    }
    if (from == 0)
        r->exchange->session->bytes_sent += dsp_route_mapped_bytes(r, r->push.relayed, packet->type);
    if (path == DSP__DATA_PATH__SHARED_MEMORY)
        dsp_vectors_export(r->exchange->vectors, packet->kind == DSP_PACKET_INIT_PUSH, &r->slice, released);
    if (dsp_route_link(r, r->push.relayed) && (r->push.relayed || from == 0))
        dsp_link_notify(dsp_route_link(r, r->push.relayed), packet);
}

void dsp_exchange_push_parameters(struct dsp_exchange *x)
{
    DSP_EACH_ROUTE(r, x) {
        begin(r, (struct dsp_packet){DSP_PACKET_INIT_PUSH, x->session->stamp, .scale = 1}, false);
        release(r, 0);
        if (!dsp_dtype_rounds_pulls(
                x->broadcast_type)) /* Otherwise it must pull rounded values, like the other workers. */
            r->version = 0;
    }
}

void dsp_exchange_push_gradient(struct dsp_exchange *x, struct dsp_stamp stamp, double weight,
                                size_t ready_from)
{
    DSP_EACH_ROUTE(r, x) {
        const struct dsp_stamp *last = &r->push.packet.stamp;
        if (r->push.packet.kind != DSP_PACKET_PUSH || last->step != stamp.step ||
            last->attempt != stamp.attempt) {
            bool relayed = x->relays_push && dsp_route_has_relay(r);
            float scale = relayed ? (float)weight : dsp_push_scale(x->push_type, weight);
            begin(r, (struct dsp_packet){DSP_PACKET_PUSH, stamp, .type = x->push_type, .scale = scale},
                  relayed);
        }
        release(r, ready_from);
    }
}
