#include "server/shard/echo.h"

static void on_sent(void *op, DSP_UNUSED bool ok)
{
    dsp_op_free(op);
}

/* An echo that breaks off needs no notice, since the worker's proof then fails. */
static void on_received(void *context, bool ok)
{
    struct dsp_op *op = context;
    if (ok && op->peer->link)
        dsp_link_send(op->peer->link, &op->packet, op->buffer.bytes, op->payload.size, UCS_MEMORY_TYPE_HOST,
                      on_sent, op);
    else
        dsp_op_free(op);
}

static void receive(void *context)
{
    struct dsp_op *op = context;
    if (op->peer->link) {
        dsp_transport_receive(op->core->transport, op->payload, op->buffer.bytes, UCS_MEMORY_TYPE_HOST,
                              on_received, op);
    } else {
        dsp_transport_decline(op->core->transport, op->payload);
        dsp_op_free(op);
    }
}

enum dsp_status dsp_echo_send_back(struct dsp_peer *p, const struct dsp_packet *packet,
                                   struct dsp_payload payload, struct dsp_error *err)
{
    if (payload.size > (p->memory.params ? 0 : DSP_CHUNK_BYTES))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent an echo of %zu bytes", payload.size);
    if (!payload.descriptor) {
        dsp_link_notify(p->link, packet);
        return DSP_OK;
    }
    struct dsp_op *op = dsp_op_new(p->core, p, sizeof *op);
    op->packet = *packet;
    op->payload = payload;
    dsp_op_request_buffer(op, receive);
    return DSP_OK;
}
