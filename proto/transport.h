/* The data plane: packets, driven by libuv. Sleeps when there is nothing to do.
 *
 * UCX carries payloads, and whatever leaves the machine. Between processes of one machine, packets without a
 * payload go over a Unix socket, so they need neither a network interface nor a UCX that works. A guest has a
 * tunnel in place of UCX.
 *
 * Callbacks come only from the loop, never from inside a call of ours or of UCX's, and may do anything but
 * close the transport. Whether a peer is alive is for the control plane to say: a link may not notice one
 * that is stopped, or has closed its own. */
#pragma once

#include <uv.h>

#include "proto/channel.h"
#include "proto/packet.h"
#include "proto/ucx.h"

struct dsp_transport;
struct dsp_link;

/* Bytes that wait at their sender. Each payload must be received or declined, now or later. */
struct dsp_payload {
    void *descriptor; /* NULL if the packet came alone. */
    size_t size;
};

typedef void dsp_packet_fn(void *owner, const struct dsp_packet *packet, struct dsp_payload payload);

/* Called exactly once, whatever happens. Until then the transfer's buffer is borrowed. */
typedef void dsp_transfer_fn(void *context, bool ok);

typedef void dsp_broken_fn(void *owner, const struct dsp_error *why);

/* `ucx` is borrowed until close. Packets may come from anyone: their credentials say from whom. */
enum dsp_status dsp_transport_open(uv_loop_t *loop, const struct dsp_ucx *ucx, dsp_packet_fn *on_packet,
                                   void *owner, struct dsp_transport **out, struct dsp_error *err);

/* For a guest, whose transport has no UCX: a link to an empty address goes through this channel's tunnel. */
void dsp_transport_use_tunnel(struct dsp_transport *t, struct dsp_channel *channel);

/* It rises whenever a part of a payload moves through a tunnel, where a whole one may take long. */
uint64_t dsp_transport_moves(const struct dsp_transport *t);

/* Close the links first. The transfers that this cuts short get their callbacks before it returns. */
void dsp_transport_close(struct dsp_transport *t);

/* What a peer needs for dsp_link_open(). It lives as long as the transport. */
ProtobufCBinaryData dsp_transport_address(const struct dsp_transport *t);

/* Fails, with the cause, if its UCX could not start. Only links that do without it can then be opened. */
enum dsp_status dsp_transport_check_ucx(const struct dsp_transport *t, struct dsp_error *err);

/* `buffer` has room for the whole payload. Here and in a send, the buffer must be registered with the
 * transport's UCX, and `memory` says where it is. */
void dsp_transport_receive(struct dsp_transport *t, struct dsp_payload payload, void *buffer,
                           ucs_memory_type_t memory, dsp_transfer_fn *done, void *context);
void dsp_transport_decline(struct dsp_transport *t, struct dsp_payload payload);

/* UCX does not check addresses, so `address` must come from an authenticated peer. `broken` is called at most
 * once. */
enum dsp_status dsp_link_open(struct dsp_transport *t, ProtobufCBinaryData address, dsp_broken_fn *broken,
                              void *owner, struct dsp_link **out, struct dsp_error *err);

/* Both ends call this before they send anything, if payloads are to pass. It fails, with the cause, if the
 * UCX of either does not work or the two do not mix. The link must be closed either way. */
enum dsp_status dsp_link_allow_payloads(struct dsp_link *link, struct dsp_error *err);

/* Does not wait for the peer. Transfers under way end soon, unless it is frozen or cut off: they then last
 * until it answers or dies, TCP gives up, or the transport closes. */
void dsp_link_close(struct dsp_link *link);

/* Sends a packet with a payload, which stays where it is until the peer receives or declines it. */
void dsp_link_send(struct dsp_link *link, const struct dsp_packet *packet, const void *payload, size_t size,
                   ucs_memory_type_t memory, dsp_transfer_fn *done, void *context);

/* Sends a packet alone. */
void dsp_link_notify(struct dsp_link *link, const struct dsp_packet *packet);
