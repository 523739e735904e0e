/* libuv's TCP, under the product's own channels. Only the port of an address counts. */
#include "tests/sim/world/socket.h"

#define FIRST_FREE_PORT 32768
#define OTHER_MACHINES 0xC0000200 /* 192.0.2.0. A peer's address tells the head which host that is on. */

static SLIST_HEAD(, sim_socket) listeners; /* Dead ones too, newest first. */
static uint16_t next_port;

void sim_tcp_begin(void)
{
    SLIST_INIT(&listeners);
    next_port = FIRST_FREE_PORT;
}

static struct sim_socket *new_socket(struct sim_process *p)
{
    struct sim_socket *s = sim_socket_new(p, SIM_TCP);
    s->port = next_port++;
    return s;
}

int uv_tcp_init(uv_loop_t *loop, uv_tcp_t *handle)
{
    sim_source_attach(&new_socket(sim_self())->source, loop, (uv_handle_t *)handle, UV_TCP);
    return 0;
}

int uv_tcp_open(DSP_UNUSED uv_tcp_t *handle, DSP_UNUSED uv_os_sock_t sock)
{
    return UV_ENOTSUP; /* No simulated head has a local address. */
}

void sim_tcp_reset(struct sim_process *p)
{
    sim_visit_resources(p, SIM_TCP, sim_socket_reset);
}

const struct sim_process *sim_tcp_server(const struct sim_socket *connection)
{
    return connection->peer && !connection->peer->shut ? connection->peer->process : NULL;
}

bool sim_tcp_is_open(const struct sim_socket *connection)
{
    return !connection->shut && !connection->ended;
}

/* Listening. */

static struct sim_socket *last_listener(uint16_t port)
{
    struct sim_socket *s;
    SLIST_FOREACH(s, &listeners, next_listener)
    if (s->port == port)
        return s;
    return NULL;
}

static uint16_t port_of(const struct sockaddr *address)
{
    return ntohs(((const struct sockaddr_in *)address)->sin_port);
}

int uv_tcp_bind(uv_tcp_t *handle, const struct sockaddr *addr, DSP_UNUSED unsigned flags)
{
    if (port_of(addr) != 0)
        sim_socket_of(handle)->port = port_of(addr);
    SLIST_INSERT_HEAD(&listeners, sim_socket_of(handle), next_listener);
    return 0;
}

/* Connecting. */

static void finish_connecting(void *socket)
{
    struct sim_socket *s = socket;
    uv_connect_t *req = ((uv_stream_t *)s->source.handle)->connect_req;
    s->source.active = false;
    req->cb(req, s->source.closed ? UV_ECANCELED : !s->peer ? UV_ECONNREFUSED : s->shut ? UV_ECONNRESET : 0);
}

static void on_answered(void *socket)
{
    struct sim_socket *s = socket;
    sim_source_post(&s->source, finish_connecting, s);
}

static void on_called(void *socket)
{
    struct sim_socket *client = socket, *listener = last_listener(client->peer_port);
    struct sim_wire back = {SIM_CONTROL, client->out.to, client->out.from, 0};
    if (!listener || !listener->listening || client->ended) {
        sim_wire_send(&back, on_answered, client);
        return;
    }
    struct sim_socket *s = client->peer = new_socket(listener->process);
    s->peer = client;
    s->port = listener->port;
    s->peer_port = client->port;
    s->out = back;
    sim_wire_send(&s->out, on_answered, client);
    sim_socket_queue(listener, s);
}

int uv_tcp_connect(uv_connect_t *req, uv_tcp_t *handle, const struct sockaddr *addr, uv_connect_cb cb)
{
    struct sim_socket *s = sim_socket_of(handle);
    const struct sim_socket *listener = last_listener(port_of(addr));
    req->cb = cb;
    handle->connect_req = req;
    s->process->connection = s;
    s->process->connected_s = sim_now_s();
    s->source.active = true;
    s->peer_port = port_of(addr);
    s->out = (struct sim_wire){SIM_CONTROL, s->process->node, (listener ? listener : s)->process->node, 0};
    sim_wire_send(&s->out, on_called, s);
    return 0;
}

/* The rest. */

static int name_port(uint16_t port, struct sockaddr *name)
{
    *(struct sockaddr_in *)name = (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    return 0;
}

int uv_tcp_getsockname(const uv_tcp_t *handle, struct sockaddr *name, DSP_UNUSED int *namelen)
{
    return name_port(sim_socket_of(handle)->port, name);
}

int uv_tcp_getpeername(const uv_tcp_t *handle, struct sockaddr *name, DSP_UNUSED int *namelen)
{
    const struct sim_socket *s = sim_socket_of(handle);
    name_port(s->peer_port, name);
    if (s->peer && s->peer->process->machine != s->process->machine)
        ((struct sockaddr_in *)name)->sin_addr.s_addr = htonl(OTHER_MACHINES + s->peer->process->machine);
    return 0;
}

int uv_tcp_nodelay(DSP_UNUSED uv_tcp_t *handle, DSP_UNUSED int enable)
{
    return 0;
}
