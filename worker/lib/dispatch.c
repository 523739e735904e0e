#include "worker/lib/dispatch.h"

#include <sys/eventfd.h>

#include "proto/loop.h"

static enum dsp_status out_of_turn(const Dsp__Frame *frame, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a frame of kind %d out of turn", frame->body_case);
}

/* The frames of a step, in the order in which they come. */
static enum dsp_status take_step_frame(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    if (!dsp_session_has_joined(s))
        return out_of_turn(frame, err);
    if (stamp.incarnation != s->stamp.incarnation || stamp.credential != s->stamp.credential)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a frame with someone else's stamp");
    switch (frame->body_case) {
    case DSP__FRAME__BODY_LEASE:
        if (stamp.step == 0 || frame->lease->kind > DSP_BATCH_VALIDATION ||
            (frame->lease->n_samples == 0) != (frame->lease->kind == DSP_BATCH_CLAIMED))
            return out_of_turn(frame, err);
        if (frame->lease->local_step > 0) /* Any request was of an attempt that is void. */
            w->sum.requested.step = 0;
        dsp_leases_add(&w->leases, frame->lease, stamp.step);
        return DSP_OK;
    case DSP__FRAME__BODY_PUSH_REQUEST:
        w->sum.requested = stamp;
        w->sum.buffers_requested = frame->push_request->with_buffers;
        w->exchange.relays_push = w->exchange.relays_pulls = frame->push_request->through_relays;
        dsp_sum_push_if_due(&w->sum);
        return DSP_OK;
    case DSP__FRAME__BODY_RELAYS:
        if (w->relays || s->relay_links)
            return out_of_turn(frame, err);
        w->relays = dsp_message_copy(frame->relays);
        return DSP_OK;
    case DSP__FRAME__BODY_NORM_REQUEST:
        return dsp_sum_send_norm(&w->sum, stamp, err);
    case DSP__FRAME__BODY_DROP_SUM:
        if (w->sum.state != DSP_SUM_PUSHED)
            return out_of_turn(frame, err);
        dsp_sum_drop(&w->sum);
        dsp_local_states_on_drop(&w->states);
        return DSP_OK;
    case DSP__FRAME__BODY_COMMIT:
        w->committed.step = stamp.step;
        w->committed.updates = frame->commit->updates;
        w->committed.loss_scale = frame->commit->loss_scale;
        w->committed.seen_any |= stamp.step > 0;
        dsp_rounds_on_commit(&w->rounds, stamp.step);
        w->flow.record_due = frame->commit->record_follows;
        return dsp_sum_on_commit(&w->sum, stamp.step, err);
    case DSP__FRAME__BODY_STEP_BEGIN:
        w->follower.open_step = stamp.step;
        return DSP_OK;
    case DSP__FRAME__BODY_STEP_END:
        if (frame->step_end->used.len != w->declaration.manifest->frozen.len)
            return out_of_turn(frame, err);
        return dsp_follower_on_step_end(&w->follower, stamp.step, frame->step_end, err);
    case DSP__FRAME__BODY_SAVE:
        return dsp_window_on_order(&w->window, frame->save, false, err);
    case DSP__FRAME__BODY_LOAD:
        return dsp_window_on_order(&w->window, frame->load, true, err);
    case DSP__FRAME__BODY_LINK_DOWN:
        dsp_session_close(s, DSP_ERROR(DSP_RELEASED, "%s", frame->link_down->text));
        return DSP_OK;
    case DSP__FRAME__BODY_DRAIN:
        s->draining = true;
        eventfd_write(s->wake_fd, 1);
        return DSP_OK;
    case DSP__FRAME__BODY_FINISH:
        if (s->state == DSP_SESSION_JOINED)
            dsp_session_move(s, DSP_SESSION_FINISHING);
        eventfd_write(s->wake_fd, 1);
        return DSP_OK;
    default:
        return out_of_turn(frame, err);
    }
}

static void on_job(struct dsp_worker *w, const Dsp__Job *job)
{
    dsp_session_move(&w->session, DSP_SESSION_CONNECTED);
    dsp_message_free(w->session.job);
    w->session.job = dsp_message_copy(job);
    w->committed.step = job->step;
    w->committed.updates = job->updates;
    if (!w->session.took_part)
        dsp_rounds_on_commit(&w->rounds, job->step);
    dsp_channel_keep_alive(w->session.channel, job->silence_s);
}

/* The head times transfers, since only it knows whether a shard is the cause of a stall. */
static void send_transfer_news(uv_timer_t *timer)
{
    struct dsp_worker *w = DSP_OWNER_OF(timer, struct dsp_worker, transfer_news.timer);
    if (w->session.link_count == 0)
        return;
    Dsp__Transfer news = dsp_exchange_pending(&w->exchange, w->committed.step);
    uint64_t moves = w->exchange.moves + dsp_transport_moves(w->session.transport);
    news.moved = moves != w->transfer_news.moves;
    if (news.kind != DSP__TRANSFER__KIND__NONE || w->transfer_news.kind != DSP__TRANSFER__KIND__NONE)
        dsp_session_send(&w->session, DSP_FRAME(TRANSFER, transfer, &news), 0);
    w->transfer_news.kind = news.kind;
    w->transfer_news.moves = moves;
    dsp_timer_start(timer, send_transfer_news, w->session.job->silence_s / DSP_BEATS_PER_SILENCE);
}

static enum dsp_status on_routes(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    if ((w->session.job->local_steps > 0) != dsp_rounds_are_on(&w->rounds))
        return dsp_fail(err, DSP_ERR_MISMATCH, "dsparam.local_steps has changed since this worker started");
    dsp_session_move(&w->session, DSP_SESSION_PROVING);
    w->session.stamp = dsp_frame_stamp(frame);
    dsp_message_free(w->routes);
    w->routes = dsp_message_copy(frame->routes);
    dsp_timer_start(&w->transfer_news.timer, send_transfer_news,
                    w->session.job->silence_s / DSP_BEATS_PER_SILENCE);
    return dsp_exchange_connect(&w->exchange, &w->declaration.layout, w->routes, err);
}

static enum dsp_status on_join_reply(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    dsp_session_move(&w->session, DSP_SESSION_JOINED);
    w->session.stamp = dsp_frame_stamp(frame);
    w->committed.step = w->session.stamp.step;
    dsp_rounds_on_commit(&w->rounds, w->committed.step);
    dsp_message_free(w->join_reply);
    w->join_reply = dsp_message_copy(frame->join_reply);
    if (!w->join_reply->send_parameters)
        DSP_TRY(dsp_local_states_match(&w->states, err));
    dsp_local_states_take_arrived(&w->states);

    bool is_newcomer = w->vectors.update_on_workers && !w->join_reply->position;
    dsp_follower_on_joined(&w->follower, w->committed.step, is_newcomer);
    dsp_follower_set_position(&w->follower, w->join_reply->position);
    dsp_window_reset(&w->window, is_newcomer, w->routes->routes[0]->data_path != DSP__DATA_PATH__MESSAGES);
    dsp_flow_follow_rollback(&w->flow);
    w->layout_requested = false;
    w->stream.is_muted = is_newcomer;
    if (w->session.draining)
        dsp_session_send(&w->session, DSP_EMPTY_FRAME(DRAIN, drain), 0);
    return DSP_OK;
}

static void on_layout(struct dsp_worker *w, const Dsp__Layout *layout)
{
    dsp_session_move(&w->session, DSP_SESSION_CONNECTED);
    dsp_message_free(w->job_layout);
    w->job_layout = dsp_message_copy(layout);
}

/* The frames that are named here may come before the worker has joined. */
static enum dsp_status take_frame(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    switch (frame->body_case) {
    case DSP__FRAME__BODY_JOB:
        if (w->session.state != DSP_SESSION_CONNECTING)
            return out_of_turn(frame, err);
        on_job(w, frame->job);
        return DSP_OK;
    case DSP__FRAME__BODY_DELAYED:
        dsp_session_log(&w->session, DSP_ERROR(DSP_ERR_LOST, "%s", frame->delayed->text)->text);
        return DSP_OK;
    case DSP__FRAME__BODY_ROOM_MADE:
        w->session.awaits_room = false;
        return DSP_OK;
    case DSP__FRAME__BODY_LAYOUT:
        if (w->session.state != DSP_SESSION_JOINING)
            return out_of_turn(frame, err);
        on_layout(w, frame->layout);
        return DSP_OK;
    case DSP__FRAME__BODY_ROUTES:
        return w->session.state == DSP_SESSION_JOINING ? on_routes(w, frame, err) : out_of_turn(frame, err);
    case DSP__FRAME__BODY_JOIN_REPLY:
        return w->session.state == DSP_SESSION_PROVING ? on_join_reply(w, frame, err)
                                                       : out_of_turn(frame, err);
    case DSP__FRAME__BODY_USER_STATE:
        return dsp_user_states_receive(&w->states.arriving, frame->user_state, "", err);
    case DSP__FRAME__BODY_MAIN:
        w->flow.main = true;
        dsp_local_states_on_main(&w->states);
        return DSP_OK;
    case DSP__FRAME__BODY_NOT_MAIN:
        dsp_flow_on_not_main(&w->flow);
        return DSP_OK;
    case DSP__FRAME__BODY_EPOCH:
        w->flow.epoch = frame->epoch->number;
        if (!w->follower.position) /* Otherwise the job may yet go on from the worker's own state. */
            dsp_flow_follow_rollback(&w->flow);
        return DSP_OK;
    case DSP__FRAME__BODY_RECORD:
        dsp_flow_on_record(&w->flow, dsp_frame_stamp(frame).step, frame->record->text);
        return DSP_OK;
    case DSP__FRAME__BODY_REPLY:
        free(w->session.reply);
        w->session.reply = dsp_strdup(frame->reply->text);
        return DSP_OK;
    default:
        return take_step_frame(w, frame, err);
    }
}

static void on_frame(void *worker, const Dsp__Frame *frame)
{
    struct dsp_worker *w = worker;
    struct dsp_error err;
    if (take_frame(w, frame, &err) != DSP_OK)
        dsp_session_end(&w->session, &err);
}

static void on_authenticated(void *worker)
{
    struct dsp_worker *w = worker;
    Dsp__JobRequest request = {DSP_MESSAGE(job_request),
                               .ucx = w->session.is_guest ? "" : (char *)dsp_ucx_signature(),
                               .machine = w->machine.id, .former_credential = w->session.stamp.credential,
                               .can_be_main = w->flow.can_be_main};
    dsp_channel_send(w->session.channel, DSP_FRAME(JOB_REQUEST, job_request, &request), NULL);
}

static void on_closed(void *worker, const struct dsp_error *why)
{
    dsp_session_on_closed(&((struct dsp_worker *)worker)->session, why);
}

const struct dsp_channel_events dsp_worker_channel_events = {on_authenticated, on_frame, .closed = on_closed};
