/* The part of transport.h that needs no UCX: packets and their payloads inside a control connection, between
 * a guest and the gateway. Each call is as its namesake there.
 *
 * A payload does not wait at its sender, which would cost a round trip for each. It leaves in small parts
 * whenever the channel has nothing else to send, and the receiver keeps it until it is received or declined.
 * The sender then gets its credit back. So an end that is slow holds up the other, and keeps one window at
 * most.
 *
 * A channel may have several ends in turn. Packets go to the newest. An end outlives its channel, and its
 * sends then fail. */
#pragma once

#include "proto/channel.h"
#include "proto/long_link.h"
#include "proto/transport.h"

#define DSP_TUNNEL_WINDOW DSP_LONG_LINK_WINDOW
#define DSP_TUNNEL_PACKET_COST 4096 /* What a packet takes of the window, beyond its payload. */
#define DSP_TUNNEL_PART_SIZE (32 << 10)

struct dsp_tunnel_end;

struct dsp_tunnel_end *dsp_tunnel_open(uv_loop_t *loop, struct dsp_channel *channel, dsp_packet_fn *on_packet,
                                       void *owner);
void dsp_tunnel_close(struct dsp_tunnel_end *end);

/* `size` is at most DSP_CHUNK_BYTES. It may be 0, and `done` may be NULL. */
void dsp_tunnel_send(struct dsp_tunnel_end *end, const struct dsp_packet *packet, const void *payload,
                     size_t size, dsp_transfer_fn *done, void *context);
void dsp_tunnel_receive(struct dsp_tunnel_end *end, struct dsp_payload payload, void *buffer,
                        dsp_transfer_fn *done, void *context);
void dsp_tunnel_decline(struct dsp_tunnel_end *end, struct dsp_payload payload);

uint64_t dsp_tunnel_moves(const struct dsp_tunnel_end *end);
