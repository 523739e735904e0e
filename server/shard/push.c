#include "server/shard/push.h"

#include "server/shard/pull.h"

/* The head never says that an attempt is void, since a push could overtake its word. The first push with a
 * later stamp says so. */
static void begin_attempt_if_newer(struct dsp_push_sum *sum, struct dsp_stamp stamp)
{
    if (stamp.step != sum->core->version + 1 ||
        (stamp.step == sum->attempt.step && stamp.attempt <= sum->attempt.attempt))
        return;
    sum->attempt = stamp;
    sum->core->pushed_step = stamp.step;
    sum->open = true;
    memset(sum->has_chunk, 0, dsp_shard_most_chunks(sum->core));
    for (size_t n = 0; n < sum->peers->count; n++) {
        struct dsp_peer *p = sum->peers->by_worker[n];
        if (p) {
            memset(p->push.started, 0, dsp_shard_most_chunks(sum->core));
            p->push.chunks_in = 0;
            p->push.mapped.values = NULL;
        }
    }
}

static bool is_open(const struct dsp_push_sum *sum, struct dsp_stamp stamp)
{
    return sum->open && stamp.step == sum->attempt.step && stamp.attempt == sum->attempt.attempt;
}

/* This is asked again after every wait, since the attempt may have been voided or the worker revoked
 * meanwhile. */
static bool is_wanted(const struct dsp_push_sum *sum, const struct dsp_peer *p,
                      const struct dsp_packet *packet)
{
    if (p->push.is_init)
        return p->link && packet->kind == DSP_PACKET_INIT_PUSH;
    return p->link && packet->kind == DSP_PACKET_PUSH && is_open(sum, packet->stamp) &&
           !p->push.mapped.values;
}

/* The additions may still be on the work queue, but whatever the head does next is queued behind them. */
static void notify_pushed(struct dsp_peer *p, struct dsp_stamp stamp)
{
    p->push.is_init = false;
    dsp_pull_serve(p);
    dsp_shard_notify(p->core, DSP_NOTICE(PUSHED, pushed, &(Dsp__Empty)DSP__EMPTY__INIT), stamp);
}

static enum dsp_status write_parameters(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    const struct dsp_peer_memory *m = &op->peer->memory;
    return dsp_store_init_parameters(store, op->extent, op->buffer.bytes ? op->buffer.bytes : m->params,
                                     m->path == DSP__DATA_PATH__CUDA_IPC, err);
}

/* A chunk goes through take_chunk(), receive_chunk() once it has a buffer, on_received(), and add_chunk() on
 * the work queue. */

struct chunk {
    struct dsp_op op;
    struct dsp_push_sum *sum;
};

static enum dsp_status add_chunk(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct dsp_part part = {op->buffer.bytes, op->packet.type, op->packet.scale};
    return dsp_store_add(store, op->extent, op->accumulate, &part, 1, NULL, err);
}

static void on_received(void *context, bool ok)
{
    struct dsp_op *op = context;
    struct dsp_push_sum *sum = ((struct chunk *)op)->sum;
    struct dsp_peer *p = op->peer;
    if (!ok && p->link)
        dsp_peer_notify_link_down(p, &(struct dsp_error){DSP_ERR_LOST, "a transfer from it broke off"});
    if (!ok || !is_wanted(sum, p, &op->packet)) {
        dsp_op_free(op);
        return;
    }
    op->accumulate = sum->has_chunk[op->packet.chunk];
    sum->has_chunk[op->packet.chunk] = true;
    dsp_op_run(op, p->push.is_init ? write_parameters : add_chunk, dsp_op_free);
    if (++p->push.chunks_in == dsp_chunk_count(op->core->shape.count, op->packet.type))
        notify_pushed(p, op->packet.stamp);
}

static void receive_chunk(void *context)
{
    struct dsp_op *op = context;
    if (is_wanted(((struct chunk *)op)->sum, op->peer, &op->packet)) {
        dsp_transport_receive(op->core->transport, op->payload, op->buffer.bytes, UCS_MEMORY_TYPE_HOST,
                              on_received, op);
    } else {
        dsp_transport_decline(op->core->transport, op->payload);
        dsp_op_free(op);
    }
}

static enum dsp_status take_chunk(struct dsp_push_sum *sum, struct dsp_peer *p,
                                  const struct dsp_packet *packet, struct dsp_payload payload,
                                  struct dsp_error *err)
{
    size_t chunks = dsp_chunk_count(p->core->shape.count, packet->type);
    if (packet->chunk >= chunks || p->push.started[packet->chunk])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent chunk %u of %zu out of turn", packet->chunk, chunks);
    struct dsp_extent extent = dsp_chunk_extent(p->core->shape.count, packet->type, packet->chunk);
    if (payload.size != extent.count * dsp_dtype_size(packet->type))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent %zu bytes for %zu values", payload.size,
                        extent.count);

    p->push.started[packet->chunk] = true;
    struct chunk *c = dsp_op_new(p->core, p, sizeof *c);
    c->sum = sum;
    c->op.packet = *packet;
    c->op.payload = payload;
    c->op.extent = extent;
    dsp_op_request_buffer(&c->op, receive_chunk);
    return DSP_OK;
}

/* One packet without a payload says that the worker's mapped memory has the whole slice. */
static void take_mapped(struct dsp_peer *p, const struct dsp_packet *packet)
{
    if (p->push.is_init) {
        struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
        op->extent.count = p->core->shape.count;
        dsp_op_run(op, write_parameters, dsp_op_free);
    } else {
        p->push.mapped = (struct dsp_part){p->memory.gradient, packet->type, packet->scale};
    }
    notify_pushed(p, packet->stamp);
}

enum dsp_status dsp_push_on_packet(struct dsp_push_sum *sum, struct dsp_peer *p,
                                   const struct dsp_packet *packet, struct dsp_payload payload,
                                   struct dsp_error *err)
{
    if (packet->kind == DSP_PACKET_PUSH)
        begin_attempt_if_newer(sum, packet->stamp);
    if (!is_wanted(sum, p, packet)) {
        dsp_transport_decline(p->core->transport, payload);
        return DSP_OK;
    }
    if (p->push.is_init && packet->type != DSP_F32)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its initial parameters are not fp32");
    if (!p->push.is_init && (packet->type == DSP_BINNED) != (p->core->shape.norm_block > 0))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the job takes no %s pushes", dsp_dtype_name(packet->type));
    if (!p->memory.params == !payload.descriptor)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it did not use the data path that it was given");
    if (payload.descriptor)
        return take_chunk(sum, p, packet, payload, err);
    take_mapped(p, packet);
    return DSP_OK;
}

/* Reducing. The peers need no references here, since a revoked peer's memory is closed later on the same
 * queue. */

struct reduction {
    struct dsp_op op;
    double squared_norms[DSP_MAX_NORM_BLOCKS + 1];
    size_t norm_count, part_count;
    struct dsp_part parts[];
};

static enum dsp_status reduce(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct reduction *r = (struct reduction *)op;
    return dsp_store_add(store, op->extent, op->accumulate, r->parts, r->part_count, r->squared_norms, err);
}

static void on_reduced(struct dsp_op *op)
{
    struct reduction *r = (struct reduction *)op;
    Dsp__Norms norms = {DSP_MESSAGE(norms), .n_squares = r->norm_count, .squares = r->squared_norms};
    dsp_shard_notify(op->core, DSP_NOTICE(REDUCED, reduced, &norms), op->packet.stamp);
    dsp_op_free(op);
}

void dsp_push_reduce(struct dsp_push_sum *sum, struct dsp_stamp stamp)
{
    if (!is_open(sum, stamp))
        return;
    sum->open = false;
    struct reduction *r = dsp_op_new(sum->core, NULL, sizeof *r + sum->peers->count * sizeof *r->parts);
    r->op.packet.stamp = stamp;
    r->op.extent.count = sum->core->shape.count;
    r->op.accumulate = sum->has_chunk[0]; /* Every push is complete, so all chunks are alike in this. */
    r->norm_count = dsp_store_norm_count(sum->core->shape);
    DSP_ASSERT(r->norm_count <= DSP_COUNT_OF(r->squared_norms));
    for (size_t n = 0; n < sum->peers->count; n++)
        if (sum->peers->by_worker[n] && sum->peers->by_worker[n]->push.mapped.values)
            r->parts[r->part_count++] = sum->peers->by_worker[n]->push.mapped;
    dsp_op_run(&r->op, reduce, on_reduced);
}

static enum dsp_status discard(DSP_UNUSED struct dsp_op *op, struct dsp_store *store,
                               DSP_UNUSED struct dsp_error *err)
{
    if (store->device->ops->discard)
        store->device->ops->discard(store->device, store->sum, store->shape.count * sizeof(float));
    return DSP_OK;
}

/* The next step's first push may have overtaken the command. */
void dsp_push_discard(struct dsp_push_sum *sum, uint64_t step)
{
    if (sum->attempt.step == step)
        dsp_op_run(dsp_op_new(sum->core, NULL, sizeof(struct dsp_op)), discard, dsp_op_free);
}
