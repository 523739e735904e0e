/* proto/transport.h. The packets of one link keep their order, and its payloads do not. A payload is read
 * from the sender's buffer only once the receiver has asked for it, so a buffer that is reused too soon
 * shows.
 *
 * As in UCX, the links that two transports open to each other are the ends of one connection, and closing one
 * breaks the other. Links without payloads may be on local sockets, where it does not. */
#include "proto/transport.h"

#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/loop.h"
#include "tests/sim/world/network.h"
#include "tests/sim/world/ucx.h"

struct dsp_transport {
    struct sim_source source;
    struct sim_process *process;
    void *address; /* Itself. */
    SLIST_HEAD(, dsp_link) links;
    dsp_packet_fn *on_packet; /* NULL once it is closed, or dead. */
    void *owner;
};

struct dsp_link {
    SLIST_ENTRY(dsp_link) next;
    struct dsp_transport *transport;
    struct dsp_link *far;
    struct sim_wire out;
    bool opened, down, allows_payloads;
    LIST_HEAD(, request) requests;
    dsp_broken_fn *broken; /* NULL unless it is open. */
    void *owner;
};

/* One side's share in a transfer. */
struct request {
    LIST_ENTRY(request) next;
    struct dsp_link *link;
    dsp_transfer_fn *done;
    void *context;
    bool pending, ok;
};

struct message {
    struct dsp_packet packet;
    struct request send, receive;
    const void *from;
    void *to;
    size_t size;
    char bytes[];
};

/* Requests. */

static void report(void *request)
{
    struct request *r = request;
    r->done(r->context, r->ok);
}

static void finish(struct request *r, bool ok)
{
    if (!r->pending)
        return;
    r->pending = false;
    r->ok = ok;
    LIST_REMOVE(r, next);
    if (r->done)
        sim_source_post(&r->link->transport->source, report, r);
}

static void begin(struct request *r, dsp_transfer_fn *done, void *context)
{
    *r = (struct request){.link = r->link, .done = done, .context = context, .pending = true};
    LIST_INSERT_HEAD(&r->link->requests, r, next);
    if (r->link->down)
        finish(r, false);
}

/* Links. */

static void report_broken(void *link)
{
    struct dsp_link *l = link;
    if (l->broken)
        l->broken(l->owner, &(struct dsp_error){DSP_ERR_LOST, "the UCX connection broke"});
}

static void go_down(void *link)
{
    struct dsp_link *l = link;
    if (l->down)
        return;
    l->down = true;
    while (!LIST_EMPTY(&l->requests))
        finish(LIST_FIRST(&l->requests), false);
    sim_source_post(&l->transport->source, report_broken, l);
    sim_wire_send(&l->out, go_down, l->far);
}

static struct dsp_link *new_end(struct dsp_transport *t, const struct dsp_transport *far)
{
    struct dsp_link *l = DSP_NEW(struct dsp_link);
    *l = (struct dsp_link){.transport = t, .out = {SIM_DATA, t->process->node, far->process->node, 0}};
    SLIST_INSERT_HEAD(&t->links, l, next);
    return l;
}

static struct dsp_link *end_towards(struct dsp_transport *t, struct dsp_transport *far)
{
    struct dsp_link *l;
    SLIST_FOREACH(l, &t->links, next)
    if (l->far->transport == far && !l->opened && !l->down)
        return l;
    l = new_end(t, far);
    l->far = new_end(far, t);
    l->far->far = l;
    if (!far->on_packet)
        go_down(l->far);
    return l;
}

enum dsp_status dsp_link_open(struct dsp_transport *t, ProtobufCBinaryData address, dsp_broken_fn *broken,
                              void *owner, struct dsp_link **out, DSP_UNUSED struct dsp_error *err)
{
    void *far;
    SIM_CHECK(address.len == sizeof far, "it opened a link to what is no address");
    memcpy(&far, address.data, sizeof far);
    struct dsp_link *l = *out = end_towards(t, far);
    l->opened = true;
    l->broken = broken;
    l->owner = owner;
    return DSP_OK;
}

enum dsp_status dsp_link_allow_payloads(struct dsp_link *link, DSP_UNUSED struct dsp_error *err)
{
    link->allows_payloads = true;
    return DSP_OK;
}

void dsp_link_close(struct dsp_link *link)
{
    SIM_CHECK(link->broken, "it closed a link twice");
    link->broken = NULL;
    if (link->allows_payloads || sim_one_in(2))
        go_down(link);
}

/* Packets. */

static void take_packet(void *message)
{
    struct message *m = message;
    struct dsp_transport *t = m->receive.link->transport;
    if (t->on_packet)
        t->on_packet(t->owner, &m->packet, (struct dsp_payload){m->size ? m : NULL, m->size});
}

/* Even over a link that has been closed here: only their tokens may keep late packets out. */
static void on_packet_arrived(void *message)
{
    struct message *m = message;
    sim_source_post(&m->receive.link->transport->source, take_packet, m);
}

void dsp_link_send(struct dsp_link *link, const struct dsp_packet *packet, const void *payload, size_t size,
                   DSP_UNUSED ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    SIM_CHECK(link->broken, "it sent on a link that it had closed");
    SIM_CHECK(size == 0 || link->allows_payloads, "it sent a payload on a link that takes none");
    SIM_CHECK(size == 0 || sim_ucx_is_registered(payload, size),
              "it sent from memory that is not registered");
    struct message *m = dsp_alloc(1, sizeof *m + size);
    *m = (struct message){.send.link = link, .receive.link = link->far, .from = payload, .size = size};
    uint8_t header[DSP_PACKET_SIZE];
    dsp_packet_encode(packet, header);
    SIM_CHECK(dsp_packet_decode(&m->packet, header, sizeof header), "it sent a packet that does not decode");

    begin(&m->send, done, context);
    if (!link->down)
        sim_wire_send(&link->out, on_packet_arrived, m);
    if (size == 0)
        finish(&m->send, true);
}

void dsp_link_notify(struct dsp_link *link, const struct dsp_packet *packet)
{
    dsp_link_send(link, packet, NULL, 0, UCS_MEMORY_TYPE_HOST, NULL, NULL);
}

/* Payloads. If either end goes down meanwhile, the other learns of it through its link. */

static void on_payload_taken(void *message)
{
    finish(&((struct message *)message)->send, true);
}

static void on_payload_arrived(void *message)
{
    struct message *m = message;
    if (!m->receive.pending)
        return;
    memcpy(m->to, m->bytes, m->size);
    finish(&m->receive, true);
    sim_at(sim_wire_arrival_s(&m->receive.link->out), on_payload_taken, m);
}

static void on_payload_asked(void *message)
{
    struct message *m = message;
    double thaw_s = m->send.link->transport->process->frozen_until_s;
    if (sim_now_s() < thaw_s) {
        sim_at(thaw_s, on_payload_asked, m);
    } else if (m->send.pending) {
        memcpy(m->bytes, m->from, m->size);
        sim_at(sim_wire_arrival_s(&m->send.link->out), on_payload_arrived, m);
    }
}

void dsp_transport_receive(DSP_UNUSED struct dsp_transport *t, struct dsp_payload payload, void *buffer,
                           DSP_UNUSED ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    struct message *m = payload.descriptor;
    SIM_CHECK(sim_ucx_is_registered(buffer, payload.size), "it received into memory that is not registered");
    m->to = buffer;
    begin(&m->receive, done, context);
    sim_at(sim_wire_arrival_s(&m->receive.link->out), on_payload_asked, m);
}

void dsp_transport_decline(DSP_UNUSED struct dsp_transport *t, struct dsp_payload payload)
{
    struct message *m = payload.descriptor;
    if (m && !m->receive.link->down)
        sim_at(sim_wire_arrival_s(&m->receive.link->out), on_payload_taken, m);
}

/* A transport's life. */

static void break_links(void *transport)
{
    struct dsp_link *l;
    SLIST_FOREACH(l, &((struct dsp_transport *)transport)->links, next)
    go_down(l);
}

void sim_transport_break(struct sim_process *p)
{
    sim_visit_resources(p, SIM_TRANSPORT, break_links);
}

static void drop(void *transport)
{
    ((struct dsp_transport *)transport)->on_packet = NULL;
    break_links(transport);
}

enum dsp_status dsp_transport_open(uv_loop_t *loop, DSP_UNUSED const struct dsp_ucx *ucx,
                                   dsp_packet_fn *on_packet, void *owner, struct dsp_transport **out,
                                   DSP_UNUSED struct dsp_error *err)
{
    struct dsp_transport *t = *out = DSP_NEW(struct dsp_transport);
    *t = (struct dsp_transport){
        .source.active = true, .process = sim_self(), .address = t, .on_packet = on_packet, .owner = owner};
    sim_source_attach(&t->source, loop, NULL, UV_UNKNOWN_HANDLE);
    sim_add_resource(t->process, SIM_TRANSPORT, drop, t);
    return DSP_OK;
}

void dsp_transport_close(struct dsp_transport *t)
{
    const struct dsp_link *l;
    SLIST_FOREACH(l, &t->links, next)
    SIM_CHECK(!l->broken, "it closed a transport with a link still open");
    drop(t);
    sim_source_deliver(&t->source);
    sim_source_close(&t->source);
}

enum dsp_status dsp_transport_check_ucx(DSP_UNUSED const struct dsp_transport *t,
                                        DSP_UNUSED struct dsp_error *err)
{
    return DSP_OK;
}

ProtobufCBinaryData dsp_transport_address(const struct dsp_transport *t)
{
    return (ProtobufCBinaryData){sizeof t->address, (uint8_t *)&t->address};
}
