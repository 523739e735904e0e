#include "worker/lib/echo.h"

#define CHUNK_ROUNDS 3 /* The quickest counts, since TCP starts slowly and a machine may be busy. */

static void send_round(struct dsp_echo *e)
{
    if (e->rounds_left == 0 || e->session->link_count == 0)
        return;
    e->sent_s = dsp_now_s();
    dsp_link_send(e->session->links[e->packet.shard].link, &e->packet, e->bytes,
                  e->packet.serial > 0 ? e->size : 0, UCS_MEMORY_TYPE_HOST, NULL, NULL);
}

void dsp_echo_begin(struct dsp_echo *e, struct dsp_session *session, uint16_t shard, size_t size)
{
    *e = (struct dsp_echo){session,
                           {DSP_PACKET_ECHO, session->stamp, .shard = shard},
                           .rounds_left = size > 0 ? 1 + CHUNK_ROUNDS : 1,
                           size > 0 ? dsp_alloc(2, size) : NULL,
                           size};
    send_round(e);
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
