#include "server/head/conn.h"

#include <sys/resource.h>

#include "common/log.h"
#include "server/head/descriptors.h"

#define MAX_UNAUTHENTICATED 512
#define MAX_CONNECTIONS_OF_GUEST 64 /* For the workers and relays of a large machine, and dsrun. */
#define WARNINGS_PER_MINUTE 20

void dsp_conn_send(struct dsp_conn *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp)
{
    if (c->channel)
        dsp_channel_send(c->channel, frame, stamp);
}

static struct dsp_head_event mark_closed(struct dsp_conn *c, const struct dsp_error *why)
{
    c->channel = NULL;
    c->why_closed = *why;
    return (struct dsp_head_event){DSP_HEAD_CLOSED, .conn = c};
}

void dsp_conn_close(struct dsp_conn *c, const struct dsp_error *why)
{
    if (c->channel) {
        dsp_channel_close(c->channel, why);
        dsp_events_post(c->all->events, mark_closed(c, why));
    }
}

void dsp_conn_log_refusal(const struct dsp_conn *c)
{
    struct dsp_conns *all = c->all;
    uint64_t minute = uv_now(all->listener.loop) / 60000;
    all->warnings = minute == all->warning_minute ? all->warnings + 1 : 1;
    all->warning_minute = minute;
    if (all->warnings <= WARNINGS_PER_MINUTE)
        dsp_warn("turned away %s: %s%s", c->address.text, c->why_closed.text,
                 all->warnings == WARNINGS_PER_MINUTE ? "; no more of these this minute" : "");
}

void dsp_conn_defer(struct dsp_conn *c, const Dsp__Frame *frame)
{
    c->deferred = dsp_message_copy(frame);
    c->is_deferred = c->all->has_deferred = true;
}

void dsp_conns_resume(struct dsp_conns *all)
{
    for (struct dsp_conn *c = TAILQ_FIRST(&all->list); c && all->has_deferred; c = TAILQ_NEXT(c, next)) {
        if (c->is_deferred)
            dsp_events_post(all->events, (struct dsp_head_event){DSP_HEAD_FRAME, c, .frame = c->deferred});
        c->is_deferred = false;
    }
    all->has_deferred = false;
}

void dsp_conn_free(struct dsp_conn *c)
{
    dsp_message_free(c->deferred);
    DSP_ASSERT(!c->channel);
    dsp_request_cancel(&c->request);
    TAILQ_REMOVE(&c->all->list, c, next);
    c->all->unauthenticated -= c->role == DSP_ROLE_UNAUTHENTICATED;
    free(c);
}

/* Accepting. */

static void on_opened(void *conn)
{
    struct dsp_conn *c = conn;
    dsp_events_deliver(c->all->events, (struct dsp_head_event){DSP_HEAD_OPENED, .conn = c});
}

static void on_frame(void *conn, const Dsp__Frame *frame)
{
    struct dsp_conn *c = conn;
    dsp_events_deliver(c->all->events, (struct dsp_head_event){DSP_HEAD_FRAME, c, .frame = frame});
}

static void on_closed(void *conn, const struct dsp_error *why)
{
    struct dsp_conn *c = conn;
    dsp_events_deliver(c->all->events, mark_closed(c, why));
}

static const struct dsp_channel_events channel_events = {on_opened, on_frame, .closed = on_closed};

static void reply(struct dsp_request *r, const char *text)
{
    Dsp__Json message = {DSP_MESSAGE(json), .text = (char *)text};
    dsp_conn_send(DSP_OWNER_OF(r, struct dsp_conn, request), DSP_FRAME(REPLY, reply, &message), NULL);
}

static struct dsp_address_text host_of(union dsp_address address)
{
    struct dsp_address_text host = dsp_address_text(&address);
    char *port = strrchr(host.text, ':');
    if (port)
        *port = '\0';
    return host;
}

/* Past a limit, the oldest connection without a key gives way, so that they cannot use up our descriptors. */
void dsp_conns_accept(struct dsp_conns *all)
{
    struct dsp_conn *c = DSP_NEW(struct dsp_conn);
    *c = (struct dsp_conn){all, .channel = dsp_channel_accept(&all->listener, all->key, &channel_events, c),
                           .request.reply = reply};
    union dsp_address address = dsp_channel_peer_address(c->channel);
    c->address = dsp_address_text(&address);
    if (!dsp_address_is_loopback(&address) &&
        strcmp(host_of(address).text, host_of(dsp_channel_local_address(c->channel)).text) != 0)
        c->host = host_of(address);
    TAILQ_INSERT_TAIL(&all->list, c, next);

    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    if (++all->unauthenticated <= DSP_MIN(files.rlim_cur / 4, MAX_UNAUTHENTICATED) &&
        (all->unauthenticated == 1 || dsp_descriptors_suffice_for_files()))
        return;
    for (c = TAILQ_FIRST(&all->list); c->role != DSP_ROLE_UNAUTHENTICATED;)
        c = TAILQ_NEXT(c, next);
    dsp_conn_close(c,
                   &(struct dsp_error){DSP_ERR_TIMEOUT, "too many connections are waiting to show the key"});
}

static const struct dsp_error revoked = {DSP_ERR_KEY, "the invitation has been revoked"};

/* A guest is no host that could replace the head, so it has none. */
static enum dsp_status admit_guest(struct dsp_conn *c, uint64_t invitation, struct dsp_error *err)
{
    struct dsp_conns *all = c->all;
    const struct dsp_guest *guest = dsp_invitations_find(all->invitations, invitation);
    if (!guest)
        return dsp_fail(err, revoked.code, "%s", revoked.text);
    size_t count = 0;
    for (const struct dsp_conn *other = TAILQ_FIRST(&all->list); other; other = TAILQ_NEXT(other, next))
        count += other->guest.invitation == invitation;
    if (count == MAX_CONNECTIONS_OF_GUEST)
        return dsp_fail(err, DSP_ERR_LOST, "guest %s has %d connections, which is the limit", guest->name,
                        MAX_CONNECTIONS_OF_GUEST);
    if (!dsp_descriptors_suffice_for_files())
        return dsp_fail(err, DSP_ERR_LOST, "the head is short of open files");

    union dsp_address local = {0};
    uv_tcp_getsockname(&all->listener, &local.any, &(int){sizeof local});
    if (!all->gateway)
        DSP_TRY(dsp_gateway_open(&local, &all->gateway, err));
    DSP_TRY(dsp_gateway_take(all->gateway, all->listener.loop, &c->channel, &channel_events, c, err));
    c->guest = *guest;
    c->host.text[0] = '\0';
    dsp_channel_keep_alive(c->channel,
                           DSP_CLIENT_SILENCE_S); /* One that is cut off must give up its place. */
    return DSP_OK;
}

enum dsp_status dsp_conn_on_opened(struct dsp_conn *c, struct dsp_error *err)
{
    uint64_t invitation = dsp_channel_invitation(c->channel);
    if (invitation)
        DSP_TRY(admit_guest(c, invitation, err));
    c->role = DSP_ROLE_CLIENT;
    c->all->unauthenticated--;
    return DSP_OK;
}

void dsp_conns_revoke(struct dsp_conns *all, uint64_t invitation)
{
    for (struct dsp_conn *c = TAILQ_FIRST(&all->list); c && invitation; c = TAILQ_NEXT(c, next))
        if (c->guest.invitation == invitation)
            dsp_conn_close(c, &revoked);
}

enum dsp_status dsp_conn_check_room(const struct dsp_conn *c, size_t unsettled, struct dsp_error *err)
{
    enum dsp_status status = dsp_descriptors_check_worker(unsettled, err);
    if (status != DSP_OK && dsp_now_s() >= c->all->quiet_until_s) {
        c->all->quiet_until_s = dsp_now_s() + 60;
        dsp_warn("the worker at %s must wait, as must any more: %s", c->address.text, err->text);
    }
    return status;
}

static void on_connection(uv_stream_t *listener, int status)
{
    if (status < 0)
        dsp_warn("cannot take a connection: %s", uv_strerror(status));
    else
        dsp_events_deliver(listener->data, (struct dsp_head_event){.kind = DSP_HEAD_CONNECTION});
}

enum dsp_status dsp_conns_listen(struct dsp_conns *all, union dsp_address *address, struct dsp_error *err)
{
    all->listener.data = all->events;
    int fault = dsp_channel_bind(&all->listener, address);
    if (fault || (fault = uv_listen((uv_stream_t *)&all->listener, SOMAXCONN, on_connection)) ||
        (fault = uv_tcp_getsockname(&all->listener, &address->any, &(int){sizeof *address})))
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot listen on %s: %s", dsp_address_text(address).text,
                        uv_strerror(fault));
    return DSP_OK;
}
