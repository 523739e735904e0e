/* A worker with a stream claims a place in the step for each micro-batch. */
#include <sys/eventfd.h>

#include "proto/loop.h"
#include "worker/lib/worker.h"

void dsp_stream_renew_claim(struct dsp_worker *w)
{
    if (w->stream == DSP_STREAM_CLAIMED || w->stream == DSP_STREAM_ENDED)
        dsp_worker_send(w, DSP_FRAME(CLAIM, claim, w->claim), w->committed + 1);
}

/* The head asks again for any push that this makes due. */
static void give_back(struct dsp_worker *w)
{
    uv_timer_stop(&w->expiry);
    dsp_worker_send(w, DSP_EMPTY_FRAME(CANCEL_GUESS, cancel_guess), w->running.step);
    dsp_message_free(w->running.lease);
    w->running.lease = NULL;
}

static void on_expired(uv_timer_t *timer)
{
    give_back(timer->data);
}

void dsp_stream_on_lease(struct dsp_worker *w)
{
    w->stream = DSP_STREAM_READING;
    uv_update_time(&w->pump.loop);
    if (w->claim && w->claim->guess)
        uv_timer_start(&w->expiry, on_expired, dsp_milliseconds(w->job_message->stream_timeout_s), 0);
}

static bool runs_a_guess(const struct dsp_worker *w)
{
    return w->running.lease && w->running.lease->kind == DSP_BATCH_CLAIMED && w->claim && w->claim->guess;
}

bool dsp_worker_confirm(struct dsp_worker *w)
{
    dsp_pump_enter(&w->pump);
    if (runs_a_guess(w) && !w->channel)
        give_back(w);
    uv_timer_stop(&w->expiry);
    w->running_since_s = dsp_now_s();
    bool held = w->running.lease;
    dsp_pump_leave(&w->pump);
    return held;
}

static enum dsp_status send_claim(struct dsp_worker *w, const Dsp__Claim *claim, struct dsp_error *err)
{
    bool ends = claim->samples == 0 && !claim->guess;
    dsp_pump_enter(&w->pump);
    enum dsp_status status = dsp_worker_outcome(w, err);
    if (status == DSP_OK && (w->stream != DSP_STREAM_READING || (claim->guess && w->running.lease)))
        status = dsp_fail(err, DSP_ERR_INPUT,
                          "a claim or a stream's end is for a worker that joined with a stream, once it has "
                          "been given its last claim");
    if (status == DSP_OK) {
        if (ends && runs_a_guess(w))
            give_back(w);
        dsp_message_free(w->claim);
        w->claim = dsp_message_copy(claim);
        w->stream = ends ? DSP_STREAM_ENDED : DSP_STREAM_CLAIMED;
        dsp_stream_renew_claim(w);
    }
    dsp_pump_leave(&w->pump);
    return status;
}

enum dsp_status dsp_worker_claim(struct dsp_worker *w, uint32_t samples, uint64_t tokens,
                                 struct dsp_error *err)
{
    if (samples == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "a micro-batch has at least one sample");
    Dsp__Claim claim = DSP__CLAIM__INIT;
    claim.samples = samples;
    claim.tokens = tokens > 0 ? tokens : samples;
    return send_claim(w, &claim, err);
}

enum dsp_status dsp_worker_guess(struct dsp_worker *w, struct dsp_error *err)
{
    Dsp__Claim claim = w->guess;
    claim.guess = true;
    return send_claim(w, &claim, err);
}

enum dsp_status dsp_worker_end_stream(struct dsp_worker *w, const char *fault, struct dsp_error *err)
{
    Dsp__Claim claim = DSP__CLAIM__INIT;
    claim.fault = (char *)fault;
    return send_claim(w, &claim, err);
}

static enum dsp_status attend(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_worker_outcome(w, err));
    if (w->stream != DSP_STREAM_READING || w->running.lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_attend() is for a worker that is reading its stream");
    while (!w->channel)
        DSP_TRY(dsp_worker_rejoin(w, err));
    if (w->finishing || w->draining)
        return dsp_fail(err, DSP_DONE, "the job wants no more of this stream");
    eventfd_read(w->wake_fd, &(eventfd_t){0});
    return DSP_OK;
}

enum dsp_status dsp_worker_attend(struct dsp_worker *w, struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    enum dsp_status status = attend(w, err);
    dsp_pump_leave(&w->pump);
    return status;
}
