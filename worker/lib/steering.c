/* What a worker may do besides computing: watch the steps, stop at epochs, hold the job, and ask the head
 * things. */
#include <stdlib.h>

#include "worker/lib/worker.h"

Dsp__FlowControl dsp_steering_pace(const struct dsp_worker *w)
{
    Dsp__FlowControl pace = DSP__FLOW_CONTROL__INIT;
    pace.acked_step = w->watch.seen;
    pace.hold = w->watch.hold;
    pace.epoch_limit = w->watch.epochs;
    return pace;
}

static void send_pace(struct dsp_worker *w)
{
    Dsp__FlowControl pace = dsp_steering_pace(w);
    dsp_worker_send(w, DSP_FRAME(FLOW_CONTROL, flow_control, &pace), 0);
}

bool dsp_steering_frame(struct dsp_worker *w, const Dsp__Frame *frame)
{
    struct dsp_worker_watch *watch = &w->watch;
    switch (frame->body_case) {
    case DSP__FRAME__BODY_MAIN:
        watch->main = true;
        dsp_state_on_elected(w);
        return true;
    case DSP__FRAME__BODY_NOT_MAIN:
        watch->main = false;
        while (watch->count > 0)
            free(watch->records[--watch->count].text);
        return true;
    case DSP__FRAME__BODY_EPOCH:
        watch->epoch = frame->epoch->number;
        if (watch->epochs > watch->epoch + 1) /* The job has rolled back. */
            watch->epochs = watch->epoch + 1;
        return true;
    case DSP__FRAME__BODY_RECORD:
        watch->records =
            dsp_reserve(watch->records, &watch->capacity, watch->count + 1, sizeof *watch->records);
        watch->records[watch->count++] =
            (struct dsp_record){dsp_frame_stamp(frame).step, dsp_strdup(frame->record->text)};
        watch->record_due = false;
        return true;
    case DSP__FRAME__BODY_REPLY:
        free(watch->reply);
        watch->reply = dsp_strdup(frame->reply->text);
        return true;
    default:
        return false;
    }
}

void dsp_steering_forget(struct dsp_worker *w)
{
    struct dsp_worker_watch *watch = &w->watch;
    while (watch->count > 0)
        free(watch->records[--watch->count].text);
    free(watch->records);
    free(watch->shown.text);
    free(watch->reply);
    *watch = (struct dsp_worker_watch){
        .offered = watch->offered, .hold = watch->hold, .epoch = watch->epoch, .epochs = watch->epochs};
}

void dsp_steering_show(struct dsp_worker *w)
{
    struct dsp_worker_watch *watch = &w->watch;
    watch->shown = watch->records[0];
    memmove(watch->records, watch->records + 1, --watch->count * sizeof *watch->records);
    dsp_state_take_bequest(w);
}

void dsp_steering_acknowledge(struct dsp_worker *w)
{
    struct dsp_worker_watch *watch = &w->watch;
    if (!watch->shown.text)
        return;
    watch->seen = watch->shown.step;
    free(watch->shown.text);
    watch->shown.text = NULL;
    send_pace(w);
}

/* The public calls. */

enum dsp_status dsp_worker_standing(struct dsp_worker *w, struct dsp_standing *standing,
                                    struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    dsp_state_take_bequest(w);
    struct dsp_standing now = {sizeof now, w->committed, w->updates, w->watch.epoch, w->index, w->watch.main};
    dsp_pump_leave(&w->pump);
    return dsp_write_sized(standing, &now, "dsp_standing", err);
}

void dsp_worker_enter_epoch(struct dsp_worker *w, uint64_t epoch)
{
    dsp_pump_enter(&w->pump);
    w->watch.epochs = epoch + 1; /* UINT64_MAX makes it 0, which is no limit. */
    send_pace(w);
    dsp_pump_leave(&w->pump);
}

static bool is_answered(void *worker)
{
    const struct dsp_worker *w = worker;
    return w->watch.reply || !w->channel;
}

static enum dsp_status ask(struct dsp_worker *w, const char *text, const char **reply, struct dsp_error *err)
{
    DSP_TRY(dsp_worker_outcome(w, err));
    Dsp__Json message = DSP__JSON__INIT;
    message.text = (char *)text;
    free(w->watch.reply);
    w->watch.reply = NULL;
    dsp_worker_send(w, DSP_FRAME(REQUEST, request, &message), 0);
    dsp_pump_wait(&w->pump, is_answered, w);
    if (!(*reply = w->watch.reply)) {
        DSP_TRY(dsp_worker_outcome(w, err));
        return dsp_fail(err, DSP_UNANSWERED, "%s", w->lost.text);
    }
    return DSP_OK;
}

enum dsp_status dsp_worker_request(struct dsp_worker *w, const char *request, const char **reply,
                                   struct dsp_error *err)
{
    if (!request || !reply || strlen(request) > DSP_FRAME_LIMIT / 2)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a request is missing or too long, or has no place for its reply");
    dsp_pump_enter(&w->pump);
    enum dsp_status status = ask(w, request, reply, err);
    dsp_pump_leave(&w->pump);
    return status;
}

static bool has_committed_version(void *worker)
{
    struct dsp_worker *w = worker;
    return !w->channel || dsp_exchange_fetch(w, w->committed, false);
}

/* The answer to any request shows that the head has heard, and comes after every commit that it had made. */
static enum dsp_status await_hold(struct dsp_worker *w, struct dsp_error *err)
{
    const char *reply;
    DSP_TRY(ask(w, "{\"cmd\":\"status\"}", &reply, err));
    if (w->stage == DSP_WORKER_JOINED && !w->running.lease)
        dsp_pump_wait(&w->pump, has_committed_version, w);
    return DSP_OK;
}

enum dsp_status dsp_worker_hold(struct dsp_worker *w, bool hold, struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    w->watch.hold = hold;
    send_pace(w);
    enum dsp_status status = hold ? await_hold(w, err) : dsp_worker_outcome(w, err);
    dsp_pump_leave(&w->pump);
    return status;
}
