#include "proto/lending.h"

#include "proto/address.h"
#include "proto/loop.h"

#define FDS_BYTES (DSP_LOAN_SIZE * sizeof(int))

struct dsp_lender {
    uv_poll_t poll;
    int socket, fds[DSP_LOAN_SIZE];
};

struct dsp_borrower {
    uv_poll_t poll;
    int socket;
    dsp_loan_fn *done;
    void *context;
};

/* One byte, with room for the descriptors beside it. */
struct envelope {
    struct msghdr header;
    struct iovec data;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(FDS_BYTES)];
};

static void prepare(struct envelope *e)
{
    *e = (struct envelope){{.msg_iov = &e->data,
                            .msg_iovlen = 1,
                            .msg_control = e->control,
                            .msg_controllen = sizeof e->control},
                           .data = {&e->byte, 1}};
}

/* Returns a socket that listens or is connected, and that `poll` can watch; or -1, with errno set. */
static int open_socket(uv_loop_t *loop, uv_poll_t *poll, uint64_t number, bool listens)
{
    union dsp_address a = dsp_address_local(number);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    bool is_up = listens ? bind(fd, &a.any, dsp_address_size(&a)) == 0 && listen(fd, SOMAXCONN) == 0
                         : connect(fd, &a.any, dsp_address_size(&a)) == 0;
    int fault = is_up ? -uv_poll_init(loop, poll, fd) : errno;
    if (!fault)
        return fd;
    close(fd);
    errno = fault;
    return -1;
}

/* The lender. */

/* Anyone on the machine can list abstract addresses, so it is the kernel that says who is asking. */
static bool may_borrow(int connection)
{
    struct ucred peer;
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           (peer.uid == geteuid() || peer.uid == 0);
}

static void on_connection(uv_poll_t *poll, DSP_UNUSED int status, DSP_UNUSED int events)
{
    const struct dsp_lender *l = poll->data;
    int connection = accept4(l->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection < 0)
        return;
    struct envelope e;
    prepare(&e);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&e.header);
    rights->cmsg_len = CMSG_LEN(FDS_BYTES);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), l->fds, FDS_BYTES);
    if (may_borrow(connection))
        sendmsg(connection, &e.header, MSG_NOSIGNAL);
    close(connection);
}

enum dsp_status dsp_lender_open(uv_loop_t *loop, uint64_t number, const int fds[DSP_LOAN_SIZE],
                                struct dsp_lender **out, struct dsp_error *err)
{
    struct dsp_lender *l = DSP_NEW(struct dsp_lender);
    l->poll.data = l;
    memcpy(l->fds, fds, FDS_BYTES);
    if ((l->socket = open_socket(loop, &l->poll, number, true)) < 0) {
        dsp_error_set(err, DSP_ERR_SYSTEM, "cannot open a Unix socket: %m");
        free(l);
        return DSP_ERR_SYSTEM;
    }
    uv_poll_start(&l->poll, UV_READABLE, on_connection);
    *out = l;
    return DSP_OK;
}

void dsp_lender_close(struct dsp_lender *l)
{
    if (!l)
        return;
    uv_close((uv_handle_t *)&l->poll, dsp_handle_free_data);
    close(l->socket);
}

/* The borrower. */

static void finish(struct dsp_borrower *b, const int *fds)
{
    uv_close((uv_handle_t *)&b->poll, dsp_handle_free_data);
    close(b->socket);
    b->done(b->context, fds);
}

static void on_answer(uv_poll_t *poll, DSP_UNUSED int status, DSP_UNUSED int events)
{
    struct dsp_borrower *b = poll->data;
    struct envelope e;
    prepare(&e);
    ssize_t size = recvmsg(b->socket, &e.header, MSG_CMSG_CLOEXEC);
    if (size < 0 && errno == EAGAIN)
        return;
    const struct cmsghdr *rights = size > 0 ? CMSG_FIRSTHDR(&e.header) : NULL;
    int fds[DSP_LOAN_SIZE];
    size_t count =
        rights && rights->cmsg_type == SCM_RIGHTS ? (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    if (count > 0)
        memcpy(fds, CMSG_DATA(rights), count * sizeof(int));
    for (size_t i = 0; count < DSP_LOAN_SIZE && i < count; i++) /* It had room for only some of them. */
        close(fds[i]);
    finish(b, count == DSP_LOAN_SIZE ? fds : NULL);
}

enum dsp_status dsp_borrower_open(uv_loop_t *loop, uint64_t number, dsp_loan_fn *done, void *context,
                                  struct dsp_borrower **out, struct dsp_error *err)
{
    struct dsp_borrower *b = DSP_NEW(struct dsp_borrower);
    *b = (struct dsp_borrower){.poll.data = b, .done = done, .context = context};
    if ((b->socket = open_socket(loop, &b->poll, number, false)) < 0) {
        dsp_error_set(err, DSP_ERR_SYSTEM, "cannot reach its Unix socket: %m");
        free(b);
        return DSP_ERR_SYSTEM;
    }
    uv_poll_start(&b->poll, UV_READABLE, on_answer);
    *out = b;
    return DSP_OK;
}

void dsp_borrower_cancel(struct dsp_borrower *b)
{
    finish(b, NULL);
}
