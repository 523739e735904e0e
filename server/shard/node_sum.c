#include "server/shard/node_sum.h"

static bool is_same_attempt(struct dsp_stamp a, struct dsp_stamp b)
{
    return a.step == b.step && a.attempt == b.attempt;
}

/* A chunk goes through send_more(), add_up() once it has a buffer, add_parts() on the work queue,
 * send_chunk() and finish_chunk(). The attempt may be replaced during any of those waits. */

static bool is_wanted(const struct dsp_relay_op *r)
{
    return r->upstream->link && is_same_attempt(r->op.packet.stamp, r->upstream->push.attempt) &&
           dsp_shard_is_serving(r->op.core);
}

static void send_more(struct dsp_upstream *u);

static void finish_chunk(struct dsp_relay_op *r)
{
    struct dsp_upstream *u = r->upstream;
    u->push.ops_out--;
    dsp_op_free(&r->op);
    send_more(u);
}

/* A send fails only with its link, which says so itself. */
static void on_sent(void *context, bool ok)
{
    struct dsp_relay_op *r = context;
    r->upstream->relay->moves += ok;
    finish_chunk(r);
}

static void send_chunk(struct dsp_op *op)
{
    struct dsp_relay_op *r = (struct dsp_relay_op *)op;
    if (is_wanted(r))
        dsp_link_send(r->upstream->link, &op->packet, op->buffer.bytes,
                      dsp_dtype_bytes(op->packet.type, op->at.count), UCS_MEMORY_TYPE_HOST, on_sent, r);
    else
        finish_chunk(r);
}

static enum dsp_status quantize_sum(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct dsp_upstream *u = ((struct dsp_relay_op *)op)->upstream;
    struct dsp_device *d = store->device;
    d->ops->download(d, op->buffer.bytes, store->scratch, op->at.count * sizeof(float));
    DSP_TRY(d->ops->sync(d, err));
    dsp_feedback_quantize(&u->push.feedback, op->packet.stamp.step, u->slice.count, op->at.in_slice,
                          op->buffer.bytes, op->packet.type, op->buffer.bytes, op->at.count);
    return DSP_OK;
}

/* The CPU sums straight into the buffer, unless the result has yet to be rounded. */
static enum dsp_status add_parts(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    const struct dsp_relay_op *r = (struct dsp_relay_op *)op;
    struct dsp_device *d = store->device;
    DSP_AUTOFREE struct dsp_part *parts = dsp_alloc(r->worker_count, sizeof *parts);
    for (size_t i = 0; i < r->worker_count; i++)
        parts[i] = dsp_peer_memory_part(r->workers[i], r->binned, op->at.in_vector);
    bool narrows = dsp_dtype_size(op->packet.type) < sizeof(float);
    void *sum = d->sharing || narrows ? store->scratch : op->buffer.bytes;

    if (r->binned)
        d->ops->merge(d,
                      &(struct dsp_merge){sum, op->at.count, .parts = parts, .part_count = r->worker_count});
    else
        d->ops->reduce(
            d, &(struct dsp_reduce){sum, op->at.count, .parts = parts, .part_count = r->worker_count});
    if (dsp_dtype_is_quantized(op->packet.type))
        return quantize_sum(op, store, err);
    if (narrows)
        d->ops->download_as(d, op->buffer.bytes, op->packet.type, sum, op->at.count, 1 / op->packet.scale);
    else if (d->sharing)
        d->ops->download(d, op->buffer.bytes, sum, op->at.count * dsp_dtype_size(op->packet.type));
    return DSP_OK;
}

static void add_up(void *context)
{
    struct dsp_relay_op *r = context;
    if (!is_wanted(r)) {
        finish_chunk(r);
        return;
    }
    DSP_EACH_CLIENT(client, r->upstream)
        if (client->is_member)
            r->workers[r->worker_count++] = &client->peer->memory;
    dsp_op_run_needing(&r->op, 0, add_parts, send_chunk);
}

/* Returns where in the vector the part begins that every member has finished, and adds up their weights. */
static uint64_t find_ready(const struct dsp_upstream *u, double *weight)
{
    uint64_t from = 0;
    DSP_EACH_CLIENT(client, u) {
        if (!client->is_member)
            continue;
        bool has_pushed = is_same_attempt(client->push.stamp, u->push.attempt);
        from = DSP_MAX(from, has_pushed ? client->push.ready_from : UINT64_MAX);
        *weight += client->push.scale;
    }
    return from;
}

static void send_more(struct dsp_upstream *u)
{
    while (u->link && u->push.chunks_unsent > 0 && u->push.ops_out < DSP_PACKET_WINDOW) {
        enum dsp_dtype type = u->relay->core->push_type;
        double weight = 0;
        if (dsp_slice_chunk(&u->slice, type, u->push.chunks_unsent - 1).in_vector < find_ready(u, &weight))
            return;
        struct dsp_packet packet = {DSP_PACKET_PUSH,
                                    u->push.attempt,
                                    (uint32_t)--u->push.chunks_unsent,
                                    type,
                                    dsp_push_scale(type, weight),
                                    .shard = (uint16_t)u->slice.shard};
        u->push.ops_out++;
        dsp_upstream_begin_chunk(u, &packet, (struct dsp_payload){0}, add_up);
    }
}

void dsp_node_sum_abandon(struct dsp_upstream *u)
{
    u->push.attempt = (struct dsp_stamp){0};
    u->push.chunks_unsent = 0;
    DSP_EACH_CLIENT(client, u)
        client->is_member = false;
}

void dsp_node_sum_begin(struct dsp_upstream *u, struct dsp_stamp attempt, struct dsp_peer *const *members,
                        size_t member_count)
{
    dsp_node_sum_abandon(u);
    for (size_t i = 0; i < member_count; i++)
        dsp_upstream_client(u, members[i])->is_member = true;
    u->push.attempt = attempt;
    u->push.chunks_unsent = dsp_slice_chunks(&u->slice, u->relay->core->push_type);
    send_more(u);
}

void dsp_node_sum_on_push(struct dsp_upstream *u, struct dsp_peer *p, const struct dsp_packet *packet)
{
    dsp_upstream_client(u, p)->push = *packet;
    send_more(u);
    if (packet->ready_from == 0)
        dsp_shard_notify(p->core, DSP_NOTICE(RELAYED, relayed, &(Dsp__Empty)DSP__EMPTY__INIT), packet->stamp);
}
