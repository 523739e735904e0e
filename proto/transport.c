/* Chooses what carries each link: a local socket if the peer is in reach of one and no payloads are to pass,
 * and otherwise UCX or a guest's tunnel. A link keeps to one of them, so its packets keep their order. */
#include "proto/transport.h"

#include "proto/key.h"
#include "proto/local_transport.h"
#include "proto/tunnel.h"
#include "proto/ucx_transport.h"

/* How an address starts. UCX's own address follows, unless UCX could not start. */
struct address {
    uint64_t local;
    uint8_t on_loopback;
    char name[15], signature[192];
    char obstacle[256]; /* Why UCX could not start, or else as dsp_ucx_describe_obstacle() has it. */
};

struct dsp_transport {
    uv_loop_t *loop;
    struct dsp_local_transport *local;
    struct dsp_ucx_transport *ucx; /* NULL if UCX could not start. */
    struct dsp_tunnel_end *tunnel;
    ProtobufCBinaryData address;
    dsp_packet_fn *on_packet;
    void *owner;
};

struct dsp_link {
    struct dsp_transport *transport;
    struct dsp_local_link *local; /* It has one of these two, or else goes through the tunnel. */
    struct dsp_ucx_link *ucx;
    ProtobufCBinaryData peer;
    dsp_broken_fn *broken;
    void *owner;
};

/* Addresses. */

static ProtobufCBinaryData make_address(const struct address *a, ProtobufCBinaryData ucx)
{
    ProtobufCBinaryData bytes = {sizeof *a + ucx.len, dsp_alloc(1, sizeof *a + ucx.len)};
    memcpy(bytes.data, a, sizeof *a);
    if (ucx.len > 0)
        memcpy(bytes.data + sizeof *a, ucx.data, ucx.len);
    return bytes;
}

static struct address read_address(ProtobufCBinaryData bytes)
{
    struct address a;
    memcpy(&a, bytes.data, sizeof a);
    a.name[sizeof a.name - 1] = a.signature[sizeof a.signature - 1] = a.obstacle[sizeof a.obstacle - 1] =
        '\0';
    return a;
}

static enum dsp_status check_ucx(ProtobufCBinaryData bytes, struct dsp_error *err)
{
    struct address a = read_address(bytes);
    return bytes.len > sizeof a ? DSP_OK
                                : dsp_fail(err, DSP_ERR_SYSTEM, "%s cannot use UCX: %s", a.name, a.obstacle);
}

/* Transports. */

enum dsp_status dsp_transport_open(uv_loop_t *loop, const struct dsp_ucx *ucx, dsp_packet_fn *on_packet,
                                   void *owner, struct dsp_transport **out, struct dsp_error *err)
{
    struct dsp_transport t = {.loop = loop, .on_packet = on_packet, .owner = owner};
    struct dsp_error why;
    struct address a = {.local = dsp_secret_number(), .on_loopback = dsp_ucx_is_on_loopback(ucx)};
    DSP_TRY(dsp_local_transport_open(loop, a.local, on_packet, owner, &t.local, err));
    snprintf(a.name, sizeof a.name, "%s", dsp_ucx_name(ucx));
    snprintf(a.signature, sizeof a.signature, "%s", dsp_ucx_signature());
    if (dsp_ucx_transport_open(loop, ucx, on_packet, owner, &t.ucx, &why) == DSP_OK)
        dsp_ucx_describe_obstacle(ucx, a.obstacle, sizeof a.obstacle);
    else
        snprintf(a.obstacle, sizeof a.obstacle, "%.*s", (int)sizeof a.obstacle - 1, why.text);
    t.address = make_address(&a, t.ucx ? dsp_ucx_transport_address(t.ucx) : (ProtobufCBinaryData){0});
    *out = dsp_duplicate(&t, sizeof t);
    return DSP_OK;
}

void dsp_transport_use_tunnel(struct dsp_transport *t, struct dsp_channel *channel)
{
    DSP_ASSERT(!t->ucx && !t->tunnel);
    t->tunnel = dsp_tunnel_open(t->loop, channel, t->on_packet, t->owner);
}

uint64_t dsp_transport_moves(const struct dsp_transport *t)
{
    return t->tunnel ? dsp_tunnel_moves(t->tunnel) : 0;
}

void dsp_transport_close(struct dsp_transport *t)
{
    dsp_local_transport_close(t->local);
    if (t->tunnel)
        dsp_tunnel_close(t->tunnel);
    if (t->ucx)
        dsp_ucx_transport_close(t->ucx);
    free(t->address.data);
    free(t);
}

ProtobufCBinaryData dsp_transport_address(const struct dsp_transport *t)
{
    return t->address;
}

enum dsp_status dsp_transport_check_ucx(const struct dsp_transport *t, struct dsp_error *err)
{
    return check_ucx(t->address, err);
}

void dsp_transport_receive(struct dsp_transport *t, struct dsp_payload payload, void *buffer,
                           ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    if (t->tunnel)
        dsp_tunnel_receive(t->tunnel, payload, buffer, done, context);
    else
        dsp_ucx_transport_receive(t->ucx, payload, buffer, memory, done, context);
}

void dsp_transport_decline(struct dsp_transport *t, struct dsp_payload payload)
{
    if (t->tunnel)
        dsp_tunnel_decline(t->tunnel, payload);
    else if (payload.descriptor)
        dsp_ucx_transport_decline(t->ucx, payload);
}

/* Links. */

static void add_obstacle(const struct address *a, struct dsp_error *err)
{
    if (a->obstacle[0])
        dsp_error_set(err, err->code, "%s; %s %s", err->text, a->name, a->obstacle);
}

enum dsp_status dsp_link_allow_payloads(struct dsp_link *link, struct dsp_error *err)
{
    if (link->ucx || link->peer.len == 0)
        return DSP_OK;
    struct dsp_transport *t = link->transport;
    struct address own = read_address(t->address), peer = read_address(link->peer);
    DSP_TRY(check_ucx(t->address, err));
    DSP_TRY(check_ucx(link->peer, err));
    DSP_TRY(
        dsp_ucx_check_peer(own.name, peer.name, peer.signature, own.on_loopback || peer.on_loopback, err));
    const uint8_t *address = link->peer.data + sizeof peer;
    if (dsp_ucx_link_open(t->ucx, address, link->broken, link->owner, &link->ucx, err) != DSP_OK) {
        add_obstacle(&peer, err);
        if (strcmp(own.obstacle, peer.obstacle) != 0)
            add_obstacle(&own, err);
        return dsp_error_code(err);
    }
    if (link->local)
        dsp_local_link_close(link->local);
    link->local = NULL;
    return DSP_OK;
}

enum dsp_status dsp_link_open(struct dsp_transport *t, ProtobufCBinaryData address, dsp_broken_fn *broken,
                              void *owner, struct dsp_link **out, struct dsp_error *err)
{
    if (address.len == 0 && t->tunnel) { /* It breaks only with the channel, which says so itself. */
        *out = dsp_duplicate(&(struct dsp_link){.transport = t}, sizeof **out);
        return DSP_OK;
    }
    if (address.len < sizeof(struct address))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the peer gave no address for packets");
    struct dsp_link *link = DSP_NEW(struct dsp_link);
    *link = (struct dsp_link){t, dsp_local_link_open(t->loop, read_address(address).local, broken, owner),
                              .peer = {address.len, dsp_duplicate(address.data, address.len)},
                              .broken = broken, .owner = owner};
    if (!link->local && dsp_link_allow_payloads(link, err) != DSP_OK) {
        dsp_link_close(link);
        return dsp_error_code(err);
    }
    *out = link;
    return DSP_OK;
}

void dsp_link_close(struct dsp_link *link)
{
    if (link->local)
        dsp_local_link_close(link->local);
    if (link->ucx)
        dsp_ucx_link_close(link->ucx);
    free(link->peer.data);
    free(link);
}

void dsp_link_send(struct dsp_link *link, const struct dsp_packet *packet, const void *payload, size_t size,
                   ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    DSP_ASSERT(!link->local);
    if (link->ucx)
        dsp_ucx_link_send(link->ucx, packet, payload, size, memory, done, context);
    else
        dsp_tunnel_send(link->transport->tunnel, packet, payload, size, done, context);
}

void dsp_link_notify(struct dsp_link *link, const struct dsp_packet *packet)
{
    if (link->local)
        dsp_local_link_notify(link->local, packet);
    else
        dsp_link_send(link, packet, NULL, 0, UCS_MEMORY_TYPE_HOST, NULL, NULL);
}
