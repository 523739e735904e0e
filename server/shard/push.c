#include "server/shard/push.h"

#include "cpu/quantize.h"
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
    DSP_EACH_PEER(p, sum->peers) {
        memset(p->push.started, 0, dsp_shard_most_chunks(sum->core));
        p->push.chunks_in = 0;
        p->push.is_mapped = false;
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
    return p->link && packet->kind == DSP_PACKET_PUSH && is_open(sum, packet->stamp) && !p->push.is_mapped;
}

/* The additions may still be on the work queue, but whatever the head does next is queued behind them. */
static void notify_pushed(struct dsp_peer *p, struct dsp_stamp stamp)
{
    p->push.is_init = false;
    dsp_pull_serve(p);
    dsp_shard_notify(p->core, DSP_NOTICE(PUSHED, pushed, &(Dsp__Empty)DSP__EMPTY__INIT), stamp);
}

static enum dsp_status write_parameters(struct dsp_op *op, struct dsp_store *store,
                                        DSP_UNUSED struct dsp_error *err)
{
    const struct dsp_peer_memory *m = &op->peer->memory;
    dsp_store_init_parameters(store, op->at,
                              op->buffer.bytes ? op->buffer.bytes : m->params + op->at.in_vector,
                              m->path == DSP__DATA_PATH__CUDA_IPC);
    return DSP_OK;
}

/* A chunk goes through take_chunk(), receive_chunk() once it has a buffer, on_received(), and add_chunk() on
 * the work queue. */

struct chunk {
    struct dsp_op op;
    struct dsp_push_sum *sum;
};

static enum dsp_status add_chunk(struct dsp_op *op, struct dsp_store *store, DSP_UNUSED struct dsp_error *err)
{
    struct dsp_part part = {op->buffer.bytes, op->packet.type, op->packet.scale};
    if (dsp_dtype_is_quantized(part.type)) {
        dsp_dequantize(op->buffer.bytes, false, op->buffer.bytes, part.type, op->at.count);
        part.type = DSP_F32;
    }
    dsp_store_add(store, op->at, op->accumulate, &part, 1, NULL);
    return DSP_OK;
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
    if (++p->push.chunks_in == dsp_slice_chunks(&op->core->slice, op->packet.type))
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
    const struct dsp_slice *slice = &p->core->slice;
    if (!dsp_slice_has_chunk(slice, packet->type, packet->chunk, payload.size))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a chunk that does not fit the model");
    if (p->push.started[packet->chunk])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent chunk %u twice", packet->chunk);

    p->push.started[packet->chunk] = true;
    struct chunk *c = dsp_op_new(p->core, p, sizeof *c);
    c->sum = sum;
    c->op.packet = *packet;
    c->op.payload = payload;
    c->op.at = dsp_slice_chunk(slice, packet->type, packet->chunk);
    dsp_op_request_buffer(&c->op, receive_chunk);
    return DSP_OK;
}

/* One packet without a payload says that the worker's mapped memory has the whole slice. */
static void take_mapped(struct dsp_peer *p, const struct dsp_packet *packet)
{
    if (p->push.is_init) {
        DSP_EACH_STRIPE(stripe, &p->core->slice) {
            struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
            op->at = stripe;
            dsp_op_run(op, write_parameters, dsp_op_free);
        }
    } else {
        p->push.is_mapped = true;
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
    struct dsp_slice slice;
    double squared_norms[DSP_MAX_STRIPES + 1];
    size_t norm_length, worker_count;
    const struct dsp_peer_memory *workers[];
};

static enum dsp_status reduce(struct dsp_op *op, struct dsp_store *store, DSP_UNUSED struct dsp_error *err)
{
    struct reduction *r = (struct reduction *)op;
    DSP_AUTOFREE struct dsp_part *parts = dsp_alloc(r->worker_count, sizeof *parts);
    DSP_EACH_STRIPE(stripe, &r->slice) {
        for (size_t i = 0; i < r->worker_count; i++)
            parts[i] = dsp_peer_memory_part(r->workers[i], store->bins, stripe.in_vector);
        dsp_store_add(store, stripe, op->accumulate, parts, r->worker_count,
                      &r->squared_norms[stripe.in_slice / r->norm_length]);
    }
    return DSP_OK;
}

static void on_reduced(struct dsp_op *op)
{
    struct reduction *r = (struct reduction *)op;
    Dsp__Norms norms = {DSP_MESSAGE(norms), .n_squares = dsp_ceil_div(r->slice.count, r->norm_length),
                        .squares = r->squared_norms};
    dsp_shard_notify(op->core, DSP_NOTICE(REDUCED, reduced, &norms), op->packet.stamp);
    dsp_op_free(op);
}

void dsp_push_reduce(struct dsp_push_sum *sum, struct dsp_stamp stamp)
{
    if (!is_open(sum, stamp))
        return;
    sum->open = false;
    struct reduction *r = dsp_op_new(sum->core, NULL, sizeof *r + sum->peers->count * sizeof(void *));
    r->op.packet.stamp = stamp;
    r->slice = sum->core->slice;
    r->op.accumulate = sum->has_chunk[0]; /* Every push is complete, so all chunks are alike in this. */
    r->norm_length = dsp_store_norm_length(sum->core->shape.norm_block, &r->slice);
    DSP_EACH_PEER(p, sum->peers)
        if (p->push.is_mapped)
            r->workers[r->worker_count++] = &p->memory;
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
