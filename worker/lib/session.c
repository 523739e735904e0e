#include "worker/lib/session.h"

#include <sys/eventfd.h>

#include "common/fsm.h"
#include "proto/locator.h"

#define LINK_GRACE_MS 1000
#define TO(state) DSP_TO(DSP_SESSION_##state)

static const struct dsp_fsm_state states[] = {
    [DSP_SESSION_DOWN] = {"down", TO(CONNECTING) | TO(ENDED)},
    [DSP_SESSION_CONNECTING] = {"connecting", TO(CONNECTED) | TO(DOWN)},
    [DSP_SESSION_CONNECTED] = {"connected", TO(JOINING) | TO(DOWN)},
    [DSP_SESSION_JOINING] = {"joining", TO(CONNECTED) | TO(PROVING) | TO(DOWN)},
    [DSP_SESSION_PROVING] = {"proving", TO(JOINED) | TO(DOWN)},
    [DSP_SESSION_JOINED] = {"joined", TO(FINISHING) | TO(DOWN)},
    [DSP_SESSION_FINISHING] = {"finishing", TO(DOWN)},
    [DSP_SESSION_ENDED] = {"ended", 0},
};

void dsp_session_move(struct dsp_session *s, enum dsp_session_state state)
{
    DSP_FSM_MOVE(states, s->state, state);
    DSP_ASSERT(!s->channel == (state == DSP_SESSION_DOWN || state == DSP_SESSION_ENDED));
}

enum dsp_status dsp_session_outcome(const struct dsp_session *s, struct dsp_error *err)
{
    if (s->state != DSP_SESSION_ENDED)
        return DSP_OK;
    *err = s->why;
    return dsp_error_code(err);
}

void dsp_session_log(const struct dsp_session *s, const char *line)
{
    if (s->log)
        s->log(s->log_context, line);
}

/* Talking to the head. */

void dsp_session_send(struct dsp_session *s, const Dsp__Frame *frame, uint64_t step)
{
    if (s->channel)
        dsp_channel_send(s->channel, frame,
                         &(struct dsp_stamp){s->stamp.incarnation, step, .credential = s->stamp.credential});
}

static bool is_answered(void *session)
{
    const struct dsp_session *s = session;
    return s->reply || !s->channel;
}

enum dsp_status dsp_session_request(struct dsp_session *s, const char *text, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(s, err));
    Dsp__Json message = {DSP_MESSAGE(json), .text = (char *)text};
    dsp_session_send(s, DSP_FRAME(REQUEST, request, &message), 0);
    free(s->reply);
    s->reply = NULL;
    dsp_progress_wait(s->progress, is_answered, s, INFINITY);
    if (s->reply)
        return DSP_OK;
    DSP_TRY(dsp_session_outcome(s, err));
    return dsp_fail(err, DSP_UNANSWERED, "%s", s->why.text);
}

static bool has_room(void *session)
{
    const struct dsp_session *s = session;
    return !s->awaits_room || !s->channel;
}

void dsp_session_request_room(struct dsp_session *s, const Dsp__RoomRequest *request)
{
    s->awaits_room = true;
    dsp_session_send(s, DSP_FRAME(ROOM_REQUEST, room_request, (Dsp__RoomRequest *)request), 0);
    dsp_progress_wait(s->progress, has_room, s, INFINITY);
}

/* Losing it. */

void dsp_session_close(struct dsp_session *s, const struct dsp_error *why)
{
    if (s->state == DSP_SESSION_ENDED)
        return;
    s->why = *why;
    if (s->channel)
        dsp_channel_close(s->channel, why);
    s->channel = NULL;
    while (s->link_count > 0)
        dsp_link_close(s->links[--s->link_count].link);
    while (s->relay_link_count > 0)
        dsp_link_close(s->relay_links[--s->relay_link_count].link);
    free(s->links);
    free(s->relay_links);
    s->links = s->relay_links = NULL;
    uv_timer_stop(&s->link_grace);
    eventfd_write(s->wake_fd, 1);
    if (s->state != DSP_SESSION_DOWN)
        dsp_session_move(s, DSP_SESSION_DOWN);
}

void dsp_session_end(struct dsp_session *s, const struct dsp_error *why)
{
    dsp_session_close(s, why);
    if (s->state != DSP_SESSION_ENDED)
        dsp_session_move(s, DSP_SESSION_ENDED);
}

/* To a worker that has taken part, DSP_DONE would mean that it has the final parameters. */
void dsp_session_give_up(struct dsp_session *s, struct dsp_error why)
{
    why.code = why.code == DSP_DONE && s->took_part ? DSP_RELEASED : why.code;
    dsp_session_end(s, &why);
}

void dsp_session_on_closed(struct dsp_session *s, const struct dsp_error *why)
{
    struct dsp_error err = *why;
    if (why->code != DSP_DONE && why->code != DSP_ERR_TRAINING && why->code != DSP_RELEASED)
        dsp_error_prefix(&err, "the head at %s", s->head.text);
    s->channel = NULL;
    if (!dsp_is_transient(why->code))
        dsp_session_give_up(s, err);
    else if (s->draining && !s->has_training_state)
        dsp_session_end(s, &(struct dsp_error){DSP_RELEASED, "it was leaving when the head went"});
    else
        dsp_session_close(s, &err);
}

/* Links. */

static void on_grace_over(uv_timer_t *timer)
{
    struct dsp_session *s = DSP_OWNER_OF(timer, struct dsp_session, link_grace);
    dsp_session_close(s, &s->link_error);
}

/* A shard also breaks its link when the head closes our connection, so the head's reason gets a moment to
 * arrive. If none does, we leave as DSP_RELEASED, so that the head does not blame the sample that we are
 * running. */
static void on_link_broken(void *link, const struct dsp_error *why)
{
    struct dsp_shard_link *l = link;
    dsp_error_set(&l->session->link_error, DSP_RELEASED, "it lost %s: %s", l->name, why->text);
    uv_timer_start(&l->session->link_grace, on_grace_over, LINK_GRACE_MS, 0);
}

/* Each shard has opened its own link already. So one that has mapped our memory, and is now out of reach, has
 * died. The error may blame UCX, which was only tried in place of the shard's socket. */
enum dsp_status dsp_session_open_links(struct dsp_session *s, const Dsp__Routes *reply, struct dsp_error *err)
{
    DSP_ASSERT(!s->links);
    s->links = dsp_alloc(reply->n_routes, sizeof *s->links);
    for (size_t i = 0; i < reply->n_routes; i++) {
        const Dsp__Route *route = reply->routes[i];
        struct dsp_shard_link *l = &s->links[i];
        l->session = s;
        snprintf(l->name, sizeof l->name, "shard %u", route->daemon);
        bool opened =
            dsp_link_open(s->transport, route->ucx_address, on_link_broken, l, &l->link, err) == DSP_OK;
        s->link_count += opened;
        if (route->data_path == DSP__DATA_PATH__MESSAGES) {
            if (!opened || dsp_link_allow_payloads(l->link, err) != DSP_OK)
                return dsp_wrap(err, "shard %zu", i);
        } else if (!opened) {
            dsp_session_close(s, DSP_ERROR(DSP_RELEASED, "it lost shard %zu: %s", i, err->text));
            break;
        }
    }
    return DSP_OK;
}

void dsp_session_open_relay_links(struct dsp_session *s, const Dsp__Relays *relays)
{
    s->relay_links = dsp_alloc(relays->n_relays, sizeof *s->relay_links);
    for (; s->relay_link_count < relays->n_relays; s->relay_link_count++) {
        struct dsp_shard_link *l = &s->relay_links[s->relay_link_count];
        *l = (struct dsp_shard_link){s, .name = "its relay"};
        struct dsp_error why;
        if (dsp_link_open(s->transport, relays->relays[s->relay_link_count]->route->ucx_address,
                          on_link_broken, l, &l->link, &why) != DSP_OK) {
            dsp_session_close(s, DSP_ERROR(DSP_RELEASED, "it lost its relay: %s", why.text));
            return;
        }
    }
}
