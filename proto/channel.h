/* An encrypted control connection on libuv: frames in and out, with heartbeats.
 *
 * Events come only from the loop, never from inside a call, and the owner may do anything in them. */
#pragma once

#include <uv.h>

#include "proto/address.h"
#include "proto/frame.h"
#include "proto/key.h"
#include "proto/send_queue.h"

struct dsp_channel;

struct dsp_channel_events {
    /* The handshake is done, and frames may be sent. May be NULL. */
    void (*opened)(void *owner);
    /* `frame` is borrowed for the call. */
    void (*frame)(void *owner, const Dsp__Frame *frame);
    /* The channel is gone and must not be used again. `why` is the peer's reason, if it gave one. */
    void (*closed)(void *owner, const struct dsp_error *why);

    /* These two are for an owner that passes frames on to another channel, and may be NULL. */
    void (*heard)(void *owner);   /* Bytes have come, such as a heartbeat, but no frame for the owner. */
    void (*drained)(void *owner); /* The socket has taken more of what was sent. */
};

/* As uv_tcp_bind(), but the address may be local. */
int dsp_channel_bind(uv_tcp_t *listener, const union dsp_address *address);

/* Either may fail later, through `closed`. A peer has ten seconds to finish the handshake. */
struct dsp_channel *dsp_channel_accept(uv_tcp_t *listener, const struct dsp_key *key,
                                       const struct dsp_channel_events *events, void *owner);
struct dsp_channel *dsp_channel_connect(uv_loop_t *loop, const union dsp_address *to,
                                        const struct dsp_key *key, const struct dsp_channel_events *events,
                                        void *owner);

/* The number of the invitation whose key an open channel has, or 0 for the job's key. */
uint64_t dsp_channel_invitation(const struct dsp_channel *c);

/* A channel without TLS, over a socket whose other end is in this process. It takes over `fd`, and is open at
 * once, with no event to say so. */
struct dsp_channel *dsp_channel_open_inner(uv_loop_t *loop, int fd, const struct dsp_channel_events *events,
                                           void *owner);

/* These move a channel that was accepted to another loop. Call the first from its `opened`, before anything
 * is sent. It returns NULL, and changes nothing, for want of a descriptor. Otherwise the channel is gone, and
 * the result must be given to the second. */
struct dsp_channel_in_transit *dsp_channel_leave_loop(struct dsp_channel *c);
struct dsp_channel *dsp_channel_enter_loop(uv_loop_t *loop, struct dsp_channel_in_transit *moving,
                                           const struct dsp_channel_events *events, void *owner);

/* The silence that is allowed between the head and a client that waits for a reply. */
#define DSP_CLIENT_SILENCE_S 60

/* Silence is counted in beats rather than read off a clock, so that a process which was itself stopped does
 * not wake up and blame its peers. */
#define DSP_BEATS_PER_SILENCE 4

/* Starts heartbeats. The channel closes with DSP_ERR_TIMEOUT if the peer is silent for this long. */
void dsp_channel_keep_alive(struct dsp_channel *c, double silence_s);

/* Has a channel that is kept alive stay open through any silence, for a peer that is worth waiting for. */
void dsp_channel_outlast_silence(struct dsp_channel *c);

/* How long the peer has been silent, in whole beats. */
double dsp_channel_silent_s(const struct dsp_channel *c);

/* Copies the frame and returns at once. `stamp` may be NULL. */
void dsp_channel_send(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp);

/* The same, but it leaves with the next frame that is sent, or as the loop comes round. Many frames then cost
 * one write, and wake the peer once. */
void dsp_channel_post(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp);

/* Takes over `source`. Whatever is sent later, and the close, stay behind its last frame. */
void dsp_channel_send_source(struct dsp_channel *c, struct dsp_frame_source *source);

/* Whether more than DSP_CHANNEL_WINDOW bytes wait for the socket. */
bool dsp_channel_is_backlogged(const struct dsp_channel *c);

/* A channel that is paused reads nothing more, though the frames that it has read still come. Once the
 * peer has hung up, it reads on to the end. This is not for one that is kept alive. */
void dsp_channel_pause(struct dsp_channel *c, bool paused);

/* What carries a channel's Tunnel frames. Those that it has to send wait until the channel has no other. */
struct dsp_channel_tunnel {
    /* Gives the bytes of one frame, or returns false. It must not call the channel. */
    bool (*encode_next)(struct dsp_channel_tunnel *tunnel, uint8_t **bytes, size_t *size);
    /* A failure closes the channel. */
    enum dsp_status (*take)(struct dsp_channel_tunnel *tunnel, const Dsp__Tunnel *frame,
                            struct dsp_error *err);
    /* The channel is closing, and must not be used again. */
    void (*detach)(struct dsp_channel_tunnel *tunnel);
};

/* Gives an open channel its tunnel, for good, and tunes its socket as long_link.h describes. */
void dsp_channel_set_tunnel(struct dsp_channel *c, struct dsp_channel_tunnel *tunnel);
struct dsp_channel_tunnel *dsp_channel_tunnel(const struct dsp_channel *c); /* NULL if it has none. */

/* Call it when the tunnel has something new to send. */
void dsp_channel_flush(struct dsp_channel *c);

/* Between these two, all that is sent stays here, except for heartbeats. A close discards it. */
void dsp_channel_cork(struct dsp_channel *c);
void dsp_channel_uncork(struct dsp_channel *c);

/* Sends the peer the reason, and closes once everything has left, or once a second passes in which the queue
 * does not advance. No event follows. */
void dsp_channel_close(struct dsp_channel *c, const struct dsp_error *why);

/* Closes the socket in a forked child, where it would otherwise hide the parent's death from the peer. */
void dsp_channel_disown(const struct dsp_channel *c);

union dsp_address dsp_channel_local_address(const struct dsp_channel *c);
union dsp_address dsp_channel_peer_address(const struct dsp_channel *c);
