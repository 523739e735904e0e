#include "worker/lib/pull.h"

static uint64_t usable_version(const struct dsp_route *r, bool exact)
{
    return exact && dsp_dtype_rounds_pulls(r->pull.packet.type) ? DSP_NO_VERSION : r->version;
}

bool dsp_exchange_has(const struct dsp_exchange *x, uint64_t version, bool exact)
{
    for (size_t i = 0; i < x->route_count && version != DSP_NO_VERSION; i++)
        if (x->routes[i].pull.unanswered || usable_version(&x->routes[i], exact) != version)
            return false;
    return true;
}

/* A worker that gets more work in the open step after its push needs the old version again. A pull for that
 * withdraws the one for the next version, and so must go the same way. */
void dsp_exchange_pull(struct dsp_exchange *x, uint64_t version, bool exact)
{
    DSP_ASSERT(dsp_session_has_joined(x->session));
    DSP_EACH_ROUTE(r, x) {
        uint64_t have = usable_version(r, exact);
        if (r->pull.unanswered ? r->pull.packet.stamp.step <= version
                               : have != DSP_NO_VERSION && have >= version)
            continue;
        struct dsp_packet packet = {
            DSP_PACKET_PULL,
            x->session->stamp,
            .type = exact && dsp_dtype_rounds_pulls(x->broadcast_type) ? DSP_F32 : x->broadcast_type,
            .serial = r->pull.packet.serial + 1,
            .have_version = have,
            .shard = (uint16_t)r->slice.shard};
        packet.stamp.step = version;
        bool relayed = r->pull.unanswered ? r->pull.relayed : x->relays_pulls && dsp_route_has_relay(r);
        r->pull = (struct dsp_route_pull){.unanswered = true, relayed, packet};
        dsp_link_notify(dsp_route_link(r, relayed), &packet);
    }
}

static void on_received(void *chunk, bool ok)
{
    struct dsp_route_chunk *c = chunk;
    struct dsp_route *r = c->route;
    struct dsp_exchange *x = r->exchange;
    float *params = x->vectors->params + c->at.in_vector;
    if (ok && dsp_dtype_is_quantized(c->packet.type))
        dsp_dequantize(params, true, c->buffer->bytes, c->packet.type, c->at.count);
    else if (ok && c->buffer)
        dsp_staging_empty(&x->staging, c->buffer, c->packet.type, params, c->at.count);
    x->moves++;
    x->session->bytes_received += dsp_dtype_bytes(c->packet.type, c->at.count);
    if (ok && ++r->pull.chunks_in == dsp_slice_chunks(&r->slice, c->packet.type)) {
        dsp_vectors_sync(x->vectors);
        dsp_stopwatch_stop(&r->pulls);
        r->version = r->pull.version;
        r->pull.unanswered = false;
    }
    dsp_route_chunk_free(c);
}

static void receive_chunk(struct dsp_route *r, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_exchange *x = r->exchange;
    if (r->pull.chunks_begun == 0) /* Until then, it was waiting for the update. */
        r->pulls.started_s = dsp_now_s();
    bool agrees = r->pull.chunks_begun++ == 0 || r->pull.version == packet->stamp.step;
    agrees &= !dsp_dtype_is_quantized(packet->type) || packet->have_version == r->pull.packet.have_version;
    r->pull.version = agrees ? packet->stamp.step : DSP_NO_VERSION;
    r->version = DSP_NO_VERSION;
    struct dsp_route_chunk *c = dsp_route_chunk_new(r, packet);
    if (c)
        dsp_transport_receive(x->session->transport, payload,
                              c->buffer ? c->buffer->bytes : x->vectors->params + c->at.in_vector,
                              dsp_route_chunk_memory(c), on_received, c);
    else
        dsp_transport_decline(x->session->transport, payload);
}

void dsp_route_on_values(struct dsp_route *r, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_session *s = r->exchange->session;
    Dsp__DataPath path = dsp_route_path(r, r->pull.relayed);
    if (!r->pull.unanswered || packet->serial != r->pull.packet.serial) {
        dsp_transport_decline(s->transport, payload);
    } else if (!payload.descriptor) {
        bool has_written = packet->stamp.step != r->pull.packet.have_version;
        s->bytes_received += has_written ? dsp_route_mapped_bytes(r, r->pull.relayed, packet->type) : 0;
        if (has_written && path == DSP__DATA_PATH__SHARED_MEMORY)
            dsp_vectors_import(r->exchange->vectors, &r->slice);
        r->version = packet->stamp.step;
        r->pull.unanswered = false;
    } else if (path == DSP__DATA_PATH__MESSAGES && dsp_pull_takes(&r->pull.packet, packet->type) &&
               dsp_slice_has_chunk(&r->slice, packet->type, packet->chunk, payload.size)) {
        receive_chunk(r, packet, payload);
    } else {
        dsp_transport_decline(s->transport, payload);
        dsp_session_end(
            s, &(struct dsp_error){DSP_ERR_PROTOCOL, "a shard sent a chunk that does not fit the model"});
    }
}
