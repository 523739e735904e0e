#include "worker/lib/echo.h"

#define CHUNK_ROUNDS 3 /* The quickest counts, since TCP starts slowly and a machine may be busy. */

static void send_round(struct dsp_echo *e)
{
    if (e->rounds_left == 0 || e->session->link_count == 0)
        return;
    e->sent_s = dsp_now_s();
    struct dsp_link *link = e->session->links[e->packet.shard].link;
    if (e->packet.serial > 0)
        dsp_link_send(link, &e->packet, e->bytes, e->size, UCS_MEMORY_TYPE_HOST, NULL, NULL);
    else
        dsp_link_notify(link, &e->packet);
}

enum dsp_status dsp_echo_begin(struct dsp_echo *e, struct dsp_session *session, uint16_t shard, size_t size,
                               struct dsp_error *err)
{
    *e = (struct dsp_echo){session,
                           {DSP_PACKET_ECHO, session->stamp, .shard = shard},
                           .rounds_left = size > 0 ? 1 + CHUNK_ROUNDS : 1,
                           .size = size};
    if (size > 0) {
        DSP_TRY(dsp_ucx_alloc(session->ucx, 2 * size, &e->bytes, err));
        memset(e->bytes, 0, size);
    }
    send_round(e);
    return DSP_OK;
}

static void on_returned(void *echo, bool ok)
{
    struct dsp_echo *e = echo;
    if (!ok)
        return;
    double seconds = dsp_now_s() - e->sent_s;
    if (e->packet.serial > 0)
        e->quickest_s = e->packet.serial == 1 ? seconds : fmin(e->quickest_s, seconds);
    e->packet.serial++;
    e->rounds_left--;
    send_round(e);
}

void dsp_echo_on_packet(struct dsp_echo *e, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_transport *transport = e->session->transport;
    if (e->rounds_left == 0 || packet->serial != e->packet.serial ||
        payload.size != (packet->serial > 0 ? e->size : 0))
        dsp_transport_decline(transport, payload);
    else if (payload.descriptor)
        dsp_transport_receive(transport, payload, (char *)e->bytes + e->size, UCS_MEMORY_TYPE_HOST,
                              on_returned, e);
    else
        on_returned(e, true);
}
