#include "server/shard/upstream.h"

void dsp_upstream_begin_chunk(struct dsp_upstream *u, const struct dsp_packet *packet,
                              struct dsp_payload payload, void (*granted)(void *op))
{
    struct dsp_shard_core *c = u->relay->core;
    struct dsp_relay_op *r = dsp_op_new(c, NULL, sizeof *r + u->client_count * sizeof(void *));
    r->upstream = u;
    r->binned = packet->type == DSP_BINNED;
    r->op.packet = *packet;
    r->op.payload = payload;
    r->op.at = dsp_slice_chunk(&u->slice, packet->type, packet->chunk);
    r->op.buffer = (struct dsp_buffer){c->daemon->relay_buffers, &u->relay->buffers, granted, .context = r};
    dsp_buffer_request(&r->op.buffer);
}

struct dsp_relay_client *dsp_upstream_client(struct dsp_upstream *u, struct dsp_peer *p)
{
    DSP_EACH_CLIENT(client, u)
        if (client->peer == p)
            return client;
    u->clients = dsp_reserve(u->clients, &u->client_capacity, u->client_count + 1, sizeof *u->clients);
    u->clients[u->client_count] = (struct dsp_relay_client){.peer = p};
    return &u->clients[u->client_count++];
}

struct dsp_relay_client dsp_upstream_remove_client(struct dsp_upstream *u, const struct dsp_peer *p)
{
    struct dsp_relay_client removed = {0};
    size_t kept = 0;
    DSP_EACH_CLIENT(client, u)
        *(client->peer == p ? &removed : &u->clients[kept++]) = *client;
    u->client_count = kept;
    removed.peer = NULL;
    return removed;
}

void dsp_upstream_notify_down(void *upstream, const struct dsp_error *why)
{
    const struct dsp_upstream *u = upstream;
    struct dsp_error err = *why;
    dsp_error_prefix(&err, "on the way to shard %zu", u->slice.shard);
    dsp_shard_notify(u->relay->core, DSP_NOTICE(LINK_DOWN, link_down, DSP_REASON(&err)), u->relay->stamp);
}
