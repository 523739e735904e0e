/* Answering pulls, one at a time for each worker. A worker's parameters are written only in answer to one.
 *
 * Chunks are copied out before they are sent, so a slow worker never holds up an update. One that is
 * overtaken by an update sees chunks of two versions, and pulls again. */
#include "server/shard/internal.h"

static struct dsp_packet answer(const struct dsp_peer *p, uint64_t version)
{
    return (struct dsp_packet){
        .kind = DSP_PACKET_VALUES,
        .stamp = {.incarnation = p->shard->incarnation, .step = version, .credential = p->credential},
        .type = p->type,
        .serial = p->serial,
        .shard = p->shard->index,
    };
}

static bool take_pull(struct dsp_peer *p)
{
    if (!p->link || !p->pull_waiting || p->errands_out > 0 || p->pull.stamp.step > p->shard->version)
        return false;
    p->pull_waiting = false;
    p->serial = p->pull.serial;
    p->type = p->pull.type;
    return true;
}

bool dsp_outlet_claim(struct dsp_peer *p)
{
    if (!p->pull_waiting || !p->reach.params || p->pull.type != p->shard->broadcast_type || !take_pull(p))
        return false;
    p->errands_out++;
    return true;
}

void dsp_outlet_written(struct dsp_peer *p, uint64_t version)
{
    struct dsp_packet packet = answer(p, version);
    if (p->link && !p->shard->failed)
        dsp_link_notify(p->link, &packet);
    p->errands_out--;
    dsp_outlet_serve(p);
}

static enum dsp_status read_parameters(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    return dsp_store_read(store, e->extent, e->packet.type, !e->buffer,
                          e->buffer ? e->buffer : e->peer->reach.params, err);
}

static void on_written_in_place(struct dsp_errand *e)
{
    dsp_outlet_written(e->peer, e->packet.stamp.step);
    dsp_errand_free(e);
}

static void send_more(struct dsp_peer *p);

/* A send fails only with its link, which says so itself. */
static void on_sent(void *errand, DSP_UNUSED bool ok)
{
    struct dsp_errand *e = errand;
    e->peer->errands_out--;
    send_more(e->peer);
    dsp_outlet_serve(e->peer);
    dsp_errand_free(e);
}

static void send_chunk(struct dsp_errand *e)
{
    if (e->peer->link && !e->shard->failed)
        dsp_link_send(e->peer->link, &e->packet, e->buffer, e->extent.count * dsp_dtype_size(e->packet.type),
                      UCS_MEMORY_TYPE_HOST, on_sent, e);
    else
        dsp_errand_free(e);
}

static void read_chunk(struct dsp_errand *e)
{
    e->packet.stamp.step = e->shard->version;
    if (e->peer->link)
        dsp_errand_run(e, read_parameters, send_chunk);
    else
        dsp_errand_free(e);
}

static void send_more(struct dsp_peer *p)
{
    while (p->link && p->chunks_unsent > 0 && p->errands_out < DSP_PACKET_WINDOW) {
        size_t count = p->shard->shape.count;
        struct dsp_errand *e = dsp_errand_new(p->shard, p, sizeof *e);
        e->packet = answer(p, p->shard->version);
        e->packet.chunk = (uint32_t)(dsp_chunk_count(count, p->type) - p->chunks_unsent--);
        e->extent = dsp_chunk_extent(count, p->type, e->packet.chunk);
        p->errands_out++;
        dsp_errand_get_buffer(e, read_chunk);
    }
}

void dsp_outlet_serve(struct dsp_peer *p)
{
    if (!take_pull(p))
        return;
    struct dsp_shard *s = p->shard;
    struct dsp_packet packet = answer(p, s->version);
    if (p->pull.have_version == s->version) {
        dsp_link_notify(p->link, &packet);
    } else if (p->reach.params) {
        struct dsp_errand *e = dsp_errand_new(s, p, sizeof *e);
        e->packet = packet;
        e->extent.count = s->shape.count;
        p->errands_out++;
        dsp_errand_run(e, read_parameters, on_written_in_place);
    } else {
        p->chunks_unsent = dsp_chunk_count(s->shape.count, p->type);
        send_more(p);
    }
}
