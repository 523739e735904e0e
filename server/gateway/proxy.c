#include "server/gateway/proxy.h"

#include "server/gateway/forwarder.h"

#define BEAT_S 0.02    /* The least time between two heartbeats that stand for a side's other bytes. */
#define MAX_REQUESTS 2 /* Unanswered. Without a limit, replies that a guest never read would pile up. */

struct side {
    struct dsp_proxy *proxy;
    struct side *other;
    struct dsp_channel *channel; /* NULL once it has closed. */
    double beat_s;
};

struct dsp_proxy {
    struct dsp_proxies *all;
    LIST_ENTRY(dsp_proxy) next;
    struct side guest, head;
    struct dsp_forwarder *forwarder; /* NULL until a worker asks to join, or a relay is to open. */
    enum { NO_RELAY, RELAY_OPENING, RELAY_OPEN } relay;
    unsigned requests;
};

static void close_forwarder(struct dsp_proxy *p)
{
    dsp_forwarder_close(p->forwarder);
    p->forwarder = NULL;
    p->relay = NO_RELAY;
}

static void end(struct dsp_proxy *p, const struct dsp_error *for_guest, const struct dsp_error *for_head)
{
    if (p->guest.channel)
        dsp_channel_close(p->guest.channel, for_guest);
    if (p->head.channel)
        dsp_channel_close(p->head.channel, for_head);
    close_forwarder(p);
    LIST_REMOVE(p, next);
    free(p);
}

/* After a broken link the guest joins again, and the head is not to blame it. */
static void on_forwarder_failed(void *proxy, const struct dsp_error *why)
{
    end(proxy, why, why->code == DSP_ERR_LOST ? DSP_ERROR(DSP_RELEASED, "%s", why->text) : why);
}

static enum dsp_status open_forwarder(struct dsp_proxy *p, struct dsp_error *err)
{
    return dsp_forwarder_open(p->all->loop, p->all->ucx, p->guest.channel, on_forwarder_failed, p,
                              &p->forwarder, err);
}

static void pass_on(struct side *from, const Dsp__Frame *frame)
{
    dsp_channel_post(from->other->channel, frame, NULL);
    dsp_channel_pause(from->channel, dsp_channel_is_backlogged(from->other->channel));
}

/* From the guest. */

static enum dsp_status pass_join(struct dsp_proxy *p, const Dsp__Frame *frame, struct dsp_error *err)
{
    if (!p->forwarder)
        DSP_TRY(open_forwarder(p, err));
    Dsp__Frame changed = *frame;
    Dsp__Join join = *frame->join;
    join.local_address = join.ucx_address;
    join.ucx_address = dsp_forwarder_address(p->forwarder);
    changed.join = &join;
    pass_on(&p->guest, &changed);
    return DSP_OK;
}

/* A relay may report on an opening that the head has since replaced, or called off. */
static void pass_relay_opened(struct dsp_proxy *p, const Dsp__Frame *frame)
{
    if (p->relay != RELAY_OPENING || !dsp_forwarder_is_for(p->forwarder, dsp_frame_stamp(frame)))
        return;
    p->relay = RELAY_OPEN;
    Dsp__Frame changed = *frame;
    Dsp__Notice notice = *frame->notice;
    Dsp__Route route = {DSP_MESSAGE(route), .ucx_address = dsp_forwarder_address(p->forwarder)};
    notice.relay_opened = &route;
    changed.notice = &notice;
    pass_on(&p->guest, &changed);
}

static enum dsp_status take_guest_frame(struct dsp_proxy *p, const Dsp__Frame *frame, struct dsp_error *err)
{
    if (frame->body_case == DSP__FRAME__BODY_JOIN)
        return pass_join(p, frame, err);
    if (frame->body_case == DSP__FRAME__BODY_REQUEST && ++p->requests > MAX_REQUESTS)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a guest may have only %d requests unanswered", MAX_REQUESTS);
    if (frame->body_case == DSP__FRAME__BODY_NOTICE &&
        frame->notice->what_case == DSP__NOTICE__WHAT_RELAY_OPENED)
        pass_relay_opened(p, frame);
    else
        pass_on(&p->guest, frame);
    return DSP_OK;
}

/* From the head. The frame is our own copy, so it may be changed. */

static enum dsp_status take_routes(struct dsp_proxy *p, Dsp__Routes *routes, struct dsp_stamp stamp,
                                   struct dsp_error *err)
{
    if (!p->forwarder)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the guest has no data path to connect");
    DSP_TRY(dsp_forwarder_connect(p->forwarder, routes, stamp, err));
    for (size_t i = 0; i < routes->n_routes; i++)
        routes->routes[i]->ucx_address.len = 0;
    return DSP_OK;
}

static enum dsp_status take_command(struct dsp_proxy *p, const Dsp__Command *command, struct dsp_stamp stamp,
                                    struct dsp_error *err)
{
    switch (command->what_case) {
    case DSP__COMMAND__WHAT_OPEN_RELAY:
        close_forwarder(p);
        DSP_TRY(open_forwarder(p, err));
        dsp_forwarder_allow(p->forwarder, stamp);
        p->relay = RELAY_OPENING;
        return DSP_OK;
    case DSP__COMMAND__WHAT_CONNECT_RELAY:
        return take_routes(p, command->connect_relay, stamp, err);
    case DSP__COMMAND__WHAT_NODE_SUM:
        dsp_forwarder_allow(p->forwarder, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_CLOSE_RELAY:
        close_forwarder(p);
        return DSP_OK;
    default:
        return DSP_OK;
    }
}

static enum dsp_status take_head_frame(struct dsp_proxy *p, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    if (frame->body_case == DSP__FRAME__BODY_ROUTES)
        DSP_TRY(take_routes(p, frame->routes, stamp, err));
    else if (frame->body_case == DSP__FRAME__BODY_COMMAND)
        DSP_TRY(take_command(p, frame->command, stamp, err));
    else if (frame->body_case == DSP__FRAME__BODY_PUSH_REQUEST)
        dsp_forwarder_allow(p->forwarder, stamp);
    p->requests -= frame->body_case == DSP__FRAME__BODY_REPLY;
    pass_on(&p->head, frame);
    return DSP_OK;
}

/* Either side. */

static void on_frame(void *side, const Dsp__Frame *frame)
{
    struct side *s = side;
    struct dsp_error err;
    if ((s == &s->proxy->guest ? take_guest_frame : take_head_frame)(s->proxy, frame, &err) != DSP_OK)
        end(s->proxy, &err, &err);
}

static void on_closed(void *side, const struct dsp_error *why)
{
    struct side *s = side;
    s->channel = NULL;
    end(s->proxy, why, why);
}

/* The head and the guest time each other as if they were connected directly. */
static void on_heard(void *side)
{
    struct side *s = side;
    if (dsp_now_s() < s->beat_s + BEAT_S)
        return;
    s->beat_s = dsp_now_s();
    pass_on(s, DSP_EMPTY_FRAME(HEARTBEAT, heartbeat));
}

static void on_drained(void *side)
{
    struct side *s = side;
    dsp_channel_pause(s->other->channel, dsp_channel_is_backlogged(s->channel));
}

void dsp_proxy_open(struct dsp_proxies *all, struct dsp_channel_in_transit *guest, int head_fd)
{
    static const struct dsp_channel_events events = {NULL, on_frame, on_closed, on_heard, on_drained};
    struct dsp_proxy *p = DSP_NEW(struct dsp_proxy);
    p->all = all;
    p->guest =
        (struct side){p, &p->head, .channel = dsp_channel_enter_loop(all->loop, guest, &events, &p->guest)};
    p->head =
        (struct side){p, &p->guest, .channel = dsp_channel_open_inner(all->loop, head_fd, &events, &p->head)};
    LIST_INSERT_HEAD(&all->list, p, next);
}

void dsp_proxies_close(struct dsp_proxies *all)
{
    static const struct dsp_error why = {DSP_ERR_LOST, "the head has exited"};
    for (struct dsp_proxy *p = LIST_FIRST(&all->list), *after; p; p = after) {
        after = LIST_NEXT(p, next);
        end(p, &why, &why);
    }
}
