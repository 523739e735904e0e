#include "server/shard/node_pull.h"

#include "common/device_copies.h"

static void answer(const struct dsp_upstream *u, struct dsp_relay_client *client, uint64_t version,
                   enum dsp_dtype type)
{
    struct dsp_packet packet = client->pull;
    packet.kind = DSP_PACKET_VALUES;
    packet.stamp.step = version;
    packet.type = type;
    client->is_waiting = false;
    if (dsp_shard_is_serving(u->relay->core))
        dsp_link_notify(client->peer->link, &packet);
}

/* A worker withdraws a pull by asking for the version that it has. That needs no shard, unless a later one
 * may have been written over it. */
static bool has_it_already(const struct dsp_upstream *u, const struct dsp_packet *pull)
{
    return pull->have_version != DSP_NO_VERSION && pull->have_version >= pull->stamp.step &&
           pull->have_version >= u->pull.newest;
}

/* The version to which a delta could be added in the worker's memory, or DSP_NO_VERSION. Its pull may have
 * crossed what was written there since. */
static uint64_t base_of(const struct dsp_relay_client *client)
{
    bool is_sure = client->pull.have_version >= client->written &&
                   client->peer->memory.path == DSP__DATA_PATH__SHARED_MEMORY;
    return dsp_dtype_is_quantized(client->pull.type) && is_sure ? client->pull.have_version : DSP_NO_VERSION;
}

static uint64_t common_base(const struct dsp_upstream *u, const struct dsp_relay_client *any)
{
    DSP_EACH_CLIENT(client, u)
        if (client->is_waiting && base_of(client) != base_of(any))
            return DSP_NO_VERSION;
    return base_of(any);
}

/* The shard is asked for the oldest version that anybody wants, since a later one may be waiting for that
 * worker. */
void dsp_node_pull_advance(struct dsp_upstream *u)
{
    const struct dsp_relay_client *oldest = NULL;
    bool has_recipient = false;
    DSP_EACH_CLIENT(client, u) {
        has_recipient |= client->is_recipient;
        if (client->is_waiting && !client->is_recipient && has_it_already(u, &client->pull))
            answer(u, client, client->pull.have_version, client->pull.type);
        if (client->is_waiting && (!oldest || client->pull.stamp.step < oldest->pull.stamp.step))
            oldest = client;
    }
    if (u->pull.state == DSP_UPSTREAM_RECEIVING && !has_recipient)
        u->pull.state = DSP_UPSTREAM_IDLE;

    if (!u->link || !oldest || u->pull.state == DSP_UPSTREAM_RECEIVING)
        return;
    struct dsp_packet *request = &u->pull.request;
    uint64_t base = common_base(u, oldest);
    if (u->pull.state == DSP_UPSTREAM_ASKED && request->stamp.step == oldest->pull.stamp.step &&
        request->type == oldest->pull.type && request->have_version == base)
        return;
    *request = (struct dsp_packet){DSP_PACKET_PULL,           u->relay->stamp,
                                   .type = oldest->pull.type, .serial = request->serial + 1,
                                   .have_version = base,      .shard = (uint16_t)u->slice.shard};
    request->stamp.step = oldest->pull.stamp.step;
    u->pull.state = DSP_UPSTREAM_ASKED;
    dsp_link_notify(u->link, request);
}

/* A recipient goes on being written to, whatever it asks meanwhile. */
void dsp_node_pull_on_request(struct dsp_upstream *u, struct dsp_peer *p, const struct dsp_packet *packet)
{
    struct dsp_relay_client *client = dsp_upstream_client(u, p);
    client->pull = *packet;
    client->is_waiting = true;
    dsp_node_pull_advance(u);
}

static bool is_answered_by(const struct dsp_relay_client *client, uint64_t version, enum dsp_dtype type)
{
    return client->is_waiting && version != DSP_NO_VERSION && client->pull.stamp.step <= version &&
           dsp_pull_takes(&client->pull, type);
}

/* A chunk goes through receive_chunk() once it has a buffer, on_received(), write_chunk() on the work queue,
 * and on_written(). */

static bool is_wanted(const struct dsp_upstream *u, const struct dsp_packet *packet)
{
    return u->link && u->pull.state == DSP_UPSTREAM_RECEIVING && packet->serial == u->pull.request.serial;
}

/* If an update has overtaken the pull, its recipients go on waiting. */
static void on_written(struct dsp_op *op)
{
    struct dsp_upstream *u = ((struct dsp_relay_op *)op)->upstream;
    if (is_wanted(u, &op->packet) && ++u->pull.chunks_in == dsp_slice_chunks(&u->slice, op->packet.type)) {
        DSP_EACH_CLIENT(client, u) {
            if (client->is_recipient && is_answered_by(client, u->pull.version, op->packet.type))
                answer(u, client, u->pull.version, op->packet.type);
            client->is_recipient = false;
        }
        dsp_node_pull_advance(u);
    }
    dsp_op_free(op);
}

/* The chunk crosses to the device once, however many workers get it. */
static enum dsp_status write_chunk(struct dsp_op *op, struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    const struct dsp_relay_op *r = (struct dsp_relay_op *)op;
    struct dsp_device *d = store->device;
    void *values = op->buffer.bytes;
    if (dsp_dtype_is_quantized(op->packet.type)) {
        for (size_t i = 0; i < r->worker_count; i++)
            dsp_dequantize(r->workers[i]->params + op->at.in_vector, true, values, op->packet.type,
                           op->at.count);
        return DSP_OK;
    }
    if (d->sharing || op->packet.type != DSP_F32) {
        values = store->scratch;
        dsp_device_upload_from(d, values, op->buffer.bytes, op->packet.type, op->at.count);
    }
    DSP_AUTOFREE float **copies = dsp_alloc(r->worker_count, sizeof *copies);
    for (size_t i = 0; i < r->worker_count; i++)
        copies[i] = r->workers[i]->params + op->at.in_vector;
    dsp_device_broadcast(d, copies, r->worker_count, DSP_F32, values, op->at.count);
    return DSP_OK;
}

static void on_received(void *context, bool ok)
{
    struct dsp_relay_op *r = context;
    struct dsp_upstream *u = r->upstream;
    if (!ok && u->link)
        dsp_upstream_notify_down(u, &(struct dsp_error){DSP_ERR_LOST, "a transfer broke off"});
    if (!ok || !is_wanted(u, &r->op.packet)) {
        dsp_op_free(&r->op);
        return;
    }
    u->relay->moves++;
    DSP_EACH_CLIENT(client, u)
        if (client->is_recipient)
            r->workers[r->worker_count++] = &client->peer->memory;
    dsp_op_run_needing(&r->op, 0, write_chunk, on_written);
}

static void receive_chunk(void *context)
{
    struct dsp_relay_op *r = context;
    struct dsp_transport *transport = r->upstream->relay->transport;
    if (is_wanted(r->upstream, &r->op.packet)) {
        dsp_transport_receive(transport, r->op.payload, r->op.buffer.bytes, UCS_MEMORY_TYPE_HOST, on_received,
                              r);
    } else {
        dsp_transport_decline(transport, r->op.payload);
        dsp_op_free(&r->op);
    }
}

static void begin_receiving(struct dsp_upstream *u, const struct dsp_packet *first)
{
    u->pull.state = DSP_UPSTREAM_RECEIVING;
    u->pull.version = first->stamp.step;
    u->pull.chunks_in = 0;
    DSP_EACH_CLIENT(client, u) {
        client->is_recipient =
            is_answered_by(client, first->stamp.step, first->type) &&
            (!dsp_dtype_is_quantized(first->type) || base_of(client) == first->have_version);
        client->written = client->is_recipient ? first->stamp.step : client->written;
    }
    dsp_node_pull_advance(u); /* They may all have withdrawn. */
}

enum dsp_status dsp_node_pull_on_values(struct dsp_upstream *u, const struct dsp_packet *packet,
                                        struct dsp_payload payload, struct dsp_error *err)
{
    if (!dsp_slice_has_chunk(&u->slice, packet->type, packet->chunk, payload.size))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a chunk that does not fit the model");
    if (u->pull.state == DSP_UPSTREAM_ASKED && packet->serial == u->pull.request.serial)
        begin_receiving(u, packet);
    if (!is_wanted(u, packet)) {
        dsp_transport_decline(u->relay->transport, payload);
        return DSP_OK;
    }
    u->pull.newest = DSP_MAX(u->pull.newest, packet->stamp.step);
    if (packet->stamp.step != u->pull.version)
        u->pull.version = DSP_NO_VERSION;
    dsp_upstream_begin_chunk(u, packet, payload, receive_chunk);
    return DSP_OK;
}
