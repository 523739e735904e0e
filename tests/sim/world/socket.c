#include "tests/sim/world/socket.h"

#include <stdlib.h>
#include <string.h>

/* Some bytes, or what a read or a connect is to fail with. */
struct segment {
    struct sim_socket *to;
    int fault;
    size_t size;
    char bytes[];
};

struct sim_socket *sim_socket_of(const void *handle)
{
    return DSP_OWNER_OF(sim_source_of(handle), struct sim_socket, source);
}

static uv_stream_t *stream_of(const struct sim_socket *s)
{
    return (uv_stream_t *)s->source.handle;
}

/* Reading. */

static void read_segment(void *segment)
{
    struct segment *g = segment;
    struct sim_socket *s = g->to;
    uv_stream_t *stream = stream_of(s);
    uv_buf_t buffer = {0};
    for (size_t done = 0, size; done < g->size && s->reading; done += size) {
        stream->alloc_cb(s->source.handle, g->size - done, &buffer);
        size = DSP_MIN(buffer.len, g->size - done);
        memcpy(buffer.base, g->bytes + done, size);
        s->bytes_read += size;
        stream->read_cb(stream, (ssize_t)size, &buffer);
    }
    if (g->fault && s->reading) {
        s->reading = s->source.active = false;
        stream->read_cb(stream, g->fault, &buffer);
    }
    free(g);
}

static void on_segment_arrived(void *segment)
{
    struct segment *g = segment;
    if (g->to->ended) {
        free(g);
        return;
    }
    g->to->ended = g->fault != 0;
    if (!g->to->on_bytes) {
        sim_source_post(&g->to->source, read_segment, g);
        return;
    }
    g->to->on_bytes(g->to->context, g->bytes, g->size);
    free(g);
}

int uv_read_start(uv_stream_t *stream, uv_alloc_cb alloc_cb, uv_read_cb read_cb)
{
    if (uv_is_closing((uv_handle_t *)stream))
        return UV_EINVAL;
    stream->alloc_cb = alloc_cb;
    stream->read_cb = read_cb;
    sim_socket_of(stream)->reading = sim_source_of(stream)->active = true;
    return 0;
}

int uv_read_stop(uv_stream_t *stream)
{
    sim_socket_of(stream)->reading = false;
    return 0;
}

/* Writing. */

static struct segment *new_segment(struct sim_socket *to, int fault, size_t size)
{
    struct segment *g = dsp_alloc(1, sizeof *g + size);
    *g = (struct segment){to, fault, size};
    return g;
}

static void on_written(void *request)
{
    uv_write_t *req = request;
    req->cb(req, 0);
}

static void send_segment(struct sim_socket *s, struct segment *g)
{
    if (s->port != 0) {
        sim_wire_send(&s->out, on_segment_arrived, g);
        return;
    }
    sim_at(sim_now_s(), on_segment_arrived, g);
    sim_moment();
}

int sim_socket_send(struct sim_socket *s, const void *bytes, size_t size)
{
    if (!s->peer || s->shut)
        return UV_EPIPE;
    struct segment *g = new_segment(s->peer, 0, size);
    memcpy(g->bytes, bytes, size);
    send_segment(s, g);
    return 0;
}

int uv_write(uv_write_t *req, uv_stream_t *handle, const uv_buf_t bufs[], unsigned nbufs, uv_write_cb cb)
{
    struct sim_socket *s = sim_socket_of(handle);
    for (unsigned i = 0; i < nbufs; i++)
        if (sim_socket_send(s, bufs[i].base, bufs[i].len) != 0)
            return UV_EPIPE;
    req->cb = cb;
    sim_source_post(&s->source, on_written, req);
    return 0;
}

size_t uv_stream_get_write_queue_size(DSP_UNUSED const uv_stream_t *stream)
{
    return 0;
}

int sim_socket_shut(struct sim_socket *s)
{
    if (!s->peer || s->shut)
        return UV_ENOTCONN;
    s->shut = true;
    send_segment(s, new_segment(s->peer, UV_EOF, 0));
    return 0;
}

static void on_shut_down(void *request)
{
    uv_shutdown_t *req = request;
    req->cb(req, 0);
}

int uv_shutdown(uv_shutdown_t *req, uv_stream_t *handle, uv_shutdown_cb cb)
{
    int fault = sim_socket_shut(sim_socket_of(handle));
    if (!fault && cb) {
        req->handle = handle;
        req->cb = cb;
        sim_source_post(sim_source_of(handle), on_shut_down, req);
    }
    return fault;
}

/* A socket's life. */

static void drop(void *socket)
{
    struct sim_socket *s = socket;
    s->listening = s->reading = false;
    s->ended = true;
    sim_socket_shut(s);
}

static void on_close(struct sim_source *source)
{
    drop(DSP_OWNER_OF(source, struct sim_socket, source));
}

struct sim_socket *sim_socket_new(struct sim_process *p, enum sim_resource_kind kind)
{
    struct sim_socket *s = DSP_NEW(struct sim_socket);
    *s = (struct sim_socket){.source.on_close = on_close, .process = p};
    sim_add_resource(p, kind, drop, s);
    return s;
}

void sim_socket_reset(void *socket)
{
    struct sim_socket *s = socket;
    if (!s->peer)
        return;
    s->shut = s->peer->shut = true;
    on_segment_arrived(new_segment(s, UV_ECONNRESET, 0));
    sim_at(sim_wire_arrival_s(&s->out), on_segment_arrived, new_segment(s->peer, UV_ECONNRESET, 0));
}

/* Listening. */

int uv_listen(uv_stream_t *stream, DSP_UNUSED int backlog, uv_connection_cb cb)
{
    struct sim_socket *s = sim_socket_of(stream);
    stream->connection_cb = cb;
    s->source.active = s->listening = true;
    return 0;
}

struct caller {
    struct sim_socket *listener, *socket;
};

static void announce_connection(void *caller)
{
    struct caller c = *(struct caller *)caller;
    free(caller);
    c.listener->accepted = c.socket;
    if (c.listener->listening)
        stream_of(c.listener)->connection_cb(stream_of(c.listener), 0);
    else
        drop(c.socket);
}

/* The socket that was made for the connection takes the place of the one that the handle came with. */
int uv_accept(uv_stream_t *server, uv_stream_t *client)
{
    struct sim_source *blank = sim_source_of(client);
    blank->handle = NULL;
    sim_source_close(blank);
    sim_source_attach(&sim_socket_of(server)->accepted->source, server->loop, (uv_handle_t *)client,
                      server->type);
    return 0;
}

void sim_socket_queue(struct sim_socket *listener, struct sim_socket *s)
{
    sim_source_post(&listener->source, announce_connection,
                    dsp_duplicate(&(struct caller){listener, s}, sizeof(struct caller)));
}

/* The rest. */

int uv_fileno(DSP_UNUSED const uv_handle_t *handle, DSP_UNUSED uv_os_fd_t *fd)
{
    return UV_EBADF;
}

const char *uv_strerror(int err)
{
    return strerror(-err);
}
