#include "server/shard/pull.h"

#include "server/shard/delta.h"

/* With the update on the workers, the next step's pushes overwrite what is pulled. Only a worker that has
 * been evicted, or its relay, can still be pulling then, if a push has overtaken the head's word of that. */
static bool is_overwritten(const struct dsp_shard_core *c)
{
    return c->shape.sum_only && c->pushed_step > c->version;
}

static enum dsp_dtype type_of_answer(const struct dsp_peer *p)
{
    const struct dsp_packet *request = &p->pull.request;
    bool takes_delta = !p->memory.params && request->type == p->core->broadcast_type &&
                       request->have_version == p->core->delta_base &&
                       request->have_version != DSP_NO_VERSION;
    return dsp_dtype_is_quantized(request->type) && !takes_delta ? DSP_F32 : request->type;
}

/* A peer's pulls are answered one at a time. The first worker's wait until its own parameters are in. */
static bool take_pull(struct dsp_peer *p)
{
    const struct dsp_shard_core *c = p->core;
    const struct dsp_packet *request = &p->pull.request;
    if (!p->link || !p->pull.waiting || p->pull.ops_out > 0 || request->stamp.step > c->version ||
        p->push.is_init || is_overwritten(c))
        return false;
    p->pull.waiting = false;
    p->pull.answer = (struct dsp_packet){DSP_PACKET_VALUES,
                                         {c->incarnation, c->version, .credential = p->credential},
                                         .type = type_of_answer(p),
                                         .serial = request->serial,
                                         .shard = (uint16_t)c->slice.shard};
    return true;
}

static enum dsp_status read_parameters(struct dsp_op *op, struct dsp_store *store,
                                       DSP_UNUSED struct dsp_error *err)
{
    void *chunk = op->buffer.bytes;
    if (dsp_dtype_is_quantized(op->packet.type))
        dsp_delta_read(store, op->packet.type, op->packet.chunk, op->at, chunk);
    else
        dsp_store_read(store, op->at, op->packet.type, !chunk,
                       chunk ? chunk : op->peer->memory.params + op->at.in_vector);
    return DSP_OK;
}

/* Into mapped memory. */

bool dsp_pull_take_for_update(struct dsp_peer *p)
{
    if (!p->pull.waiting || !p->memory.params || p->pull.request.type != p->core->broadcast_type ||
        !take_pull(p))
        return false;
    p->pull.ops_out++;
    return true;
}

void dsp_pull_on_written(struct dsp_peer *p)
{
    DSP_ASSERT(p->pull.ops_out == 1);
    if (p->link && dsp_shard_is_serving(p->core))
        dsp_link_notify(p->link, &p->pull.answer);
    p->pull.ops_out--;
    dsp_pull_serve(p);
}

static void on_read_into_memory(struct dsp_op *op)
{
    dsp_pull_on_written(op->peer);
    dsp_op_free(op);
}

static void read_into_memory(struct dsp_peer *p)
{
    const struct dsp_slice *slice = &p->core->slice;
    p->pull.ops_out++;
    DSP_EACH_STRIPE(stripe, slice) {
        struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
        op->packet = p->pull.answer;
        op->at = stripe;
        dsp_op_run(op, read_parameters,
                   stripe.in_slice + stripe.count == slice->count ? on_read_into_memory : dsp_op_free);
    }
}

/* As messages. A chunk goes through send_more(), read_chunk() once it has a buffer, send_chunk() and
 * on_sent(). */

static void send_more(struct dsp_peer *p);

/* A send fails only with its link, which says so itself. */
static void on_sent(void *context, DSP_UNUSED bool ok)
{
    struct dsp_op *op = context;
    op->peer->pull.ops_out--;
    send_more(op->peer);
    dsp_pull_serve(op->peer);
    dsp_op_free(op);
}

static void send_chunk(struct dsp_op *op)
{
    if (op->peer->link && dsp_shard_is_serving(op->core))
        dsp_link_send(op->peer->link, &op->packet, op->buffer.bytes,
                      dsp_dtype_bytes(op->packet.type, op->at.count), UCS_MEMORY_TYPE_HOST, on_sent, op);
    else
        dsp_op_free(op);
}

static void read_chunk(void *context)
{
    struct dsp_op *op = context;
    op->packet.stamp.step = op->core->version;
    op->packet.have_version = op->core->delta_base;
    if (op->peer->link && !is_overwritten(op->core)) {
        dsp_op_run_needing(op, op->at.in_slice + op->at.count, read_parameters, send_chunk);
    } else {
        op->peer->pull.chunks_unsent = 0;
        on_sent(op, false);
    }
}

static void send_more(struct dsp_peer *p)
{
    while (p->link && p->pull.chunks_unsent > 0 && p->pull.ops_out < DSP_PACKET_WINDOW) {
        const struct dsp_slice *slice = &p->core->slice;
        struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
        op->packet = p->pull.answer;
        op->packet.chunk = (uint32_t)(dsp_slice_chunks(slice, op->packet.type) - p->pull.chunks_unsent--);
        op->at = dsp_slice_chunk(slice, op->packet.type, op->packet.chunk);
        p->pull.ops_out++;
        dsp_op_request_buffer(op, read_chunk);
    }
}

void dsp_pull_serve(struct dsp_peer *p)
{
    if (!take_pull(p))
        return;
    struct dsp_shard_core *c = p->core;
    if (p->pull.request.have_version == c->version) {
        dsp_link_notify(p->link, &p->pull.answer);
    } else if (p->memory.params) {
        read_into_memory(p);
    } else {
        p->pull.chunks_unsent = dsp_slice_chunks(&c->slice, p->pull.answer.type);
        send_more(p);
    }
}
