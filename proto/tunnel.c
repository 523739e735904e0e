#include "proto/tunnel.h"

#include <sys/queue.h>

#include "proto/layout.h"
#include "proto/loop.h"

/* Credit goes back in lumps, since each frame of it costs a write. */
#define LEAST_CREDIT (DSP_TUNNEL_WINDOW / 16)

/* A send that waits for its turn; or a send or a receive that is over, and waits for its callback. */
struct transfer {
    TAILQ_ENTRY(transfer) next;
    struct dsp_tunnel_end *end;
    uint8_t header[DSP_PACKET_SIZE];
    const uint8_t *payload;
    size_t size, sent;
    dsp_transfer_fn *done;
    void *context;
    bool ok;
};
TAILQ_HEAD(transfers, transfer);

/* A payload that is arriving, or that its end has yet to receive or decline. */
struct arrival {
    LIST_ENTRY(arrival) next;
    struct dsp_packet packet;
    size_t size, filled;
    uint8_t bytes[];
};

struct tunnel {
    struct dsp_channel_tunnel base;
    struct dsp_channel *channel;   /* NULL once it has closed. */
    struct dsp_tunnel_end *newest; /* NULL once that has. */
    unsigned references;           /* The channel's, and each end's. */
    struct transfers sends;
    size_t credit;     /* What we may send. */
    size_t held, owed; /* What the peer has used of its own, and how much of that we are done with. */
    struct arrival *arriving;
    uint64_t moves;
};

struct dsp_tunnel_end {
    uv_idle_t idle; /* Runs while callbacks are due. */
    struct tunnel *tunnel;
    struct transfers finished;
    LIST_HEAD(, arrival) arrivals;
    dsp_packet_fn *on_packet;
    void *owner;
};

static size_t cost_of(size_t payload_size)
{
    return DSP_TUNNEL_PACKET_COST + payload_size;
}

/* Callbacks. */

static void call_back(uv_idle_t *idle)
{
    struct dsp_tunnel_end *end = idle->data;
    for (struct transfer *x; (x = TAILQ_FIRST(&end->finished));) {
        TAILQ_REMOVE(&end->finished, x, next);
        if (x->done)
            x->done(x->context, x->ok);
        free(x);
    }
    uv_idle_stop(idle);
}

static void finish(struct transfer *x, bool ok)
{
    x->ok = ok;
    TAILQ_INSERT_TAIL(&x->end->finished, x, next);
    uv_idle_start(&x->end->idle, call_back);
}

/* Sending. */

static bool encode_next(struct dsp_channel_tunnel *base, uint8_t **bytes, size_t *size)
{
    struct tunnel *t = (struct tunnel *)base;
    struct transfer *x = TAILQ_FIRST(&t->sends);
    if (!x || (x->sent == 0 && cost_of(x->size) > t->credit))
        return false;

    Dsp__Tunnel frame = DSP__TUNNEL__INIT;
    if (x->sent == 0) {
        t->credit -= cost_of(x->size);
        frame.header = (ProtobufCBinaryData){sizeof x->header, x->header};
        frame.size = (uint32_t)x->size;
    }
    if (x->size > 0)
        frame.part = (ProtobufCBinaryData){DSP_MIN(x->size - x->sent, DSP_TUNNEL_PART_SIZE),
                                           (uint8_t *)x->payload + x->sent};
    *bytes = dsp_frame_encode(DSP_FRAME(TUNNEL, tunnel, &frame), NULL, size);
    t->moves++;
    if ((x->sent += frame.part.len) == x->size) {
        TAILQ_REMOVE(&t->sends, x, next);
        finish(x, true);
    }
    return true;
}

void dsp_tunnel_send(struct dsp_tunnel_end *end, const struct dsp_packet *packet, const void *payload,
                     size_t size, dsp_transfer_fn *done, void *context)
{
    struct tunnel *t = end->tunnel;
    struct transfer *x = DSP_NEW(struct transfer);
    *x = (struct transfer){.end = end, .payload = payload, .size = size, .done = done, .context = context};
    dsp_packet_encode(packet, x->header);
    if (t->channel) {
        TAILQ_INSERT_TAIL(&t->sends, x, next);
        dsp_channel_flush(t->channel);
    } else {
        finish(x, false);
    }
}

/* Those of one end or, with NULL, of all. */
static void fail_sends(struct tunnel *t, const struct dsp_tunnel_end *end)
{
    for (struct transfer *x = TAILQ_FIRST(&t->sends), *after; x; x = after) {
        after = TAILQ_NEXT(x, next);
        if (!end || x->end == end) {
            TAILQ_REMOVE(&t->sends, x, next);
            finish(x, false);
        }
    }
}

/* Receiving. */

static void release(struct tunnel *t, struct arrival *a)
{
    t->owed += cost_of(a->size);
    free(a);
    if (!t->channel || t->owed < LEAST_CREDIT)
        return;
    Dsp__Tunnel frame = {DSP_MESSAGE(tunnel), .credit = (uint32_t)t->owed};
    t->held -= t->owed;
    t->owed = 0;
    dsp_channel_send(t->channel, DSP_FRAME(TUNNEL, tunnel, &frame), NULL);
}

static enum dsp_status begin_arrival(struct tunnel *t, const Dsp__Tunnel *frame, struct dsp_error *err)
{
    struct dsp_packet packet;
    if (!dsp_packet_decode(&packet, frame->header.data, frame->header.len))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a packet's header is malformed");
    if (frame->size > DSP_CHUNK_BYTES)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a payload of %u bytes is over the limit of %zu", frame->size,
                        DSP_CHUNK_BYTES);
    if ((t->held += cost_of(frame->size)) > DSP_TUNNEL_WINDOW)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its packets are over the window of %d bytes",
                        DSP_TUNNEL_WINDOW);
    if (t->arriving)
        release(t, t->arriving);
    t->arriving = dsp_reserve(NULL, &(size_t){0}, sizeof *t->arriving + frame->size, 1);
    *t->arriving = (struct arrival){.packet = packet, .size = frame->size};
    return DSP_OK;
}

/* The owner may close the channel and the end, and so free the tunnel. */
static void deliver(struct tunnel *t, struct arrival *a)
{
    struct dsp_tunnel_end *end = t->newest;
    struct dsp_packet packet = a->packet;
    struct dsp_payload payload = {a->size > 0 ? a : NULL, a->size};
    if (end && payload.descriptor)
        LIST_INSERT_HEAD(&end->arrivals, a, next);
    else
        release(t, a);
    if (end)
        end->on_packet(end->owner, &packet, payload);
}

static enum dsp_status take(struct dsp_channel_tunnel *base, const Dsp__Tunnel *frame, struct dsp_error *err)
{
    struct tunnel *t = (struct tunnel *)base;
    if (frame->credit > DSP_TUNNEL_WINDOW - t->credit)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it gave credit for more than was sent");
    t->credit += frame->credit;
    if (frame->credit > 0)
        dsp_channel_flush(t->channel);
    if (frame->header.len > 0)
        DSP_TRY(begin_arrival(t, frame, err));

    struct arrival *a = t->arriving;
    if (frame->part.len > (a ? a->size - a->filled : 0))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a payload is longer than its packet has said");
    if (frame->part.len > 0) {
        memcpy(a->bytes + a->filled, frame->part.data, frame->part.len);
        a->filled += frame->part.len;
        t->moves++;
    }
    if (a && a->filled == a->size) {
        t->arriving = NULL;
        deliver(t, a);
    }
    return DSP_OK;
}

void dsp_tunnel_decline(struct dsp_tunnel_end *end, struct dsp_payload payload)
{
    struct arrival *a = payload.descriptor;
    if (!a)
        return;
    LIST_REMOVE(a, next);
    release(end->tunnel, a);
}

void dsp_tunnel_receive(struct dsp_tunnel_end *end, struct dsp_payload payload, void *buffer,
                        dsp_transfer_fn *done, void *context)
{
    memcpy(buffer, ((const struct arrival *)payload.descriptor)->bytes, payload.size);
    dsp_tunnel_decline(end, payload);
    struct transfer received = {.end = end, .done = done, .context = context};
    finish(dsp_duplicate(&received, sizeof received), true);
}

uint64_t dsp_tunnel_moves(const struct dsp_tunnel_end *end)
{
    return end->tunnel->moves;
}

/* Opening and closing. */

static void unref(struct tunnel *t)
{
    if (--t->references > 0)
        return;
    free(t->arriving);
    free(t);
}

static void detach(struct dsp_channel_tunnel *base)
{
    struct tunnel *t = (struct tunnel *)base;
    t->channel = NULL;
    fail_sends(t, NULL);
    unref(t);
}

struct dsp_tunnel_end *dsp_tunnel_open(uv_loop_t *loop, struct dsp_channel *channel, dsp_packet_fn *on_packet,
                                       void *owner)
{
    struct tunnel *t = (struct tunnel *)dsp_channel_tunnel(channel);
    if (!t) {
        t = DSP_NEW(struct tunnel);
        *t = (struct tunnel){{encode_next, take, detach},
                             channel,
                             .references = 1,
                             .sends = TAILQ_HEAD_INITIALIZER(t->sends),
                             .credit = DSP_TUNNEL_WINDOW};
        dsp_channel_set_tunnel(channel, &t->base);
    }
    struct dsp_tunnel_end *end = t->newest = DSP_NEW(struct dsp_tunnel_end);
    *end = (struct dsp_tunnel_end){.idle.data = end,
                                   .tunnel = t,
                                   .finished = TAILQ_HEAD_INITIALIZER(end->finished),
                                   .on_packet = on_packet,
                                   .owner = owner};
    t->references++;
    uv_idle_init(loop, &end->idle);
    return end;
}

/* A callback may send again. */
void dsp_tunnel_close(struct dsp_tunnel_end *end)
{
    struct tunnel *t = end->tunnel;
    t->newest = t->newest == end ? NULL : t->newest;
    for (fail_sends(t, end); !TAILQ_EMPTY(&end->finished); fail_sends(t, end))
        call_back(&end->idle);
    for (struct arrival *a = LIST_FIRST(&end->arrivals), *after; a; a = after) {
        after = LIST_NEXT(a, next);
        release(t, a);
    }
    unref(t);
    uv_close((uv_handle_t *)&end->idle, dsp_handle_free_data);
}
