#include "server/shard/replica.h"

#include <math.h>

static bool has_vector(const struct dsp_shard_core *c, uint64_t vector)
{
    return vector == DSP_VECTOR_SUM || (vector < DSP_VECTOR_COUNT && dsp_store_has(c->shape, vector));
}

/* The primary's end. A chunk goes through read_chunk() once it has a buffer, get_values() on the work queue,
 * send_chunk() and on_sent(). */

static void on_sent(void *op, DSP_UNUSED bool ok)
{
    dsp_op_free(op);
}

static void send_chunk(struct dsp_op *op)
{
    if (op->peer->link && dsp_shard_is_serving(op->core))
        dsp_link_send(op->peer->link, &op->packet, op->buffer.bytes, op->at.count * sizeof(float),
                      UCS_MEMORY_TYPE_HOST, on_sent, op);
    else
        dsp_op_free(op);
}

static enum dsp_status get_values(struct dsp_op *op, struct dsp_store *store,
                                  DSP_UNUSED struct dsp_error *err)
{
    dsp_store_get(store, op->packet.vector, op->at, op->buffer.bytes);
    return DSP_OK;
}

static void read_chunk(void *context)
{
    struct dsp_op *op = context;
    if (op->peer->link)
        dsp_op_run(op, get_values, send_chunk);
    else
        dsp_op_free(op);
}

enum dsp_status dsp_replica_serve(struct dsp_peer *p, const struct dsp_packet *packet,
                                  struct dsp_payload payload, struct dsp_error *err)
{
    const struct dsp_slice *slice = &p->core->slice;
    if (dsp_credential_worker(p->credential) != DSP_REPLICA_NUMBER || payload.descriptor ||
        !has_vector(p->core, packet->vector) || packet->chunk >= dsp_slice_chunks(slice, DSP_F32))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it is no replica, or asked for a chunk that is not there");
    struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
    op->packet = *packet;
    op->at = dsp_slice_chunk(slice, DSP_F32, packet->chunk);
    dsp_op_request_buffer(op, read_chunk);
    return DSP_OK;
}

/* The replica's end. */

struct dsp_replica_link {
    struct dsp_shard_core *core;
    struct dsp_stamp stamp;          /* The incarnation, and its credential. */
    struct dsp_transport *transport; /* Its own, as a worker has one for each session. NULL once closed. */
    struct dsp_link *link;           /* NULL unless it is connected. */
    struct dsp_buffer_user buffers;
    size_t references; /* The shard's, and one for each chunk that has come and is not yet stored. */

    /* The fetch that is under way. */
    struct dsp_packet next; /* Its next request. */
    uint32_t end_chunk;
    size_t chunks_out;
    bool compares;
    double drift;
};

/* A chunk goes through request_more(), on_packet(), receive_chunk() once it has a buffer, on_received(),
 * put_values() on the work queue, and on_stored(). */
struct chunk {
    struct dsp_op op;
    struct dsp_replica_link *link;
    bool compares;
    double drift;
};

static void unref(struct dsp_replica_link *l)
{
    if (--l->references == 0)
        free(l);
}

static void free_chunk(struct chunk *c)
{
    struct dsp_replica_link *l = c->link;
    dsp_op_free(&c->op);
    unref(l);
}

static void notify_down(void *link, const struct dsp_error *why)
{
    const struct dsp_replica_link *l = link;
    dsp_shard_notify(l->core, DSP_NOTICE(LINK_DOWN, link_down, DSP_REASON(why)), l->stamp);
}

/* Each chunk is asked for in every vector, before the next. */
static void request_more(struct dsp_replica_link *l)
{
    struct dsp_packet *next = &l->next;
    while (next->chunk < l->end_chunk && l->chunks_out < DSP_PACKET_WINDOW) {
        dsp_link_notify(l->link, next);
        l->chunks_out++;
        if (next->vector == DSP_VECTOR_SUM) {
            next->chunk++;
            continue;
        }
        do
            next->vector = (next->vector + 1) % DSP_VECTOR_COUNT;
        while (!has_vector(l->core, next->vector));
        next->chunk += next->vector == DSP_VECTOR_PARAMETERS;
    }
}

static void on_stored(struct dsp_op *op)
{
    struct chunk *c = (struct chunk *)op;
    struct dsp_replica_link *l = c->link;
    if (l->link) {
        l->drift = fmax(l->drift, c->drift);
        l->chunks_out--;
        request_more(l);
    }
    if (l->link && l->chunks_out == 0)
        dsp_shard_notify(l->core,
                         DSP_NOTICE(FETCHED, fetched, (&(Dsp__Fetched){DSP_MESSAGE(fetched), l->drift})),
                         l->next.stamp);
    free_chunk(c);
}

/* Values that are not both finite differ without bound, unless their bits are the same. */
static double measure_drift(const float *own, const float *primary, size_t count)
{
    double difference = 0, largest = 0;
    if (memcmp(own, primary, count * sizeof *own) == 0)
        return 0;
    for (size_t i = 0; i < count; i++) {
        if (isfinite(own[i]) && isfinite(primary[i])) {
            difference = fmax(difference, fabs((double)own[i] - primary[i]));
            largest = fmax(largest, fmaxf(fabsf(own[i]), fabsf(primary[i])));
        } else if (isfinite(own[i]) || isfinite(primary[i])) {
            return 1;
        }
    }
    return difference > 0 ? difference / largest : 0;
}

static enum dsp_status put_values(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct chunk *c = (struct chunk *)op;
    if (c->compares) {
        DSP_AUTOFREE float *own = dsp_alloc(op->at.count, sizeof *own);
        dsp_store_get(store, op->packet.vector, op->at, own);
        DSP_TRY(store->device->ops->sync(store->device, err));
        c->drift = measure_drift(own, op->buffer.bytes, op->at.count);
    }
    dsp_store_put(store, op->packet.vector, op->at, op->buffer.bytes);
    return DSP_OK;
}

static void on_received(void *context, bool ok)
{
    struct chunk *c = context;
    if (!ok && c->link->link)
        notify_down(c->link, &(struct dsp_error){DSP_ERR_LOST, "a transfer broke off"});
    c->op.core->daemon->fetch_moved |= ok;
    if (ok && c->link->link)
        dsp_op_run(&c->op, put_values, on_stored);
    else
        free_chunk(c);
}

static void receive_chunk(void *context)
{
    struct chunk *c = context;
    struct dsp_replica_link *l = c->link;
    if (l->link) {
        dsp_transport_receive(l->transport, c->op.payload, c->op.buffer.bytes, UCS_MEMORY_TYPE_HOST,
                              on_received, c);
    } else {
        dsp_transport_decline(l->transport, c->op.payload);
        free_chunk(c);
    }
}

static void on_packet(void *link, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_replica_link *l = link;
    struct dsp_shard_core *core = l->core;
    bool is_ours = l->link && packet->stamp.credential == l->stamp.credential;
    if (!is_ours || packet->kind != DSP_PACKET_FETCH || l->chunks_out == 0 ||
        !has_vector(core, packet->vector) ||
        !dsp_slice_has_chunk(&core->slice, DSP_F32, packet->chunk, payload.size)) {
        dsp_transport_decline(l->transport, payload);
        if (is_ours && packet->kind == DSP_PACKET_ECHO)
            dsp_shard_notify(core, DSP_NOTICE(LINK_READY, link_ready, &(Dsp__Empty)DSP__EMPTY__INIT),
                             l->stamp);
        return;
    }
    struct chunk *c = dsp_op_new(core, NULL, sizeof *c);
    c->link = l;
    l->references++;
    c->compares = l->compares && packet->vector == DSP_VECTOR_PARAMETERS;
    c->op.packet = *packet;
    c->op.payload = payload;
    c->op.at = dsp_slice_chunk(&core->slice, DSP_F32, packet->chunk);
    c->op.buffer = (struct dsp_buffer){core->daemon->buffers, &l->buffers, receive_chunk, .context = c};
    dsp_buffer_request(&c->op.buffer);
}

/* A replica that is new learns its version from its first fetch, and makes every update from then on. */
enum dsp_status dsp_replica_fetch(struct dsp_replica_link *l, const Dsp__Fetch *command,
                                  struct dsp_stamp stamp, struct dsp_error *err)
{
    uint64_t end = (uint64_t)command->first_chunk + command->chunk_count;
    if (!l || !l->link || l->chunks_out > 0 || command->chunk_count == 0 ||
        end > dsp_slice_chunks(&l->core->slice, DSP_F32))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a fetch does not fit the shard, or is out of turn");
    l->core->version = stamp.step;
    l->next = (struct dsp_packet){DSP_PACKET_FETCH, stamp, command->first_chunk,
                                  .vector = command->sum ? DSP_VECTOR_SUM : DSP_VECTOR_PARAMETERS,
                                  .shard = (uint16_t)l->core->slice.shard};
    l->end_chunk = (uint32_t)end;
    l->compares = command->compare;
    l->drift = 0;
    request_more(l);
    return DSP_OK;
}

/* Opening and closing the link. */

struct dsp_replica_link *dsp_replica_open_link(struct dsp_shard_core *c, struct dsp_stamp stamp)
{
    struct dsp_replica_link *l = DSP_NEW(struct dsp_replica_link);
    *l = (struct dsp_replica_link){c, stamp, .references = 1};
    struct dsp_daemon_core *d = c->daemon;
    struct dsp_error why;
    if (dsp_buffer_pool_register(d->buffers, &why) != DSP_OK ||
        dsp_transport_open(d->setup.loop, d->ucx, on_packet, l, &l->transport, &why) != DSP_OK) {
        dsp_op_notify(c, DSP_NOTICE(LOST, lost, DSP_REASON(&why)), stamp);
        free(l);
        return NULL;
    }
    Dsp__Route route = {DSP_MESSAGE(route), .ucx_address = dsp_transport_address(l->transport)};
    dsp_op_notify(c, DSP_NOTICE(LINK_OPENED, link_opened, &route), stamp);
    return l;
}

void dsp_replica_connect_link(struct dsp_replica_link *l, const Dsp__Route *route)
{
    struct dsp_error why;
    if (!l || l->link)
        return;
    if (dsp_link_open(l->transport, route->ucx_address, notify_down, l, &l->link, &why) == DSP_OK &&
        dsp_link_allow_payloads(l->link, &why) == DSP_OK)
        dsp_link_notify(l->link, &(struct dsp_packet){DSP_PACKET_ECHO, l->stamp,
                                                      .shard = (uint16_t)l->core->slice.shard});
    else
        dsp_op_notify(l->core, DSP_NOTICE(LOST, lost, DSP_REASON(&why)), l->stamp);
}

/* A transport cannot be closed from one of its callbacks, so that waits its turn on the work queue. */
static void close_transport(struct dsp_op *op)
{
    struct chunk *c = (struct chunk *)op;
    dsp_transport_close(c->link->transport);
    free_chunk(c);
}

void dsp_replica_close_link(struct dsp_replica_link **link)
{
    struct dsp_replica_link *l = *link;
    if (!l)
        return;
    *link = NULL;
    if (l->link)
        dsp_link_close(l->link);
    l->link = NULL;
    dsp_buffer_cancel(l->core->daemon->buffers, &l->buffers);
    dsp_buffer_write_off(l->core->daemon->buffers, &l->buffers);
    struct chunk *last = dsp_op_new(l->core, NULL, sizeof *last);
    last->link = l;
    dsp_op_run(&last->op, NULL, close_transport);
}
