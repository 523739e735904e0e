#include "server/io/control_socket.h"

#include <ctype.h>
#include <poll.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "proto/address.h"
#include "proto/loop.h"

#define UNREAD_REPLY_LIMIT (64 << 20)
#define TEXT_OF(number) #number
#define TOO_LONG(limit) "{\"error\":\"a request is one line of at most " TEXT_OF(limit) " bytes\"}"

struct client {
    uv_pipe_t pipe;
    uv_shutdown_t shutdown;
    struct dsp_control *control;
    TAILQ_ENTRY(client) next;
    struct dsp_request request;
    bool replied;  /* Its request has been answered since its input was last looked at. */
    bool skipping; /* To the end of a line that was too long. */
    bool ended;    /* It will send no more. */
    size_t size;
    char input[DSP_REQUEST_LIMIT + 1];
};

struct dsp_control {
    uv_pipe_t pipe;
    uv_timer_t next_turn;
    char *path;
    ino_t inode; /* A successor may have put its own socket at `path`. */
    TAILQ_HEAD(, client) clients;
    dsp_request_fn *on_request;
    void *owner;
};

static uv_stream_t *stream_of(struct client *client)
{
    return (uv_stream_t *)&client->pipe;
}

static void drop(struct client *client)
{
    if (uv_is_closing((uv_handle_t *)&client->pipe))
        return;
    dsp_request_cancel(&client->request);
    TAILQ_REMOVE(&client->control->clients, client, next);
    uv_close((uv_handle_t *)&client->pipe, dsp_handle_free_data);
}

static void send_line(struct client *client, const char *text)
{
    char *line = dsp_format("%s\n", text);
    dsp_socket_write(stream_of(client), line, strlen(line));
}

static void take_line(struct client *client, const char *line, size_t size)
{
    while (size > 0 && isspace((unsigned char)line[size - 1]))
        size--;
    if (size > 0 && !client->skipping)
        client->control->on_request(client->control->owner, &client->request, line, size);
    client->skipping = false;
}

static void on_shut_down(uv_shutdown_t *request, DSP_UNUSED int status)
{
    drop(request->handle->data);
}

/* A script may close its sending side and still wait for the reply. One that has hung up altogether still has
 * its commands carried out, up to one that may wait for long. */
static bool has_hung_up(const struct client *client)
{
    struct pollfd watch = {.fd = -1};
    uv_fileno((const uv_handle_t *)&client->pipe, &watch.fd);
    return poll(&watch, 1, 0) > 0;
}

static void take_input(struct client *client)
{
    size_t start = 0;
    while (!client->request.wait && start < client->size) {
        const char *line = client->input + start, *newline = memchr(line, '\n', client->size - start);
        if (!newline && !client->ended)
            break;
        size_t size = newline ? (size_t)(newline - line) + 1 : client->size - start;
        take_line(client, line, size);
        start += size;
    }
    memmove(client->input, client->input + start, client->size -= start);
    client->replied = false;

    if (client->size == sizeof client->input && !client->request.wait) {
        if (!client->skipping)
            send_line(client, TOO_LONG(DSP_REQUEST_LIMIT));
        client->skipping = true;
        client->size = 0;
    }
    bool deaf = uv_stream_get_write_queue_size(stream_of(client)) > UNREAD_REPLY_LIMIT;
    bool gave_up = client->ended && client->request.wait >= DSP_REQUEST_CHECKPOINT && has_hung_up(client);
    bool is_done = client->ended && !client->request.wait;
    if (deaf || gave_up || (is_done && uv_shutdown(&client->shutdown, stream_of(client), on_shut_down) != 0))
        drop(client);
}

static void on_space_needed(uv_handle_t *handle, DSP_UNUSED size_t suggested, uv_buf_t *buffer)
{
    struct client *client = handle->data;
    *buffer = (uv_buf_t){.base = client->input + client->size, .len = sizeof client->input - client->size};
}

static void on_read(uv_stream_t *stream, ssize_t count, DSP_UNUSED const uv_buf_t *buffer)
{
    struct client *client = stream->data;
    client->ended = count < 0;
    client->size += client->ended ? 0 : (size_t)count;
    take_input(client);
    if (client->size == sizeof client->input) /* The lines are waiting for the reply to an earlier one. */
        uv_read_stop(stream);
}

static void on_next_turn(uv_timer_t *timer)
{
    struct dsp_control *c = timer->data;
    for (struct client *client = TAILQ_FIRST(&c->clients), *after; client; client = after) {
        after = TAILQ_NEXT(client, next);
        if (client->replied)
            take_input(client);
        if (!client->ended && client->size < sizeof client->input)
            uv_read_start(stream_of(client), on_space_needed, on_read);
    }
}

/* The owner is in the middle of something, so the client's next line waits for the loop's next turn. */
static void reply(struct dsp_request *r, const char *text)
{
    struct client *client = DSP_OWNER_OF(r, struct client, request);
    send_line(client, text);
    client->replied = true;
    uv_timer_start(&client->control->next_turn, on_next_turn, 0, 0);
}

static void on_connection(uv_stream_t *listener, int status)
{
    if (status < 0)
        return;
    struct client *client = DSP_NEW(struct client);
    client->control = listener->data;
    client->request.reply = reply;
    client->pipe.data = client;
    TAILQ_INSERT_TAIL(&client->control->clients, client, next);
    uv_pipe_init(listener->loop, &client->pipe, 0);
    if (uv_accept(listener, stream_of(client)) != 0 ||
        uv_read_start(stream_of(client), on_space_needed, on_read) != 0)
        drop(client);
}

/* Its inode, or 0 if what is there is no socket. */
static ino_t socket_at(const char *path)
{
    struct stat found;
    return lstat(path, &found) == 0 && S_ISSOCK(found.st_mode) ? found.st_ino : 0;
}

static bool is_abandoned(const char *path)
{
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool abandoned = dsp_local_socket_attach(probe, path, false) == ECONNREFUSED;
    close(probe);
    return abandoned;
}

/* Nobody can connect before listen(), so there is time to set the mode. */
static int bind_privately(int fd, const char *path, bool takes_over)
{
    if (socket_at(path) && (takes_over || is_abandoned(path)))
        unlink(path);
    int fault = dsp_local_socket_attach(fd, path, true);
    return fault || chmod(path, 0600) == 0 ? fault : errno;
}

enum dsp_status dsp_control_open(uv_loop_t *loop, const char *path, bool takes_over,
                                 dsp_request_fn *on_request, void *owner, struct dsp_control **out,
                                 struct dsp_error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int fault = fd < 0 ? errno : bind_privately(fd, path, takes_over);
    if (fault) {
        close(fd);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make the control socket %s: %s", path, strerror(fault));
    }

    struct dsp_control *c = DSP_NEW(struct dsp_control);
    *c = (struct dsp_control){
        .path = dsp_strdup(path), .inode = socket_at(path), .on_request = on_request, .owner = owner};
    TAILQ_INIT(&c->clients);
    uv_pipe_init(loop, &c->pipe, 0);
    uv_timer_init(loop, &c->next_turn);
    c->pipe.data = c->next_turn.data = c;
    if ((fault = uv_pipe_open(&c->pipe, fd)) ||
        (fault = uv_listen((uv_stream_t *)&c->pipe, SOMAXCONN, on_connection))) {
        dsp_control_close(c);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot listen on the control socket %s: %s", path,
                        uv_strerror(fault));
    }
    *out = c;
    return DSP_OK;
}

static void on_pipe_closed(uv_handle_t *pipe)
{
    struct dsp_control *c = pipe->data;
    uv_close((uv_handle_t *)&c->next_turn, dsp_handle_free_data);
}

void dsp_control_close(struct dsp_control *c)
{
    while (!TAILQ_EMPTY(&c->clients))
        drop(TAILQ_FIRST(&c->clients));
    if (socket_at(c->path) == c->inode)
        unlink(c->path);
    free(c->path);
    uv_timer_stop(&c->next_turn);
    uv_close((uv_handle_t *)&c->pipe, on_pipe_closed);
}
