#include "worker/lib/echo.h"

/* Of each kind. The quickest counts, since TCP starts slowly and a machine may be busy. */
#define TIMINGS 3

static bool has_chunk(const struct dsp_packet *packet)
{
    return packet->serial % 2 == 1;
}

static void send_round(struct dsp_echo *e)
{
    if (e->rounds_left == 0 || e->session->link_count == 0)
        return;
    e->sent_s = dsp_now_s();
    struct dsp_link *link = e->session->links[e->packet.shard].link;
    if (has_chunk(&e->packet))
        dsp_link_send(link, &e->packet, e->bytes, e->size, UCS_MEMORY_TYPE_HOST, NULL, NULL);
    else
        dsp_link_notify(link, &e->packet);
}

enum dsp_status dsp_echo_begin(struct dsp_echo *e, struct dsp_session *session, uint16_t shard, size_t size,
                               struct dsp_error *err)
{
    *e = (struct dsp_echo){session,
                           {DSP_PACKET_ECHO, session->stamp, .shard = shard},
                           .rounds_left = size > 0 ? 2 * TIMINGS : 1,
                           .size = size,
                           .bare_s = INFINITY,
                           .chunk_s = INFINITY};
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
    double *quickest_s = has_chunk(&e->packet) ? &e->chunk_s : &e->bare_s;
    *quickest_s = fmin(*quickest_s, dsp_now_s() - e->sent_s);
    e->packet.serial++;
    e->rounds_left--;
    send_round(e);
}

void dsp_echo_on_packet(struct dsp_echo *e, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_transport *transport = e->session->transport;
    if (e->rounds_left == 0 || packet->serial != e->packet.serial ||
        payload.size != (has_chunk(packet) ? e->size : 0))
        dsp_transport_decline(transport, payload);
    else if (payload.descriptor)
        dsp_transport_receive(transport, payload, (char *)e->bytes + e->size, UCS_MEMORY_TYPE_HOST,
                              on_returned, e);
    else
        on_returned(e, true);
}

/* A chunk's rendezvous crosses the network three times, but only the first chunk of many waits for that. */
double dsp_echo_estimate_s(const struct dsp_echo *e, size_t bytes)
{
    if (isinf(e->chunk_s))
        return 0;
    double chunks = (double)bytes / (double)e->size, first_s = e->chunk_s / 2;
    double later_s = fmax(first_s - 1.5 * e->bare_s, first_s / DSP_PACKET_WINDOW);
    return fmin(chunks, 1) * first_s + fmax(chunks - 1, 0) * later_s;
}

double dsp_echo_add_flight(const struct dsp_echo *e, size_t bytes, double seconds)
{
    if (isinf(e->chunk_s))
        return seconds;
    double first_chunk_s = fmin((double)bytes / (double)e->size, 1) * (e->chunk_s - e->bare_s) / 2;
    return e->bare_s / 2 + fmax(seconds, first_chunk_s);
}
