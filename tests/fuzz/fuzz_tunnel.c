/* The input's parts are packed Frames, which a guest sends to a tunnel. The channel is a stand-in. */
#include "proto/layout.h"
#include "proto/loop.h"
#include "proto/tunnel.h"
#include "tests/fuzz/receive.h"

struct dsp_channel {
    struct dsp_channel_tunnel *tunnel;
    struct dsp_tunnel_end *end;
    enum use { KEEPS, DECLINES, RECEIVES, USES } use; /* What its owner does with a payload. */
    size_t kept, arrived, delivered, sent;
};

void dsp_channel_set_tunnel(struct dsp_channel *c, struct dsp_channel_tunnel *tunnel)
{
    c->tunnel = tunnel;
}

struct dsp_channel_tunnel *dsp_channel_tunnel(const struct dsp_channel *c)
{
    return c->tunnel;
}

void dsp_channel_send(DSP_UNUSED struct dsp_channel *c, const Dsp__Frame *frame,
                      DSP_UNUSED const struct dsp_stamp *stamp)
{
    DSP_ASSERT(frame->tunnel->credit <= DSP_TUNNEL_WINDOW);
}

void dsp_channel_flush(struct dsp_channel *c)
{
    uint8_t *bytes;
    for (size_t size; c->tunnel->encode_next(c->tunnel, &bytes, &size); c->sent++)
        free(bytes);
}

static void on_packet(void *channel, const struct dsp_packet *packet, struct dsp_payload payload)
{
    static uint8_t buffer[DSP_CHUNK_BYTES];
    struct dsp_channel *c = channel;
    c->delivered += payload.size;
    DSP_ASSERT(payload.size <= sizeof buffer && c->delivered <= c->arrived);
    if (c->use == KEEPS)
        c->kept += payload.size;
    else if (c->use == RECEIVES && payload.size > 0)
        dsp_tunnel_receive(c->end, payload, buffer, NULL, NULL);
    else
        dsp_tunnel_decline(c->end, payload);
    DSP_ASSERT(c->kept <= DSP_TUNNEL_WINDOW);
    dsp_tunnel_send(c->end, packet, NULL, 0, NULL, NULL);
}

void fuzz(struct fuzz_input in)
{
    struct dsp_channel c = {.use = fuzz_choose(&in, USES)};
    c.end = dsp_tunnel_open(uv_default_loop(), &c, on_packet, &c);
    for (bool ok = true; ok && in.size > 0;) {
        struct dsp_error err = {0};
        Dsp__Frame *frame = fuzz_receive(fuzz_part(&in));
        if (frame && frame->body_case == DSP__FRAME__BODY_TUNNEL) {
            c.arrived += frame->tunnel->part.len;
            ok = fuzz_ok(c.tunnel->take(c.tunnel, frame->tunnel, &err), &err);
        }
        dsp_message_free(frame);
    }
    c.tunnel->detach(c.tunnel);
    dsp_tunnel_close(c.end);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}
