/* A control connection. It runs TLS, cuts the incoming bytes into frames, and exchanges heartbeats. */
#include "proto/channel.h"

#include <fcntl.h>
#include <poll.h>

#include "proto/long_link.h"
#include "proto/loop.h"
#include "proto/tls.h"

#define HANDSHAKE_MS 10000
#define LINGER_MS 1000

enum state {
    AWAITING_TLS, /* The peer has sent nothing yet. */
    HANDSHAKING,
    AWAITING_HELLO, /* Only a server waits for one. */
    OPEN,
    CLEARTEXT, /* The peer does not speak TLS, and its first frame will say why. */
};

struct dsp_channel {
    uv_tcp_t tcp;
    uv_timer_t timer; /* Times the handshake, then the heartbeats or a pause, then the close. */
    uv_timer_t flush_timer;
    uv_connect_t connect;
    uv_shutdown_t shutdown;
    int open_handles;

    enum state state;
    bool is_client, is_paused;
    struct dsp_tls *tls; /* NULL if bytes pass as they are. */
    struct dsp_channel_tunnel *tunnel;
    struct dsp_long_link link; /* Only with a tunnel. */
    struct dsp_decoder decoder;
    struct dsp_send_queue out;
    double silence_s;
    uint64_t silent_beats;
    bool outlasts_silence;
    int start_fault;

    const struct dsp_channel_events *events; /* NULL once the channel is closing. */
    void *owner;
};

static uv_stream_t *stream_of(struct dsp_channel *c)
{
    return (uv_stream_t *)&c->tcp;
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct dsp_channel *c = handle->data;
    if (--c->open_handles > 0)
        return;
    dsp_decoder_free(&c->decoder);
    dsp_send_queue_free(&c->out);
    dsp_tls_close(c->tls);
    free(c);
}

static void disconnect_owner(struct dsp_channel *c)
{
    c->events = NULL;
    if (c->tunnel)
        c->tunnel->detach(c->tunnel);
    c->tunnel = NULL;
}

static void destroy(struct dsp_channel *c)
{
    disconnect_owner(c);
    if (uv_is_closing((uv_handle_t *)&c->tcp))
        return;
    uv_close((uv_handle_t *)&c->tcp, on_handle_closed);
    uv_close((uv_handle_t *)&c->timer, on_handle_closed);
    uv_close((uv_handle_t *)&c->flush_timer, on_handle_closed);
}

/* Sending. */

static void on_lingered(uv_timer_t *timer)
{
    destroy(timer->data);
}

static void on_written(struct dsp_send_queue *q)
{
    struct dsp_channel *c = DSP_OWNER_OF(q, struct dsp_channel, out);
    if (!c->events && dsp_send_queue_is_empty(q))
        return;
    if (!c->events)
        uv_timer_start(&c->timer, on_lingered, LINGER_MS, 0);
    dsp_channel_flush(c);
    if (c->events && c->events->drained)
        c->events->drained(c->owner);
}

/* The socket takes a frame of the tunnel only when it has little left to send, and libuv holds one at most.
 * So that is all that any other frame can find ahead of it. */
static void write_for_tunnel(struct dsp_channel *c)
{
    uint8_t *bytes;
    size_t size;
    if (c->out.unwritten > 0 || !c->tunnel->encode_next(c->tunnel, &bytes, &size))
        return;
    dsp_long_link_adapt(&c->link);
    dsp_send_queue_write(&c->out, c->tls, bytes, size);
}

/* After the last frame of a channel that is closing, it shuts the sending side. */
void dsp_channel_flush(struct dsp_channel *c)
{
    dsp_send_queue_flush(&c->out, c->tls);
    if (!dsp_send_queue_is_empty(&c->out))
        return;
    if (c->tunnel)
        write_for_tunnel(c);
    else if (!c->events && (c->state != OPEN || uv_shutdown(&c->shutdown, stream_of(c), NULL) != 0))
        destroy(c);
}

bool dsp_channel_is_backlogged(const struct dsp_channel *c)
{
    return dsp_send_queue_is_backlogged(&c->out);
}

static void on_flush_due(uv_timer_t *timer)
{
    struct dsp_channel *c = timer->data;
    if (!dsp_send_queue_is_empty(&c->out))
        dsp_channel_flush(c);
}

static void enqueue(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    size_t size;
    uint8_t *bytes = dsp_frame_encode(frame, stamp, &size);
    dsp_send_queue_add(&c->out, bytes, size,
                       frame->body_case == DSP__FRAME__BODY_HEARTBEAT ||
                           frame->body_case == DSP__FRAME__BODY_CLOSE);
}

void dsp_channel_post(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    if (dsp_send_queue_is_empty(&c->out))
        uv_timer_start(&c->flush_timer, on_flush_due, 0, 0);
    enqueue(c, frame, stamp);
}

void dsp_channel_send(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    enqueue(c, frame, stamp);
    dsp_channel_flush(c);
}

void dsp_channel_send_source(struct dsp_channel *c, struct dsp_frame_source *source)
{
    dsp_send_queue_add_source(&c->out, source);
    dsp_channel_flush(c);
}

void dsp_channel_cork(struct dsp_channel *c)
{
    c->out.is_corked = true;
}

void dsp_channel_uncork(struct dsp_channel *c)
{
    dsp_send_queue_uncork(&c->out);
    dsp_channel_flush(c);
}

void dsp_channel_set_tunnel(struct dsp_channel *c, struct dsp_channel_tunnel *tunnel)
{
    uv_os_fd_t fd = -1;
    uv_fileno((const uv_handle_t *)&c->tcp, &fd);
    c->link = dsp_long_link_tune(fd);
    c->tunnel = tunnel;
}

struct dsp_channel_tunnel *dsp_channel_tunnel(const struct dsp_channel *c)
{
    return c->tunnel;
}

/* Closing. */

/* The channel reads on to the peer's end of file, because closing with bytes unread would reset the
 * connection and could lose the Close frame. A peer without the key is not waited for, or a crowd of such
 * peers could use up every descriptor. One that is in the middle of the handshake can be told nothing. */
void dsp_channel_close(struct dsp_channel *c, const struct dsp_error *why)
{
    if (c->state < AWAITING_HELLO) {
        destroy(c);
        return;
    }
    dsp_channel_pause(c, false);
    disconnect_owner(c);
    uv_timer_start(&c->timer, on_lingered, LINGER_MS, 0);
    dsp_channel_send(c, DSP_FRAME(CLOSE, close, DSP_REASON(why)), NULL);
}

/* Ends the channel from our side, and reports that to the owner. */
static void end(struct dsp_channel *c, const struct dsp_error *why, bool send_reason)
{
    const struct dsp_channel_events *events = c->events;
    if (events && send_reason)
        dsp_channel_close(c, why);
    else
        destroy(c);
    if (events)
        events->closed(c->owner, why);
}

static void end_with_errno(struct dsp_channel *c, int status)
{
    const char *why = status == UV_EOF ? "the connection was closed" : uv_strerror(status);
    end(c, DSP_ERROR(DSP_ERR_LOST, "%s", why), false);
}

/* Receiving. */

static enum dsp_status refuse_version(const struct dsp_channel *c, const char *peers, bool peer_is_older,
                                      struct dsp_error *err)
{
    DSP_AUTOFREE char *ours = dsp_format("version %d", DSP_PROTOCOL_VERSION);
    return dsp_fail(err, DSP_ERR_MISMATCH,
                    "the daemon speaks protocol %s and its client %s; upgrade dsparam for the %s",
                    c->is_client ? peers : ours, c->is_client ? ours : peers,
                    peer_is_older == c->is_client ? "daemon" : "client");
}

static enum dsp_status check_hello(const struct dsp_channel *c, const Dsp__Frame *frame,
                                   struct dsp_error *err)
{
    if (frame->body_case != DSP__FRAME__BODY_HELLO)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its first frame is no Hello");
    if (frame->hello->version == DSP_PROTOCOL_VERSION)
        return DSP_OK;
    DSP_AUTOFREE char *theirs = dsp_format("version %u", frame->hello->version);
    return refuse_version(c, theirs, frame->hello->version < DSP_PROTOCOL_VERSION, err);
}

/* A client from before TLS begins with its Hello, and such a daemon answers ours with a Close. */
static enum dsp_status refuse_cleartext(const struct dsp_channel *c, const Dsp__Frame *frame,
                                        struct dsp_error *err)
{
    if (c->is_client && frame->body_case == DSP__FRAME__BODY_CLOSE)
        return refuse_version(c, "version 2 or older", true, err);
    DSP_TRY(check_hello(c, frame, err));
    return dsp_fail(err, DSP_ERR_PROTOCOL, "it does not speak TLS");
}

static void open_for_owner(struct dsp_channel *c)
{
    c->state = OPEN;
    if (c->events->opened)
        c->events->opened(c->owner);
}

static enum dsp_status take_frame(struct dsp_channel *c, const Dsp__Frame *frame, bool *delivered,
                                  struct dsp_error *err)
{
    if (c->state == CLEARTEXT)
        return refuse_cleartext(c, frame, err);
    if (frame->body_case == DSP__FRAME__BODY_CLOSE) {
        bool known = frame->close->code > DSP_OK && frame->close->code <= DSP_RELEASED;
        end(c, DSP_ERROR(known ? frame->close->code : DSP_ERR_LOST, "%s", frame->close->text), false);
    } else if (c->state == AWAITING_HELLO) {
        DSP_TRY(check_hello(c, frame, err));
        open_for_owner(c);
    } else if (frame->body_case == DSP__FRAME__BODY_TUNNEL && c->tunnel) {
        return c->tunnel->take(c->tunnel, frame->tunnel, err);
    } else if (frame->body_case != DSP__FRAME__BODY_HEARTBEAT) {
        *delivered = true;
        c->events->frame(c->owner, frame);
    }
    return DSP_OK;
}

/* Adds what TLS has to the decoder, which may only advance the handshake. */
static enum dsp_status decrypt(struct dsp_channel *c, size_t *count, struct dsp_error *err)
{
    size_t room;
    uint8_t *space = dsp_decoder_space(&c->decoder, &room);
    enum dsp_status status = dsp_tls_read(c->tls, space, room, count, err);
    c->decoder.end += *count;
    if (c->state > HANDSHAKING)
        return status;

    if (status == DSP_OK && dsp_tls_is_established(c->tls))
        c->state = AWAITING_HELLO;
    if (c->state == AWAITING_HELLO && c->is_client) {
        Dsp__Hello hello = {DSP_MESSAGE(hello), DSP_PROTOCOL_VERSION};
        dsp_channel_post(c, DSP_FRAME(HELLO, hello, &hello), NULL);
        open_for_owner(c);
    } else {
        dsp_send_queue_write(&c->out, c->tls, NULL, 0);
    }
    return status;
}

static void take_frames(struct dsp_channel *c)
{
    bool delivered = false;
    for (size_t more = 1; c->events && more > 0;) {
        Dsp__Frame *frame;
        struct dsp_error err;
        enum dsp_status status = dsp_decoder_next(
            &c->decoder, c->state == CLEARTEXT ? DSP_CLEARTEXT_FRAME_LIMIT : DSP_FRAME_LIMIT, &frame, &err);
        more = frame != NULL;
        if (status == DSP_OK && frame)
            status = take_frame(c, frame, &delivered, &err);
        else if (status == DSP_OK && c->tls)
            status = decrypt(c, &more, &err);
        dsp_message_free(frame);
        if (status == DSP_ERR_PROTOCOL && c->state != OPEN)
            dsp_error_prefix(&err, "this is not the dsparam protocol");
        if (status != DSP_OK)
            end(c, &err, true);
    }
    if (!delivered && c->events && c->events->heard)
        c->events->heard(c->owner);
}

/* Encrypted bytes only pass through the decoder's space, on their way to TLS. */
static void on_space_needed(uv_handle_t *handle, DSP_UNUSED size_t suggested, uv_buf_t *buffer)
{
    struct dsp_channel *c = handle->data;
    buffer->base = (char *)dsp_decoder_space(&c->decoder, &buffer->len);
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer)
{
    struct dsp_channel *c = stream->data;
    const uint8_t *bytes = (const uint8_t *)buffer->base;
    if (count < 0)
        end_with_errno(c, (int)count);
    if (count <= 0 || !c->events)
        return;

    if (c->state == AWAITING_TLS)
        c->state = dsp_tls_may_begin_with(bytes[0]) ? HANDSHAKING : CLEARTEXT;
    if (c->state == CLEARTEXT) {
        dsp_tls_close(c->tls);
        c->tls = NULL;
    }
    if (c->tls)
        dsp_tls_feed(c->tls, bytes, (size_t)count);
    else
        c->decoder.end += (size_t)count;
    c->silent_beats = 0;
    take_frames(c);
}

static bool has_hung_up(const struct dsp_channel *c)
{
    struct pollfd peer = {-1, .events = POLLRDHUP};
    uv_fileno((const uv_handle_t *)&c->tcp, &peer.fd);
    return poll(&peer, 1, 0) > 0;
}

static void on_still_paused(uv_timer_t *timer)
{
    dsp_channel_pause(timer->data, true);
}

void dsp_channel_pause(struct dsp_channel *c, bool paused)
{
    paused = paused && !has_hung_up(c);
    if (paused && !c->is_paused) {
        uv_read_stop(stream_of(c));
        uv_timer_start(&c->timer, on_still_paused, LINGER_MS, LINGER_MS);
    } else if (!paused && c->is_paused) {
        uv_read_start(stream_of(c), on_space_needed, on_read);
        uv_timer_stop(&c->timer);
    }
    c->is_paused = paused;
}

/* Heartbeats. */

static void on_beat(uv_timer_t *timer)
{
    struct dsp_channel *c = timer->data;
    if (c->silent_beats++ < DSP_BEATS_PER_SILENCE || c->outlasts_silence)
        dsp_channel_send(c, DSP_EMPTY_FRAME(HEARTBEAT, heartbeat), NULL);
    else
        end(c, DSP_ERROR(DSP_ERR_TIMEOUT, "the connection was silent for %g s", c->silence_s), true);
}

void dsp_channel_keep_alive(struct dsp_channel *c, double silence_s)
{
    uint64_t beat_ms = dsp_milliseconds(silence_s / DSP_BEATS_PER_SILENCE);
    c->silence_s = silence_s;
    uv_timer_start(&c->timer, on_beat, beat_ms, beat_ms);
}

void dsp_channel_outlast_silence(struct dsp_channel *c)
{
    c->outlasts_silence = true;
}

double dsp_channel_silent_s(const struct dsp_channel *c)
{
    return c->silent_beats > 1 ? (double)(c->silent_beats - 1) * c->silence_s / DSP_BEATS_PER_SILENCE : 0;
}

/* Opening. */

static void on_start_failed(uv_timer_t *timer)
{
    struct dsp_channel *c = timer->data;
    end_with_errno(c, c->start_fault);
}

static void on_handshake_late(uv_timer_t *timer)
{
    struct dsp_channel *c = timer->data;
    if (c->state != OPEN)
        end(c, DSP_ERROR(DSP_ERR_TIMEOUT, "no handshake within %d s", HANDSHAKE_MS / 1000), false);
}

/* Takes over `tls`. */
static struct dsp_channel *create(uv_loop_t *loop, enum state state, struct dsp_tls *tls,
                                  const struct dsp_channel_events *events, void *owner)
{
    struct dsp_channel *c = DSP_NEW(struct dsp_channel);
    *c =
        (struct dsp_channel){.open_handles = 3, .state = state, .tls = tls, .events = events, .owner = owner};
    dsp_send_queue_init(&c->out, stream_of(c), on_written);
    c->tcp.data = c->timer.data = c->flush_timer.data = c->connect.data = c;
    uv_tcp_init(loop, &c->tcp);
    uv_timer_init(loop, &c->timer);
    uv_timer_init(loop, &c->flush_timer);
    uv_update_time(loop); /* The caller may have kept the loop waiting. */
    uv_timer_start(&c->timer, on_handshake_late, HANDSHAKE_MS, 0);
    return c;
}

static void fail_soon(struct dsp_channel *c, int status)
{
    c->start_fault = status;
    uv_timer_start(&c->timer, on_start_failed, 0, 0);
}

static void start(struct dsp_channel *c, int status)
{
    if (status == 0) {
        uv_tcp_nodelay(&c->tcp, 1); /* A local socket refuses, and has no delay. */
        status = uv_read_start(stream_of(c), on_space_needed, on_read);
    }
    if (status != 0)
        fail_soon(c, status);
    else if (c->is_client &&
             decrypt(c, &(size_t){0}, &(struct dsp_error){0}) != DSP_OK) /* It speaks first. */
        fail_soon(c, UV_EPROTO);
}

/* libuv's TCP handle takes any stream socket, but makes only those of TCP. A local one connects at once. */
static int open_local(uv_tcp_t *tcp, const union dsp_address *a, bool listening)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    socklen_t size = dsp_address_size(a);
    int status = (listening ? bind(fd, &a->any, size) : connect(fd, &a->any, size)) == 0
                     ? uv_tcp_open(tcp, fd)
                     : -errno;
    if (status != 0)
        close(fd);
    return status;
}

int dsp_channel_bind(uv_tcp_t *listener, const union dsp_address *address)
{
    return address->any.sa_family == AF_UNIX ? open_local(listener, address, true)
                                             : uv_tcp_bind(listener, &address->any, 0);
}

struct dsp_channel *dsp_channel_accept(uv_tcp_t *listener, const struct dsp_key *key,
                                       const struct dsp_channel_events *events, void *owner)
{
    struct dsp_channel *c = create(listener->loop, AWAITING_TLS, dsp_tls_open(false, key), events, owner);
    start(c, uv_accept((uv_stream_t *)listener, stream_of(c)));
    return c;
}

static void on_connected(uv_connect_t *request, int status)
{
    struct dsp_channel *c = request->data;
    if (c->events)
        start(c, status);
}

struct dsp_channel *dsp_channel_connect(uv_loop_t *loop, const union dsp_address *to,
                                        const struct dsp_key *key, const struct dsp_channel_events *events,
                                        void *owner)
{
    struct dsp_channel *c = create(loop, AWAITING_TLS, dsp_tls_open(true, key), events, owner);
    c->is_client = true;
    if (to->any.sa_family == AF_UNIX) {
        start(c, open_local(&c->tcp, to, false));
        return c;
    }
    int status = uv_tcp_connect(&c->connect, &c->tcp, &to->any, on_connected);
    if (status != 0)
        fail_soon(c, status);
    return c;
}

static void start_on(struct dsp_channel *c, int fd)
{
    int status = uv_tcp_open(&c->tcp, fd);
    if (status != 0)
        close(fd);
    start(c, status);
}

struct dsp_channel *dsp_channel_open_inner(uv_loop_t *loop, int fd, const struct dsp_channel_events *events,
                                           void *owner)
{
    struct dsp_channel *c = create(loop, OPEN, NULL, events, owner);
    start_on(c, fd);
    return c;
}

/* Moving to another loop. */

struct dsp_channel_in_transit {
    int fd;
    struct dsp_tls *tls;
    struct dsp_decoder decoder; /* Both may have frames that came with the Hello. */
};

struct dsp_channel_in_transit *dsp_channel_leave_loop(struct dsp_channel *c)
{
    struct dsp_channel_in_transit moving = {-1, c->tls, c->decoder};
    uv_fileno((const uv_handle_t *)&c->tcp, &moving.fd);
    if ((moving.fd = fcntl(moving.fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return NULL;
    c->tls = NULL;
    c->decoder = (struct dsp_decoder){0};
    destroy(c);
    return dsp_duplicate(&moving, sizeof moving);
}

static void on_entered(uv_timer_t *timer)
{
    take_frames(timer->data);
}

struct dsp_channel *dsp_channel_enter_loop(uv_loop_t *loop, struct dsp_channel_in_transit *moving,
                                           const struct dsp_channel_events *events, void *owner)
{
    struct dsp_channel *c = create(loop, OPEN, moving->tls, events, owner);
    c->decoder = moving->decoder;
    uv_timer_start(&c->timer, on_entered, 0, 0);
    start_on(c, moving->fd);
    free(moving);
    return c;
}

/* The rest. */

uint64_t dsp_channel_invitation(const struct dsp_channel *c)
{
    return c->tls ? dsp_tls_invitation(c->tls) : 0;
}

void dsp_channel_disown(const struct dsp_channel *c)
{
    uv_os_fd_t fd;
    if (uv_fileno((const uv_handle_t *)&c->tcp, &fd) == 0)
        close(fd);
}

union dsp_address dsp_channel_local_address(const struct dsp_channel *c)
{
    union dsp_address address = {0};
    uv_tcp_getsockname(&c->tcp, &address.any, &(int){sizeof address});
    return address;
}

union dsp_address dsp_channel_peer_address(const struct dsp_channel *c)
{
    union dsp_address address = {0};
    uv_tcp_getpeername(&c->tcp, &address.any, &(int){sizeof address});
    return address;
}
