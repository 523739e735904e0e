#include "server/gateway/forwarder.h"

#include <sys/queue.h>

#include "proto/layout.h"
#include "proto/loop.h"
#include "proto/tunnel.h"

#define BUFFERS 8 /* In each direction. */

/* A shard also breaks its link when the head closes the guest's connection, so the head's reason gets a
 * moment to arrive. */
#define LINK_GRACE_MS 1000

/* A guest that keeps to its window cannot have more payloads on the way than this. */
#define MAX_PACKETS (DSP_TUNNEL_WINDOW / DSP_TUNNEL_PACKET_COST)

struct parcel {
    STAILQ_ENTRY(parcel) next;
    struct direction *direction;
    enum { WAITING, RECEIVING, READY } state;
    struct dsp_packet packet;
    struct dsp_payload payload;
    void *buffer;
};

struct direction {
    struct dsp_forwarder *forwarder;
    STAILQ_HEAD(, parcel) queue; /* Those that have not been sent on. */
    size_t parcels, buffers;     /* Counting those that have, until they have left. */
};

struct dsp_forwarder {
    uv_timer_t timer; /* Reports the failure. */
    struct dsp_error failure;
    bool is_closing;
    dsp_forwarder_failed_fn *failed;
    void *owner;

    struct dsp_tunnel_end *tunnel;
    struct dsp_transport *transport;
    struct dsp_link **links; /* By shard, or NULL until it is connected. */
    struct dsp_stamp allowed;

    struct direction up, down; /* To the shards, and to the guest. */
    struct dsp_ucx *ucx;
    void *spare[2 * BUFFERS];
    size_t spare_count;
};

static void report_failure(uv_timer_t *timer)
{
    struct dsp_forwarder *f = timer->data;
    f->failed(f->owner, &f->failure);
}

static void fail(struct dsp_forwarder *f, const struct dsp_error *why)
{
    if (f->failure.code != DSP_OK || f->is_closing)
        return;
    f->failure = *why;
    uv_timer_start(&f->timer, report_failure, why->code == DSP_ERR_LOST ? LINK_GRACE_MS : 0, 0);
}

static bool is_running(const struct dsp_forwarder *f)
{
    return f->failure.code == DSP_OK && !f->is_closing;
}

static void decline(const struct direction *d, struct dsp_payload payload)
{
    if (d == &d->forwarder->up)
        dsp_tunnel_decline(d->forwarder->tunnel, payload);
    else
        dsp_transport_decline(d->forwarder->transport, payload);
}

/* A parcel goes through enqueue(), receive() if it has a payload, send_on() and on_sent(). */

static void advance(struct direction *d);

static void free_parcel(struct parcel *p)
{
    struct direction *d = p->direction;
    if (p->buffer)
        d->forwarder->spare[d->forwarder->spare_count++] = p->buffer;
    d->buffers -= p->buffer != NULL;
    d->parcels--;
    free(p);
}

/* A send fails only with its link or its channel, which says so itself. */
static void on_sent(void *parcel, DSP_UNUSED bool ok)
{
    struct direction *d = ((struct parcel *)parcel)->direction;
    free_parcel(parcel);
    advance(d);
}

static void send_on(struct parcel *p)
{
    struct dsp_forwarder *f = p->direction->forwarder;
    if (p->direction == &f->up)
        dsp_link_send(f->links[p->packet.shard], &p->packet, p->buffer, p->payload.size, UCS_MEMORY_TYPE_HOST,
                      on_sent, p);
    else
        dsp_tunnel_send(f->tunnel, &p->packet, p->buffer, p->payload.size, on_sent, p);
}

static void on_received(void *parcel, bool ok)
{
    struct parcel *p = parcel;
    p->state = READY;
    if (!ok)
        fail(p->direction->forwarder, &(struct dsp_error){DSP_ERR_LOST, "a transfer from a shard broke off"});
    advance(p->direction);
}

static void receive(struct parcel *p)
{
    struct direction *d = p->direction;
    struct dsp_forwarder *f = d->forwarder;
    struct dsp_error err;
    if (f->spare_count > 0) {
        p->buffer = f->spare[--f->spare_count];
    } else if (dsp_ucx_alloc(f->ucx, DSP_CHUNK_BYTES, &p->buffer, &err) != DSP_OK) {
        fail(f, &err);
        return;
    }
    d->buffers++;
    p->state = RECEIVING;
    if (d == &f->up)
        dsp_tunnel_receive(f->tunnel, p->payload, p->buffer, on_received, p);
    else
        dsp_transport_receive(f->transport, p->payload, p->buffer, UCS_MEMORY_TYPE_HOST, on_received, p);
}

static void advance(struct direction *d)
{
    struct parcel *p;
    while (is_running(d->forwarder) && (p = STAILQ_FIRST(&d->queue)) && p->state == READY) {
        STAILQ_REMOVE_HEAD(&d->queue, next);
        send_on(p);
    }
    for (p = STAILQ_FIRST(&d->queue); p && d->buffers < BUFFERS && is_running(d->forwarder);
         p = STAILQ_NEXT(p, next))
        if (p->state == WAITING)
            receive(p);
}

static void enqueue(struct direction *d, const struct dsp_packet *packet, struct dsp_payload payload)
{
    if (d->parcels == MAX_PACKETS)
        fail(d->forwarder,
             DSP_ERROR(DSP_ERR_PROTOCOL, "it has %d packets on the way, which is the limit", MAX_PACKETS));
    if (!is_running(d->forwarder)) {
        decline(d, payload);
        return;
    }
    struct parcel *p = DSP_NEW(struct parcel);
    *p = (struct parcel){.direction = d, payload.descriptor ? WAITING : READY, *packet, payload};
    STAILQ_INSERT_TAIL(&d->queue, p, next);
    d->parcels++;
    advance(d);
}

/* What may pass. */

void dsp_forwarder_allow(struct dsp_forwarder *f, struct dsp_stamp stamp)
{
    if (f)
        f->allowed = stamp;
}

bool dsp_forwarder_is_for(const struct dsp_forwarder *f, struct dsp_stamp stamp)
{
    return stamp.credential == f->allowed.credential && stamp.incarnation == f->allowed.incarnation;
}

/* A push of a later attempt would make a shard drop every other worker's. */
static enum dsp_status check_packet(const struct dsp_forwarder *f, const struct dsp_packet *packet,
                                    struct dsp_error *err)
{
    struct dsp_stamp stamp = packet->stamp;
    if (!f->links || packet->shard >= DSP_MAX_SHARDS || !f->links[packet->shard])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a packet for shard %u, to which it has no route",
                        packet->shard);
    switch (packet->kind) {
    case DSP_PACKET_PUSH:
        if (stamp.step > f->allowed.step ||
            (stamp.step == f->allowed.step && stamp.attempt > f->allowed.attempt))
            return dsp_fail(err, DSP_ERR_PROTOCOL, "it pushed a sum that it had not been asked for");
        return DSP_OK;
    case DSP_PACKET_PULL:
    case DSP_PACKET_ECHO:
    case DSP_PACKET_GET:
        return DSP_OK;
    default:
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "a guest may only train, so it cannot send a packet of kind %d", packet->kind);
    }
}

/* A relay's packets may outlast the opening that they were meant for. */
static void on_guest_packet(void *forwarder, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_forwarder *f = forwarder;
    struct dsp_error err;
    if (!dsp_forwarder_is_for(f, packet->stamp)) {
        decline(&f->up, payload);
        return;
    }
    if (check_packet(f, packet, &err) != DSP_OK)
        fail(f, &err);
    enqueue(&f->up, packet, payload);
}

static void on_shard_packet(void *forwarder, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_forwarder *f = forwarder;
    if (dsp_forwarder_is_for(f, packet->stamp) && payload.size <= DSP_CHUNK_BYTES)
        enqueue(&f->down, packet, payload);
    else
        decline(&f->down, payload);
}

/* Opening and closing. */

static void on_link_broken(void *forwarder, const struct dsp_error *why)
{
    fail(forwarder, DSP_ERROR(DSP_ERR_LOST, "the gateway lost a shard: %s", why->text));
}

enum dsp_status dsp_forwarder_connect(struct dsp_forwarder *f, const Dsp__Routes *routes,
                                      struct dsp_stamp stamp, struct dsp_error *err)
{
    if (f->links)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the guest has its routes already");
    f->links = dsp_alloc(DSP_MAX_SHARDS, sizeof(struct dsp_link *));
    f->allowed = stamp;
    for (size_t i = 0; i < routes->n_routes; i++) {
        const Dsp__Route *route = routes->routes[i];
        DSP_ASSERT(route->daemon < DSP_MAX_SHARDS);
        struct dsp_link **link = &f->links[route->daemon];
        if (dsp_link_open(f->transport, route->ucx_address, on_link_broken, f, link, err) != DSP_OK ||
            dsp_link_allow_payloads(*link, err) != DSP_OK)
            return dsp_wrap(err, "the gateway cannot reach shard %u", route->daemon);
    }
    return DSP_OK;
}

ProtobufCBinaryData dsp_forwarder_address(const struct dsp_forwarder *f)
{
    return dsp_transport_address(f->transport);
}

enum dsp_status dsp_forwarder_open(uv_loop_t *loop, struct dsp_ucx *ucx, struct dsp_channel *guest,
                                   dsp_forwarder_failed_fn *failed, void *owner, struct dsp_forwarder **out,
                                   struct dsp_error *err)
{
    struct dsp_forwarder *f = DSP_NEW(struct dsp_forwarder);
    *f = (struct dsp_forwarder){.timer.data = f,
                                .failed = failed,
                                .owner = owner,
                                .up = {f, .queue = STAILQ_HEAD_INITIALIZER(f->up.queue)},
                                .down = {f, .queue = STAILQ_HEAD_INITIALIZER(f->down.queue)},
                                .ucx = ucx};
    if (dsp_transport_open(loop, ucx, on_shard_packet, f, &f->transport, err) != DSP_OK) {
        free(f);
        return dsp_error_code(err);
    }
    f->tunnel = dsp_tunnel_open(loop, guest, on_guest_packet, f);
    uv_timer_init(loop, &f->timer);
    *out = f;
    return DSP_OK;
}

static void decline_waiting(const struct direction *d)
{
    const struct parcel *p;
    STAILQ_FOREACH(p, &d->queue, next)
        if (p->state == WAITING)
            decline(d, p->payload);
}

static void free_queue(struct direction *d)
{
    for (struct parcel *p; (p = STAILQ_FIRST(&d->queue)); free_parcel(p))
        STAILQ_REMOVE_HEAD(&d->queue, next);
}

void dsp_forwarder_close(struct dsp_forwarder *f)
{
    if (!f)
        return;
    f->is_closing = true;
    decline_waiting(&f->up);
    decline_waiting(&f->down);
    for (size_t shard = 0; f->links && shard < DSP_MAX_SHARDS; shard++)
        if (f->links[shard])
            dsp_link_close(f->links[shard]);
    free(f->links);
    dsp_transport_close(f->transport);
    dsp_tunnel_close(f->tunnel);
    free_queue(&f->up);
    free_queue(&f->down);
    while (f->spare_count > 0)
        dsp_ucx_deregister(f->ucx, f->spare[--f->spare_count]);
    uv_close((uv_handle_t *)&f->timer, dsp_handle_free_data);
}
