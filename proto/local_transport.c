/* Each packet is a datagram on a Unix socket, which neither loses nor reorders them. A transport has one
 * socket for all senders, so a stranger can hold none of its descriptors, and a sender that stops holds up
 * nobody. The socket's name is abstract, so a process that is killed leaves no file. */
#include "proto/local_transport.h"

#include <sys/queue.h>

#include "proto/loop.h"

#define PACKETS_PER_TURN 64 /* Then the rest of the loop gets a turn. */

struct dsp_local_transport {
    uv_poll_t poll;
    int fd;
    dsp_packet_fn *on_packet;
    void *owner;
};

struct datagram {
    STAILQ_ENTRY(datagram) next;
    uint8_t bytes[DSP_PACKET_SIZE];
};

struct dsp_local_link {
    uv_poll_t poll;
    int fd;
    STAILQ_HEAD(, datagram) unsent; /* They wait for room in the peer's queue. */
    int fault;                      /* The errno that broke the link, or 0. */
    dsp_broken_fn *broken;
    void *owner;
};

/* Returns a socket that is bound or connected, and that `poll` can watch; or -1, with errno set. */
static int open_socket(uv_loop_t *loop, uv_poll_t *poll, uint64_t number, bool receives)
{
    union dsp_address a = dsp_address_local(number);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    socklen_t size = dsp_address_size(&a);
    int fault = (receives ? bind(fd, &a.any, size) : connect(fd, &a.any, size)) == 0
                    ? -uv_poll_init(loop, poll, fd)
                    : errno;
    if (!fault)
        return fd;
    close(fd);
    errno = fault;
    return -1;
}

/* Receiving. */

static void on_readable(uv_poll_t *poll, DSP_UNUSED int status, DSP_UNUSED int events)
{
    const struct dsp_local_transport *t = poll->data;
    for (int i = 0; i < PACKETS_PER_TURN; i++) {
        uint8_t bytes[DSP_PACKET_SIZE + 1]; /* So that one which is too long does not look whole. */
        struct dsp_packet packet;
        ssize_t size = recv(t->fd, bytes, sizeof bytes, 0);
        if (size < 0)
            return;
        if (dsp_packet_decode(&packet, bytes, (size_t)size))
            t->on_packet(t->owner, &packet, (struct dsp_payload){0});
    }
}

enum dsp_status dsp_local_transport_open(uv_loop_t *loop, uint64_t number, dsp_packet_fn *on_packet,
                                         void *owner, struct dsp_local_transport **out, struct dsp_error *err)
{
    struct dsp_local_transport *t = DSP_NEW(struct dsp_local_transport);
    *t = (struct dsp_local_transport){.poll.data = t, .on_packet = on_packet, .owner = owner};
    if ((t->fd = open_socket(loop, &t->poll, number, true)) < 0) {
        dsp_error_set(err, DSP_ERR_SYSTEM, "cannot open a Unix socket for packets: %m");
        free(t);
        return DSP_ERR_SYSTEM;
    }
    uv_poll_start(&t->poll, UV_READABLE, on_readable);
    *out = t;
    return DSP_OK;
}

void dsp_local_transport_close(struct dsp_local_transport *t)
{
    uv_close((uv_handle_t *)&t->poll, dsp_handle_free_data);
    close(t->fd);
}

/* Sending. */

static void drop_first(struct dsp_local_link *link)
{
    struct datagram *d = STAILQ_FIRST(&link->unsent);
    STAILQ_REMOVE_HEAD(&link->unsent, next);
    free(d);
}

/* Returns whether all have left. */
static bool flush(struct dsp_local_link *link)
{
    for (const struct datagram *d; !link->fault && (d = STAILQ_FIRST(&link->unsent)); drop_first(link)) {
        if (send(link->fd, d->bytes, sizeof d->bytes, MSG_NOSIGNAL) < 0) {
            link->fault = errno == EAGAIN ? 0 : errno;
            return false;
        }
    }
    return !link->fault;
}

/* A socket whose peer has gone counts as writable, so a failure is always reported from here. */
static void on_writable(uv_poll_t *poll, DSP_UNUSED int status, DSP_UNUSED int events)
{
    struct dsp_local_link *link = poll->data;
    if (!flush(link) && !link->fault) {
        uv_poll_start(poll, UV_WRITABLE, on_writable); /* libuv stops it on an error. */
        return;
    }
    uv_poll_stop(poll);
    if (link->fault)
        link->broken(link->owner,
                     DSP_ERROR(DSP_ERR_LOST, "the local connection broke: %s", strerror(link->fault)));
}

void dsp_local_link_notify(struct dsp_local_link *link, const struct dsp_packet *packet)
{
    if (link->fault)
        return;
    struct datagram *d = DSP_NEW(struct datagram);
    dsp_packet_encode(packet, d->bytes);
    STAILQ_INSERT_TAIL(&link->unsent, d, next);
    if (!flush(link))
        uv_poll_start(&link->poll, UV_WRITABLE, on_writable);
}

struct dsp_local_link *dsp_local_link_open(uv_loop_t *loop, uint64_t number, dsp_broken_fn *broken,
                                           void *owner)
{
    struct dsp_local_link *link = DSP_NEW(struct dsp_local_link);
    *link = (struct dsp_local_link){.poll.data = link, .broken = broken, .owner = owner};
    STAILQ_INIT(&link->unsent);
    if ((link->fd = open_socket(loop, &link->poll, number, false)) >= 0)
        return link;
    free(link);
    return NULL;
}

void dsp_local_link_close(struct dsp_local_link *link)
{
    while (!STAILQ_EMPTY(&link->unsent))
        drop_first(link);
    uv_close((uv_handle_t *)&link->poll, dsp_handle_free_data);
    close(link->fd);
}
