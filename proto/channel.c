/* A control connection. It runs the handshake, cuts the incoming bytes into frames, and exchanges heartbeats.
 *
 * Everything that is sent goes through one queue, which keeps it in order. An encoded frame passes straight
 * on to libuv. A frame source stays in the queue and is asked for its next frame only when the socket has
 * caught up, so that sending a gigabyte costs neither a gigabyte of memory nor a stall of the event loop. */
#include "proto/channel.h"

#include <sodium.h>
#include <sys/queue.h>

#include "proto/loop.h"

#define HANDSHAKE_MS 10000
#define LINGER_MS 1000

/* An entry of the send queue: either a source, or encoded frames that leave in one write. */
struct output {
    TAILQ_ENTRY(output) next;
    struct dsp_frame_source *source;
    uint8_t *bytes;
    size_t size, capacity;
    uv_write_t write;
};

struct dsp_channel {
    uv_tcp_t tcp;
    uv_timer_t timer; /* Times the handshake, then the heartbeats, then the close. */
    uv_timer_t flush_timer;
    uv_connect_t connect;
    uv_shutdown_t shutdown;
    int open_handles;

    struct dsp_handshake handshake;
    struct dsp_decoder decoder;
    TAILQ_HEAD(outputs, output) queue, corked;
    bool is_corked;
    size_t unwritten; /* Bytes that libuv has been given and the socket has not taken. */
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

static void free_output(struct output *o)
{
    if (o->source)
        o->source->release(o->source);
    free(o->bytes);
    free(o);
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct dsp_channel *c = handle->data;
    if (--c->open_handles > 0)
        return;
    dsp_decoder_free(&c->decoder);
    TAILQ_CONCAT(&c->queue, &c->corked, next);
    for (struct output *o = TAILQ_FIRST(&c->queue), *after; o; o = after) {
        after = TAILQ_NEXT(o, next);
        free_output(o);
    }
    sodium_memzero(&c->handshake, sizeof c->handshake);
    free(c);
}

static void destroy(struct dsp_channel *c)
{
    c->events = NULL;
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

static void flush(struct dsp_channel *c);

/* The bytes of a failed write stay counted, so a source soon stops encoding. The failure is left for the
 * reading side to notice, since what the peer said before it went away is usually the better explanation. */
static void on_written(uv_write_t *request, int status)
{
    struct dsp_channel *c = request->data;
    struct output *o = DSP_OWNER_OF(request, struct output, write);
    c->unwritten -= status == 0 ? o->size : 0;
    free_output(o);
    if (status != 0 || TAILQ_EMPTY(&c->queue) || uv_is_closing((uv_handle_t *)&c->tcp))
        return;
    if (!c->events)
        uv_timer_start(&c->timer, on_lingered, LINGER_MS, 0);
    flush(c);
}

/* Gives libuv the queue's entries, up to a source that has to wait. After the last entry of a channel that is
 * closing, it shuts the sending side. */
static void flush(struct dsp_channel *c)
{
    for (struct output *o; (o = TAILQ_FIRST(&c->queue));) {
        if (o->source && c->unwritten >= DSP_CHANNEL_WINDOW)
            return;
        struct output *ready = o->source ? DSP_NEW(struct output) : o;
        bool more = o->source && o->source->encode_next(o->source, &ready->bytes, &ready->size);
        if (!more)
            TAILQ_REMOVE(&c->queue, o, next);
        if (!more && o != ready)
            free_output(o);

        uv_buf_t buffer = {.base = (char *)ready->bytes, .len = ready->size};
        ready->write.data = c;
        c->unwritten += ready->size;
        if (uv_write(&ready->write, stream_of(c), &buffer, 1, on_written) != 0)
            free_output(ready);
    }
    if (!c->events &&
        (c->handshake.state != DSP_AUTHENTICATED || uv_shutdown(&c->shutdown, stream_of(c), NULL) != 0))
        destroy(c);
}

static void on_flush_due(uv_timer_t *timer)
{
    struct dsp_channel *c = timer->data;
    if (!TAILQ_EMPTY(&c->queue))
        flush(c);
}

static void enqueue(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    size_t size;
    uint8_t *bytes = dsp_frame_encode(frame, stamp, &size);
    bool passes =
        frame->body_case == DSP__FRAME__BODY_HEARTBEAT || frame->body_case == DSP__FRAME__BODY_CLOSE;
    struct outputs *queue = c->is_corked && !passes ? &c->corked : &c->queue;
    struct output *o = TAILQ_LAST(queue, outputs);
    if (o && !o->source) {
        o->bytes = dsp_reserve(o->bytes, &o->capacity, o->size + size, 1);
        memcpy(o->bytes + o->size, bytes, size);
        o->size += size;
        free(bytes);
    } else {
        o = DSP_NEW(struct output);
        *o = (struct output){.bytes = bytes, .size = size, .capacity = size};
        TAILQ_INSERT_TAIL(queue, o, next);
    }
}

void dsp_channel_post(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    if (TAILQ_EMPTY(&c->queue))
        uv_timer_start(&c->flush_timer, on_flush_due, 0, 0);
    enqueue(c, frame, stamp);
}

void dsp_channel_send(struct dsp_channel *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    enqueue(c, frame, stamp);
    flush(c);
}

void dsp_channel_send_source(struct dsp_channel *c, struct dsp_frame_source *source)
{
    struct output *o = DSP_NEW(struct output);
    o->source = source;
    TAILQ_INSERT_TAIL(c->is_corked ? &c->corked : &c->queue, o, next);
    flush(c);
}

void dsp_channel_cork(struct dsp_channel *c)
{
    c->is_corked = true;
}

void dsp_channel_uncork(struct dsp_channel *c)
{
    c->is_corked = false;
    TAILQ_CONCAT(&c->queue, &c->corked, next);
    flush(c);
}

/* Closing. */

/* The channel reads on to the peer's end of file, because closing with bytes unread would reset the
 * connection and could lose the Close frame. A peer without the key is not waited for, or a crowd of such
 * peers could use up every descriptor. */
void dsp_channel_close(struct dsp_channel *c, const struct dsp_error *why)
{
    c->events = NULL;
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

static enum dsp_status take_frame(struct dsp_channel *c, const Dsp__Frame *frame, struct dsp_error *err)
{
    if (frame->body_case == DSP__FRAME__BODY_CLOSE) {
        bool known = frame->close->code > DSP_OK && frame->close->code <= DSP_RELEASED;
        end(c, DSP_ERROR(known ? frame->close->code : DSP_ERR_LOST, "%s", frame->close->text), false);
    } else if (c->handshake.state != DSP_AUTHENTICATED) {
        DSP_TRY(dsp_handshake_receive(&c->handshake, frame, err));
        if (c->handshake.state == DSP_AUTHENTICATED && c->events->opened)
            c->events->opened(c->owner);
    } else if (frame->body_case != DSP__FRAME__BODY_HEARTBEAT) {
        c->events->frame(c->owner, frame);
    }
    return DSP_OK;
}

static void take_frames(struct dsp_channel *c)
{
    while (c->events) {
        bool authenticated = c->handshake.state == DSP_AUTHENTICATED;
        Dsp__Frame *frame;
        struct dsp_error err;
        enum dsp_status status = dsp_decoder_next(
            &c->decoder, authenticated ? DSP_FRAME_LIMIT : DSP_HANDSHAKE_FRAME_LIMIT, &frame, &err);
        if (status == DSP_OK && !frame)
            return;
        if (status == DSP_OK)
            status = take_frame(c, frame, &err);
        dsp_message_free(frame);
        if (status == DSP_ERR_PROTOCOL && !authenticated)
            dsp_error_prefix(&err, "this is not the dsparam protocol");
        if (status != DSP_OK)
            end(c, &err, true);
    }
}

static void on_space_needed(uv_handle_t *handle, DSP_UNUSED size_t suggested, uv_buf_t *buffer)
{
    struct dsp_channel *c = handle->data;
    buffer->base = (char *)dsp_decoder_space(&c->decoder, &buffer->len);
}

static void on_read(uv_stream_t *stream, ssize_t count, DSP_UNUSED const uv_buf_t *buffer)
{
    struct dsp_channel *c = stream->data;
    if (count < 0) {
        end_with_errno(c, (int)count);
    } else if (count > 0 && c->events) {
        c->silent_beats = 0;
        c->decoder.end += (size_t)count;
        take_frames(c);
    }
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
    if (c->handshake.state != DSP_AUTHENTICATED)
        end(c, DSP_ERROR(DSP_ERR_TIMEOUT, "no handshake within %d s", HANDSHAKE_MS / 1000), false);
}

static void send_for_handshake(struct dsp_handshake *h, const Dsp__Frame *frame)
{
    dsp_channel_send(DSP_OWNER_OF(h, struct dsp_channel, handshake), frame, NULL);
}

static struct dsp_channel *create(uv_loop_t *loop, bool is_client, const struct dsp_key *key,
                                  const struct dsp_channel_events *events, void *owner)
{
    struct dsp_channel *c = DSP_NEW(struct dsp_channel);
    *c = (struct dsp_channel){.open_handles = 3, .events = events, .owner = owner};
    c->handshake = (struct dsp_handshake){.is_client = is_client, .key = *key, .send = send_for_handshake};
    TAILQ_INIT(&c->queue);
    TAILQ_INIT(&c->corked);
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
    if (status == 0)
        dsp_handshake_start(&c->handshake);
    else
        fail_soon(c, status);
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
    struct dsp_channel *c = create(listener->loop, false, key, events, owner);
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
    struct dsp_channel *c = create(loop, true, key, events, owner);
    if (to->any.sa_family == AF_UNIX) {
        start(c, open_local(&c->tcp, to, false));
        return c;
    }
    int status = uv_tcp_connect(&c->connect, &c->tcp, &to->any, on_connected);
    if (status != 0)
        fail_soon(c, status);
    return c;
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
