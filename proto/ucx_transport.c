/* Packets and their payloads over UCX, on a libuv loop. UCX has no thread of its own: the loop polls its
 * wake-up descriptor, and an idle handle calls its progress function for as long as it has work. UCX's
 * callbacks only queue events, which are delivered after UCX has returned, because not all of them may call
 * back into it. */
#include "proto/ucx_transport.h"

#include <sys/queue.h>

#define MESSAGE_ID 0
#define PROGRESS_CALLS_PER_TURN 16 /* Then the rest of the loop gets a turn. */
#define CLOSE_DEADLINE_S 2.0
#define QUIET_S 0.005

struct event {
    STAILQ_ENTRY(event) next;
    enum { ARRIVED, COMPLETED, BROKE } kind;
    struct dsp_ucx_transport *transport;
    ucs_status_t status;

    struct dsp_packet packet; /* ARRIVED. */
    struct dsp_payload payload;

    uint8_t header[DSP_PACKET_SIZE]; /* COMPLETED. UCX borrows it for the length of a send. */
    dsp_transfer_fn *done;
    void *context;

    struct dsp_ucx_link *link; /* BROKE, and the COMPLETED of a send. */
};

struct dsp_ucx_transport {
    const struct dsp_ucx *ucx;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_size;

    uv_poll_t poll; /* Wakes us for new work. */
    uv_idle_t idle; /* Runs while there is old work. */
    int open_handles;

    STAILQ_HEAD(, event) events;
    LIST_HEAD(, dsp_ucx_link) closing_links; /* Closed by their owners, with sends under way. */
    size_t pending;                          /* Requests whose COMPLETED has not been delivered. */
    dsp_packet_fn *on_packet;                /* NULL while closing. */
    void *owner;
};

struct dsp_ucx_link {
    struct dsp_ucx_transport *transport;
    ucp_ep_h endpoint;
    dsp_broken_fn *broken; /* NULL once the owner has closed the link. */
    void *owner;
    size_t sends; /* Those whose COMPLETED has not been delivered. */
    bool failed, flushed;
    LIST_ENTRY(dsp_ucx_link) next;
};

static void finish_closing(struct dsp_ucx_link *link);

static void fail(struct dsp_ucx_link *link, ucs_status_t status)
{
    if (link->failed)
        return;
    link->failed = true;
    const char *why = dsp_ucp.status_string(status);
    if (link->broken)
        link->broken(link->owner, DSP_ERROR(DSP_ERR_LOST, "the UCX connection broke: %s", why));
}

static void deliver(struct dsp_ucx_transport *t, const struct event *e)
{
    switch (e->kind) {
    case ARRIVED:
        if (t->on_packet)
            t->on_packet(t->owner, &e->packet, e->payload);
        else if (e->payload.descriptor)
            dsp_ucx_transport_decline(t, e->payload);
        break;
    case COMPLETED:
        t->pending--;
        if (e->link && e->status != UCS_OK)
            fail(e->link, e->status);
        if (e->link && --e->link->sends == 0 && !e->link->broken)
            finish_closing(e->link);
        if (e->done)
            e->done(e->context, e->status == UCS_OK);
        break;
    case BROKE:
        if (e->link)
            fail(e->link, e->status);
        break;
    }
}

/* Returns false if there was nothing to do. */
static bool progress(struct dsp_ucx_transport *t)
{
    bool busy = dsp_ucp.worker_progress(t->worker) > 0;
    for (struct event *e; (e = STAILQ_FIRST(&t->events)); busy = true) {
        STAILQ_REMOVE_HEAD(&t->events, next);
        deliver(t, e);
        free(e);
    }
    return busy;
}

static void on_idle(uv_idle_t *idle);

/* After any call into UCX it must be progressed, and armed again, before the loop may sleep. */
static void schedule_progress(struct dsp_ucx_transport *t)
{
    uv_idle_start(&t->idle, on_idle);
}

static void progress_until_idle(struct dsp_ucx_transport *t)
{
    for (int i = 0; i < PROGRESS_CALLS_PER_TURN; i++) {
        if (!progress(t) && dsp_ucp.worker_arm(t->worker) == UCS_OK) {
            uv_idle_stop(&t->idle);
            return;
        }
    }
    schedule_progress(t);
}

static void on_idle(uv_idle_t *idle)
{
    progress_until_idle(idle->data);
}

static void on_readable(uv_poll_t *poll, DSP_UNUSED int status, DSP_UNUSED int events)
{
    progress_until_idle(poll->data);
}

static struct event *new_event(struct dsp_ucx_transport *t, int kind)
{
    struct event *e = DSP_NEW(struct event);
    *e = (struct event){.kind = kind, .transport = t};
    return e;
}

static void post(struct event *e, ucs_status_t status)
{
    e->status = status;
    STAILQ_INSERT_TAIL(&e->transport->events, e, next);
}

static ucs_status_t on_message(void *transport, const void *header, size_t header_size, void *data,
                               size_t size, const ucp_am_recv_param_t *param)
{
    /* Payloads come by rendezvous only, so that the receiver decides when they take up memory. */
    bool has_payload = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    struct dsp_packet packet;
    if (!dsp_packet_decode(&packet, header, header_size) || has_payload != (size > 0))
        return UCS_OK;
    struct event *e = new_event(transport, ARRIVED);
    e->packet = packet;
    e->payload = (struct dsp_payload){has_payload ? data : NULL, size};
    post(e, UCS_OK);
    return has_payload ? UCS_INPROGRESS : UCS_OK;
}

static void on_request_done(void *request, ucs_status_t status, void *event)
{
    dsp_ucp.request_free(request);
    post(event, status);
}

static void on_received(void *request, ucs_status_t status, DSP_UNUSED size_t size, void *event)
{
    on_request_done(request, status, event);
}

/* Returns the parameters of a request whose end is to be reported to `done`. */
static ucp_request_param_t begin_request(struct dsp_ucx_transport *t, uint32_t flags, dsp_transfer_fn *done,
                                         void *context)
{
    struct event *e = new_event(t, COMPLETED);
    e->done = done;
    e->context = context;
    t->pending++;
    schedule_progress(t);
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
        .flags = flags,
        .cb.send = on_request_done,
        .user_data = e,
    };
}

/* UCX 1.13 added the handle of registered memory to the end of a request's parameters. A build that has the
 * headers of 1.12 may still load a later library, which must be given it. */
#if UCP_API_MINOR >= 13
#define MEMH_OFFSET offsetof(ucp_request_param_t, memh)
#else
#define MEMH_OFFSET sizeof(ucp_request_param_t)
#define UCP_OP_ATTR_FIELD_MEMH UCS_BIT(8)
#endif

union transfer_param {
    ucp_request_param_t param;
    struct {
        char before[MEMH_OFFSET];
        ucp_mem_h memh;
    };
};

static void set_memory(const struct dsp_ucx_transport *t, union transfer_param *p, const void *buffer,
                       size_t size, ucs_memory_type_t memory)
{
    p->param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    p->param.memory_type = memory;
    if (size == 0)
        return;
    p->memh = dsp_ucx_handle(t->ucx, buffer, size);
    p->param.op_attr_mask |= dsp_ucp.minor >= 13 ? UCP_OP_ATTR_FIELD_MEMH : 0;
}

/* UCX calls back only for a request that it could neither finish nor refuse at once. */
static void follow_request(ucs_status_ptr_t request, const ucp_request_param_t *param)
{
    if (!UCS_PTR_IS_PTR(request))
        post(param->user_data, UCS_PTR_STATUS(request));
}

void dsp_ucx_transport_receive(struct dsp_ucx_transport *t, struct dsp_payload payload, void *buffer,
                               ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    union transfer_param p = {begin_request(t, 0, done, context)};
    p.param.cb.recv_am = on_received;
    set_memory(t, &p, buffer, payload.size, memory);
    follow_request(dsp_ucp.am_recv_data_nbx(t->worker, payload.descriptor, buffer, payload.size, &p.param),
                   &p.param);
}

void dsp_ucx_transport_decline(struct dsp_ucx_transport *t, struct dsp_payload payload)
{
    dsp_ucp.am_data_release(t->worker, payload.descriptor);
    schedule_progress(t);
}

void dsp_ucx_link_send(struct dsp_ucx_link *link, const struct dsp_packet *packet, const void *payload,
                       size_t size, ucs_memory_type_t memory, dsp_transfer_fn *done, void *context)
{
    uint32_t flags = size ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
    union transfer_param p = {begin_request(link->transport, flags, done, context)};
    set_memory(link->transport, &p, payload, size, memory);
    struct event *e = p.param.user_data;
    e->link = link;
    link->sends++;
    dsp_packet_encode(packet, e->header);
    follow_request(
        dsp_ucp.am_send_nbx(link->endpoint, MESSAGE_ID, e->header, sizeof e->header, payload, size, &p.param),
        &p.param);
}

static void on_endpoint_error(void *context, DSP_UNUSED ucp_ep_h endpoint, ucs_status_t status)
{
    struct dsp_ucx_link *link = context;
    struct event *e = new_event(link->transport, BROKE);
    e->link = link;
    post(e, status);
}

enum dsp_status dsp_ucx_link_open(struct dsp_ucx_transport *t, const void *address, dsp_broken_fn *broken,
                                  void *owner, struct dsp_ucx_link **out, struct dsp_error *err)
{
    struct dsp_ucx_link *link = DSP_NEW(struct dsp_ucx_link);
    *link = (struct dsp_ucx_link){.transport = t, .broken = broken, .owner = owner};
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_endpoint_error, link},
    };
    schedule_progress(t);
    if (dsp_ucx_check(dsp_ucp.ep_create(t->worker, &params, &link->endpoint), "reach the peer", err) !=
        DSP_OK) {
        free(link);
        return dsp_error_code(err);
    }
    *out = link;
    return DSP_OK;
}

static void close_endpoint(struct dsp_ucx_link *link)
{
    if (!link->endpoint)
        return;
    ucp_request_param_t param = begin_request(link->transport, UCP_EP_CLOSE_FLAG_FORCE, NULL, NULL);
    follow_request(dsp_ucp.ep_close_nbx(link->endpoint, &param), &param);
    link->endpoint = NULL;
}

/* A link is flushed before its endpoint is closed. An endpoint that is closed with bytes unsent keeps its TCP
 * socket, and if that turns writable just as the peer's disconnect arrives, as when a partition heals, UCX
 * frees it and then uses it. UCX may report a send complete while its last segment is still buffered, but it
 * cannot complete the send after that one. So the flush is one more packet, of no kind, which peers drop. */
static void finish_closing(struct dsp_ucx_link *link)
{
    if (link->endpoint && !link->failed && !link->flushed) {
        link->flushed = true;
        dsp_ucx_link_send(link, &(struct dsp_packet){0}, NULL, 0, UCS_MEMORY_TYPE_HOST, NULL, NULL);
        return;
    }
    close_endpoint(link);
    struct event *e;
    STAILQ_FOREACH(e, &link->transport->events, next)
        if (e->link == link)
            e->link = NULL;
    LIST_REMOVE(link, next);
    free(link);
}

void dsp_ucx_link_close(struct dsp_ucx_link *link)
{
    link->broken = NULL;
    LIST_INSERT_HEAD(&link->transport->closing_links, link, next);
    if (link->sends == 0)
        finish_closing(link);
}

static enum dsp_status start_worker(struct dsp_ucx_transport *t, int *fd, struct dsp_error *err)
{
    ucp_context_h context;
    DSP_TRY(dsp_ucx_context(t->ucx, &context, err));
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_am_handler_param_t handler = {
        .field_mask =
            UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .cb = on_message,
        .arg = t,
    };
    DSP_TRY(dsp_ucx_check(dsp_ucp.worker_create(context, &params, &t->worker), "open its interfaces", err));
    DSP_TRY(dsp_ucx_check(dsp_ucp.worker_set_am_recv_handler(t->worker, &handler), "take messages", err));
    DSP_TRY(dsp_ucx_check(dsp_ucp.worker_get_efd(t->worker, fd), "be woken", err));
    return dsp_ucx_check(dsp_ucp.worker_get_address(t->worker, &t->address, &t->address_size),
                         "tell its address", err);
}

static void stop_worker(struct dsp_ucx_transport *t)
{
    if (t->address)
        dsp_ucp.worker_release_address(t->worker, t->address);
    if (t->worker)
        dsp_ucp.worker_destroy(t->worker);
}

enum dsp_status dsp_ucx_transport_open(uv_loop_t *loop, const struct dsp_ucx *ucx, dsp_packet_fn *on_packet,
                                       void *owner, struct dsp_ucx_transport **out, struct dsp_error *err)
{
    struct dsp_ucx_transport *t = DSP_NEW(struct dsp_ucx_transport);
    t->ucx = ucx;
    int fd;
    enum dsp_status status = start_worker(t, &fd, err);
    if (status == DSP_OK && uv_poll_init(loop, &t->poll, fd) != 0)
        status = dsp_fail(err, DSP_ERR_SYSTEM, "cannot watch UCX for events");
    if (status != DSP_OK) {
        stop_worker(t);
        free(t);
        return status;
    }

    STAILQ_INIT(&t->events);
    t->on_packet = on_packet;
    t->owner = owner;
    t->open_handles = 2;
    t->poll.data = t->idle.data = t;
    uv_idle_init(loop, &t->idle);
    uv_poll_start(&t->poll, UV_READABLE, on_readable);
    schedule_progress(t);
    *out = t;
    return DSP_OK;
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct dsp_ucx_transport *t = handle->data;
    if (--t->open_handles == 0)
        free(t);
}

/* Progresses UCX until nothing has happened for a moment, and with `all` until no request is pending either.
 */
static void progress_until_quiet(struct dsp_ucx_transport *t, bool all)
{
    double deadline = dsp_now_s() + CLOSE_DEADLINE_S;
    for (double busy_s = dsp_now_s(); dsp_now_s() < DSP_MIN(deadline, busy_s + QUIET_S);)
        if (progress(t) || (all && t->pending > 0))
            busy_s = dsp_now_s();
        else
            usleep(100);
}

/* UCX 1.13 has a false assertion, which aborts either end of a link that is cut while it is being wired up.
 * So a wire-up that is under way gets the time to end, both before our endpoints are closed and before UCX
 * closes those that it has made to answer peers. */
void dsp_ucx_transport_close(struct dsp_ucx_transport *t)
{
    t->on_packet = NULL;
    progress_until_quiet(t, false);
    struct dsp_ucx_link *link;
    LIST_FOREACH(link, &t->closing_links, next)
        close_endpoint(link);
    progress_until_quiet(t, true);

    uv_close((uv_handle_t *)&t->poll, on_handle_closed);
    uv_close((uv_handle_t *)&t->idle, on_handle_closed);
    stop_worker(t);
}

ProtobufCBinaryData dsp_ucx_transport_address(const struct dsp_ucx_transport *t)
{
    return (ProtobufCBinaryData){t->address_size, (uint8_t *)t->address};
}
