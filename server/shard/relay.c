#include "server/shard/relay.h"

#include "server/shard/node_pull.h"
#include "server/shard/node_sum.h"

#define EACH_UPSTREAM(u, relay)                                           \
    for (struct dsp_upstream * (u) = (relay) ? (relay)->upstreams : NULL; \
         (u) && (u) < (relay)->upstreams + (relay)->upstream_count; (u)++)

static struct dsp_upstream *find_upstream(const struct dsp_relay *r, size_t shard)
{
    EACH_UPSTREAM(u, r)
        if (u->slice.shard == shard && u->link)
            return u;
    return NULL;
}

/* Packets from shards. */

static void on_echo(struct dsp_upstream *u)
{
    struct dsp_relay *r = u->relay;
    if (u->is_proven)
        return;
    u->is_proven = true;
    if (--r->unproven == 0)
        dsp_shard_notify(r->core, DSP_NOTICE(RELAY_READY, relay_ready, &(Dsp__Empty)DSP__EMPTY__INIT),
                         r->stamp);
}

static void on_shard_packet(void *relay, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_relay *r = relay;
    bool is_ours =
        packet->stamp.credential == r->stamp.credential && packet->stamp.incarnation == r->stamp.incarnation;
    struct dsp_upstream *u = is_ours ? find_upstream(r, packet->shard) : NULL;
    struct dsp_error err;
    if (!u || packet->kind != DSP_PACKET_VALUES) {
        dsp_transport_decline(r->transport, payload);
        if (u && packet->kind == DSP_PACKET_ECHO)
            on_echo(u);
    } else if (dsp_node_pull_on_values(u, packet, payload, &err) != DSP_OK) {
        dsp_transport_decline(r->transport, payload);
        dsp_upstream_notify_down(u, &err);
    }
}

/* Workers. Their packets may outlast the relay that they were meant for, until the head's word reaches them.
 */

enum dsp_status dsp_relay_on_packet(struct dsp_relay *r, struct dsp_peer *p, const struct dsp_packet *packet,
                                    struct dsp_payload payload, struct dsp_error *err)
{
    if (!p->memory.params || payload.descriptor)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it did not use the data path that it was given");
    struct dsp_upstream *u = find_upstream(r, packet->shard);
    if (u && packet->kind == DSP_PACKET_PUSH)
        dsp_node_sum_on_push(u, p, packet);
    else if (u)
        dsp_node_pull_on_request(u, p, packet);
    return DSP_OK;
}

void dsp_relay_forget(struct dsp_relay *r, const struct dsp_peer *p)
{
    EACH_UPSTREAM(u, r) {
        if (dsp_upstream_remove_client(u, p).is_member)
            dsp_node_sum_abandon(u);
        dsp_node_pull_advance(u);
    }
}

/* The daemon may have revoked a member by itself, and the head will void the attempt when it hears. */
void dsp_relay_node_sum(struct dsp_relay *r, const struct dsp_peers *peers, const Dsp__NodeSum *command,
                        struct dsp_stamp stamp)
{
    DSP_AUTOFREE struct dsp_peer **members = dsp_alloc(command->n_credentials, sizeof(struct dsp_peer *));
    for (size_t i = 0; i < command->n_credentials; i++)
        if (!(members[i] = dsp_peers_find(peers, command->credentials[i])) || !members[i]->memory.params)
            return;
    EACH_UPSTREAM(u, r)
        dsp_node_sum_begin(u, stamp, members, command->n_credentials);
}

bool dsp_relay_take_progress(struct dsp_relay *r)
{
    if (!r)
        return false;
    uint64_t before = r->moves_told;
    r->moves_told = r->moves + dsp_transport_moves(r->transport);
    return r->moves_told != before;
}

/* Opening and closing. */

struct dsp_relay *dsp_relay_open(struct dsp_shard_core *c, struct dsp_stamp stamp)
{
    struct dsp_relay *r = DSP_NEW(struct dsp_relay);
    *r = (struct dsp_relay){c, .stamp = stamp};
    struct dsp_error why;
    if (dsp_buffer_pool_register(c->daemon->relay_buffers, &why) != DSP_OK ||
        dsp_transport_open(c->daemon->setup.loop, c->daemon->ucx, on_shard_packet, r, &r->transport, &why) !=
            DSP_OK) {
        dsp_op_notify(c, DSP_NOTICE(LOST, lost, DSP_REASON(&why)), stamp);
        free(r);
        return NULL;
    }
    if (c->daemon->setup.tunnel)
        dsp_transport_use_tunnel(r->transport, *c->daemon->setup.tunnel);
    Dsp__Route route = {DSP_MESSAGE(route), .ucx_address = dsp_transport_address(r->transport)};
    dsp_op_notify(c, DSP_NOTICE(RELAY_OPENED, relay_opened, &route), stamp);
    return r;
}

static enum dsp_status open_upstream(struct dsp_relay *r, const Dsp__Route *route, struct dsp_error *err)
{
    struct dsp_upstream *u = &r->upstreams[r->upstream_count];
    *u = (struct dsp_upstream){r, .slice = dsp_slice_of(r->core->slice, route->daemon)};
    DSP_TRY(dsp_link_open(r->transport, route->ucx_address, dsp_upstream_notify_down, u, &u->link, err));
    r->upstream_count++;
    DSP_TRY(dsp_link_allow_payloads(u->link, err));
    dsp_link_notify(u->link,
                    &(struct dsp_packet){DSP_PACKET_ECHO, r->stamp, .shard = (uint16_t)route->daemon});
    return DSP_OK;
}

enum dsp_status dsp_relay_connect(struct dsp_relay *r, const Dsp__Routes *routes, struct dsp_error *err)
{
    bool fits = !r->upstreams;
    for (size_t i = 0; i < routes->n_routes; i++)
        fits &= routes->routes[i]->daemon < r->core->slice.shard_count;
    if (!fits)
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "a relay cannot connect twice, or to a shard that is not there");
    r->upstreams = dsp_alloc(r->unproven = routes->n_routes, sizeof *r->upstreams);
    struct dsp_error why;
    for (size_t i = 0; i < routes->n_routes; i++) {
        if (open_upstream(r, routes->routes[i], &why) != DSP_OK) {
            dsp_op_notify(r->core, DSP_NOTICE(LOST, lost, DSP_REASON(&why)), r->stamp);
            break;
        }
    }
    return DSP_OK;
}

struct closing {
    struct dsp_op op;
    struct dsp_relay *relay;
};

/* The relay's last work on the device is over, and closing its transport ends the ops that are on the
 * network.
 */
static void finish_closing(struct dsp_op *op)
{
    struct dsp_relay *r = ((struct closing *)op)->relay;
    dsp_transport_close(r->transport);
    DSP_ASSERT(r->buffers.count == 0);
    EACH_UPSTREAM(u, r) {
        dsp_feedback_clear(&u->push.feedback);
        free(u->clients);
    }
    free(r->upstreams);
    free(r);
    dsp_op_free(op);
}

void dsp_relay_close(struct dsp_relay *r)
{
    if (!r)
        return;
    EACH_UPSTREAM(u, r) {
        dsp_link_close(u->link);
        u->link = NULL;
        u->client_count = 0;
    }
    dsp_buffer_cancel(r->core->daemon->relay_buffers, &r->buffers);
    dsp_buffer_write_off(r->core->daemon->relay_buffers, &r->buffers);
    struct closing *op = dsp_op_new(r->core, NULL, sizeof *op);
    op->relay = r;
    dsp_op_run(&op->op, NULL, finish_closing);
}
