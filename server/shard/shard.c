#include <stdlib.h>

#include "common/bounds.h"
#include "common/log.h"
#include "common/text.h"
#include "proto/loop.h"
#include "server/shard/internal.h"

void dsp_shard_notify(struct dsp_shard *s, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    if (!s->closing)
        s->setup.notice(s->setup.owner, notice, stamp);
}

/* Founding. */

struct founding {
    struct dsp_errand errand;
    struct dsp_store_shape shape;
};

static enum dsp_status open_store(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    dsp_store_close(store);
    return dsp_store_open(store, e->shard->setup.device, ((struct founding *)e)->shape, err);
}

static enum dsp_status found(struct dsp_shard *s, const Dsp__Init *order, struct dsp_stamp stamp,
                             struct dsp_error *err)
{
    if (order->total > DSP_MAX_PARAMETERS || order->offset >= order->total || order->count == 0 ||
        order->count > order->total - order->offset || order->moments > 2 ||
        order->broadcast_type > DSP_F16 ||
        (order->norm_block && order->count / order->norm_block > DSP_MAX_NORM_BLOCKS))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "no model has such a slice");
    if (order->shard_count > 1)
        dsp_log("shard %u of %u holds %s of the model's %s values", order->shard, order->shard_count,
                dsp_text_count((double)order->count).text, dsp_text_count((double)order->total).text);
    dsp_shard_revoke_all(s);
    s->incarnation = stamp.incarnation;
    s->version = stamp.step;
    s->attempt = (struct dsp_stamp){0};
    s->gathering = false;
    s->index = (uint16_t)order->shard;
    s->total = order->total;
    s->offset = order->offset;
    s->shape = (struct dsp_store_shape){order->count, order->moments, order->averaged, order->norm_block};
    s->broadcast_type = (enum dsp_dtype)order->broadcast_type;
    free(s->summed);
    s->summed = dsp_alloc(dsp_shard_most_chunks(s), 1);

    struct founding *f = dsp_errand_new(s, NULL, sizeof *f);
    f->shape = s->shape;
    dsp_errand_run(&f->errand, open_store, dsp_errand_free);
    return DSP_OK;
}

/* Pieces of checkpoints. The head keeps few on the way, so they need no turn at the workers' buffers. */

struct carriage {
    struct dsp_errand errand;
    enum dsp_vector vector;
    bool writing;
    float values[];
};

static enum dsp_status carry(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    struct carriage *c = (struct carriage *)e;
    return c->writing ? dsp_store_put(store, c->vector, e->extent, c->values, err)
                      : dsp_store_get(store, c->vector, e->extent, c->values, err);
}

static void on_carried(struct dsp_errand *e)
{
    struct carriage *c = (struct carriage *)e;
    Dsp__Chunk piece = DSP__CHUNK__INIT;
    piece.vector = c->vector;
    piece.offset = e->extent.offset;
    piece.count = e->extent.count;
    piece.values = (ProtobufCBinaryData){c->writing ? 0 : piece.count * sizeof(float), (uint8_t *)c->values};
    dsp_shard_notify(e->shard, DSP_NOTICE(CHUNK, chunk, &piece), e->packet.stamp);
    dsp_errand_free(e);
}

static enum dsp_status move_piece(struct dsp_shard *s, const Dsp__Chunk *piece, bool writing,
                                  struct dsp_stamp stamp, struct dsp_error *err)
{
    size_t size = piece->count * sizeof(float);
    if (!dsp_store_has(s->shape, piece->vector) || piece->count == 0 || piece->offset > s->shape.count ||
        piece->count > DSP_MIN(DSP_CHUNK_ELEMENTS, s->shape.count - piece->offset) ||
        piece->values.len != (writing ? size : 0))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a piece of a checkpoint does not fit the shard");
    struct carriage *c = dsp_errand_new(s, NULL, sizeof *c + size);
    c->errand.packet.stamp = stamp;
    c->errand.extent = (struct dsp_extent){piece->offset, piece->count};
    c->vector = piece->vector;
    c->writing = writing;
    if (writing)
        memcpy(c->values, piece->values.data, size);
    dsp_errand_run(&c->errand, carry, on_carried);
    return DSP_OK;
}

enum dsp_status dsp_shard_obey(struct dsp_shard *s, const Dsp__Command *order, struct dsp_stamp stamp,
                               struct dsp_error *err)
{
    if (order->what_case == DSP__COMMAND__WHAT_INIT)
        return found(s, order->init, stamp, err);
    if (stamp.incarnation != s->incarnation || s->incarnation == 0)
        return DSP_OK;

    struct dsp_peer *p = dsp_peers_find(s, stamp.credential);
    switch (order->what_case) {
    case DSP__COMMAND__WHAT_ADMIT:
        return dsp_peers_admit(s, order->admit, stamp, err);
    case DSP__COMMAND__WHAT_REVOKE:
        if (p)
            dsp_peer_revoke(p);
        return DSP_OK;
    case DSP__COMMAND__WHAT_REDUCE:
        dsp_pass_measure(s, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_LAMB_NORMS:
        return dsp_pass_update(s, order->lamb_norms, true, stamp, err);
    case DSP__COMMAND__WHAT_UPDATE:
        return dsp_pass_update(s, order->update, false, stamp, err);
    case DSP__COMMAND__WHAT_READ:
        return move_piece(s, order->read, false, stamp, err);
    case DSP__COMMAND__WHAT_WRITE:
        return move_piece(s, order->write, true, stamp, err);
    default:
        return dsp_fail(err, DSP_ERR_PROTOCOL, "there is no order of kind %d", order->what_case);
    }
}

/* The shard's life. */

enum dsp_status dsp_shard_open(const struct dsp_shard_setup *setup, struct dsp_shard **out,
                               struct dsp_error *err)
{
    struct dsp_shard *s = DSP_NEW(struct dsp_shard);
    s->setup = *setup;
    STAILQ_INIT(&s->buffer_queue);
    if (dsp_ucx_open(&setup->local, &s->context, err) != DSP_OK)
        goto free_shard;
    if (dsp_transport_open(setup->loop, s->context, dsp_peers_packet, s, &s->transport, err) != DSP_OK)
        goto close_context;
    if (dsp_lane_open(setup->loop, &s->lane, err) != DSP_OK)
        goto close_transport;
    dsp_errand_buffers_open(s);
    uv_timer_init(setup->loop, &s->stall_timer);
    s->stall_timer.data = s;
    *out = s;
    return DSP_OK;

close_transport:
    dsp_transport_close(s->transport);
close_context:
    dsp_ucp.cleanup(s->context);
free_shard:
    free(s);
    return dsp_error_code(err);
}

/* The errands of revoked peers end at their next stop, so the lane and the transport each empty in one go. */
void dsp_shard_close(struct dsp_shard *s)
{
    s->closing = true;
    dsp_shard_revoke_all(s);
    dsp_lane_close(s->lane);
    dsp_transport_close(s->transport);
    dsp_ucp.cleanup(s->context);
    dsp_store_close(&s->store);
    dsp_errand_buffers_close(s);
    free(s->summed);
    free(s->peers);
    uv_close((uv_handle_t *)&s->stall_timer, dsp_handle_free_data);
}

ProtobufCBinaryData dsp_shard_address(const struct dsp_shard *s)
{
    return dsp_transport_address(s->transport);
}
