/* The connection to a head: finding one, frames from it, and losing it. */
#include <sys/eventfd.h>

#include "proto/loop.h"
#include "worker/lib/worker.h"

#define FAREWELL_GRACE_MS 1000

/* Losing it. */

void dsp_session_close(struct dsp_worker *w, const struct dsp_error *why)
{
    w->lost = *why;
    if (w->channel)
        dsp_channel_close(w->channel, why);
    w->channel = NULL;
    dsp_exchange_hang_up(w);
    uv_timer_stop(&w->timer);
    eventfd_write(w->wake_fd, 1);
}

static void on_closed(void *worker, const struct dsp_error *why)
{
    struct dsp_worker *w = worker;
    struct dsp_error err = *why;
    if (why->code != DSP_DONE && why->code != DSP_ERR_TRAINING && why->code != DSP_RELEASED)
        dsp_error_prefix(&err, "the head at %s", w->head.text);
    w->channel = NULL;
    if (dsp_is_transient(why->code) && w->draining)
        dsp_worker_end(w, &(struct dsp_error){DSP_RELEASED, "it was leaving when the head went"});
    else if (dsp_is_transient(why->code))
        dsp_session_close(w, &err);
    else
        dsp_worker_turn_back(w, &err);
}

static void on_no_farewell(uv_timer_t *timer)
{
    struct dsp_worker *w = timer->data;
    dsp_session_close(w, &w->link_error);
}

/* A shard breaks its link when the head dismisses us, and the reason is still on the way. Otherwise we must
 * not look as if we had crashed on a sample. */
static void on_link_broken(void *route, const struct dsp_error *why)
{
    struct dsp_route *r = route;
    struct dsp_worker *w = r->worker;
    dsp_error_set(&w->link_error, DSP_RELEASED, "it lost shard %td: %s", r - w->routes, why->text);
    uv_timer_start(&w->timer, on_no_farewell, FAREWELL_GRACE_MS, 0);
}

/* Frames. */

void dsp_worker_send(struct dsp_worker *w, const Dsp__Frame *frame, uint64_t step)
{
    struct dsp_stamp stamp = w->identity;
    stamp.step = step;
    if (w->channel)
        dsp_channel_send(w->channel, frame, &stamp);
}

static void on_opened(void *worker)
{
    struct dsp_worker *w = worker;
    Dsp__JobRequest enquiry = DSP__JOB_REQUEST__INIT;
    enquiry.ucx = (char *)dsp_ucx_signature();
    enquiry.machine = w->machine.id;
    enquiry.former_credential = w->identity.credential;
    enquiry.can_be_main = w->watch.offered;
    dsp_channel_send(w->channel, DSP_FRAME(JOB_REQUEST, job_request, &enquiry), NULL);
}

/* The caller has built its model from the first head's config, so a later head's only sets the pace. */
static void take_job(struct dsp_worker *w, const Dsp__Job *message)
{
    w->greeted = true;
    w->reconnect_s = message->reconnect_s;
    w->may_share = message->share;
    w->index = message->index;
    w->committed = message->step;
    w->updates = message->updates;
    dsp_channel_keep_alive(w->channel, message->silence_s);
    if (w->job_message)
        return;
    const Dsp__Job *job = w->job_message = dsp_message_copy(message);
    w->job = (struct dsp_job){
        .config = job->config,
        .places = job->places,
        .directory = dsp_format("%.*s", (int)job->directory.len,
                                job->directory.len ? (char *)job->directory.data : ""),
        .seed = job->seed,
        .max_tokens = job->max_tokens,
        .micro_batch = job->micro_batch,
        .reproducible = job->reproducible,
    };
}

static enum dsp_status take_welcome(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    w->welcome = dsp_message_copy(frame->join_reply);
    w->identity = dsp_frame_stamp(frame);
    if (!w->welcome->send_parameters)
        DSP_TRY(dsp_state_match(w, err));
    dsp_state_take(w);
    return dsp_exchange_open(w, on_link_broken, err);
}

static void on_frame(void *worker, const Dsp__Frame *frame)
{
    struct dsp_worker *w = worker;
    struct dsp_error err;
    enum dsp_status status = DSP_OK;
    if (dsp_steering_frame(w, frame))
        return;
    if (frame->body_case == DSP__FRAME__BODY_USER_STATE)
        status = dsp_user_states_receive(&w->state.arriving, frame->user_state, "", &err);
    else if (w->welcome)
        status = dsp_steps_frame(w, frame, &err);
    else if (frame->body_case == DSP__FRAME__BODY_JOIN_REPLY && w->transport)
        status = take_welcome(w, frame, &err);
    else if (frame->body_case == DSP__FRAME__BODY_JOB && !w->greeted)
        take_job(w, frame->job);
    else
        status = dsp_fail(&err, DSP_ERR_PROTOCOL, "the head sent a frame of kind %d out of turn",
                          frame->body_case);
    if (status != DSP_OK)
        dsp_worker_end(w, &err);
}

/* Finding it. */

static void on_alarm(DSP_UNUSED uv_timer_t *timer)
{
}

static bool time_is_up(void *worker)
{
    struct dsp_worker *w = worker;
    return !uv_is_active((uv_handle_t *)&w->timer);
}

static bool try_is_over(void *worker)
{
    struct dsp_worker *w = worker;
    return w->greeted || time_is_up(w);
}

static void wait_at_most(struct dsp_worker *w, double seconds, bool (*is_over)(void *worker))
{
    uv_update_time(&w->pump.loop);
    uv_timer_start(&w->timer, on_alarm, dsp_milliseconds(seconds), 0);
    dsp_pump_wait(&w->pump, is_over, w);
    uv_timer_stop(&w->timer);
}

static enum dsp_status try_head(struct dsp_worker *w, const struct dsp_search *search, struct dsp_error *err)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, on_closed};
    union dsp_address address;
    struct dsp_key key;
    DSP_TRY(dsp_search_locate(search, &address, &key, err));
    w->head = dsp_address_text(&address);
    w->greeted = false;
    dsp_steering_forget(w);
    w->channel = dsp_channel_connect(&w->pump.loop, &address, &key, &events, w);
    wait_at_most(w, DSP_MAX(search->start_s + search->timeout_s - dsp_now_s(), 1), try_is_over);
    if (w->channel && !w->greeted) {
        dsp_error_set(err, DSP_ERR_TIMEOUT, "the head at %s does not answer", w->head.text);
        dsp_session_close(w, err);
    }
    if (w->channel)
        return DSP_OK;
    *err = w->lost;
    return dsp_error_code(err);
}

enum dsp_status dsp_session_open(struct dsp_worker *w, double timeout_s, struct dsp_error *err)
{
    struct dsp_search search = {&w->locator, timeout_s, w->stage == DSP_WORKER_JOINED,
                                .start_s = dsp_now_s()};
    for (;;) {
        DSP_TRY(dsp_worker_outcome(w, err));
        struct dsp_error why;
        if (try_head(w, &search, &why) == DSP_OK)
            return DSP_OK;
        if (!dsp_search_retry(&search, &why)) {
            dsp_worker_turn_back(w, &why);
            return dsp_worker_outcome(w, err);
        }
        if (why.text[0])
            dsp_worker_log(w, why.text);
        wait_at_most(w, search.pause_s, time_is_up);
    }
}
