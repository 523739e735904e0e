#include "worker/lib/stream.h"

#include "dsparam.h"
#include "proto/loop.h"

/* Guesses. */

static bool runs_a_guess(const struct dsp_own_stream *s)
{
    const Dsp__Lease *lease = s->leases->running.lease;
    return lease && lease->kind == DSP_BATCH_CLAIMED && s->claim && s->claim->guess;
}

/* If a push was waiting for this lease, the head voids the attempt and requests the push again. */
static void cancel_guess(struct dsp_own_stream *s)
{
    uv_timer_stop(&s->expiry);
    dsp_session_send(s->session, DSP_EMPTY_FRAME(CANCEL_GUESS, cancel_guess), s->leases->running.step);
    dsp_leases_finish(s->leases);
}

static void on_expired(uv_timer_t *timer)
{
    cancel_guess(DSP_OWNER_OF(timer, struct dsp_own_stream, expiry));
}

void dsp_own_stream_on_lease(struct dsp_own_stream *s)
{
    s->state = DSP_STREAM_READING;
    if (runs_a_guess(s))
        dsp_timer_start(&s->expiry, on_expired, s->session->job->stream_timeout_s);
}

bool dsp_own_stream_confirm(struct dsp_own_stream *s)
{
    if (runs_a_guess(s) && !s->session->channel)
        cancel_guess(s);
    uv_timer_stop(&s->expiry);
    s->leases->running_since_s = dsp_now_s();
    return s->leases->running.lease;
}

/* Claims. */

void dsp_own_stream_send_claim(struct dsp_own_stream *s)
{
    if (!s->is_muted && (s->state == DSP_STREAM_CLAIMED || s->state == DSP_STREAM_ENDED))
        dsp_session_send(s->session, DSP_FRAME(CLAIM, claim, s->claim), 0);
}

enum dsp_status dsp_own_stream_claim_or_end(struct dsp_own_stream *s, const Dsp__Claim *claim,
                                            struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(s->session, err));
    if (s->state != DSP_STREAM_READING || (claim->guess && s->leases->running.lease))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a claim or a stream's end is for a worker that joined with a stream, once it has "
                        "been given its last claim");
    bool ends = claim->samples == 0 && !claim->guess;
    if (ends && runs_a_guess(s))
        cancel_guess(s);
    dsp_message_free(s->claim);
    s->claim = dsp_message_copy(claim);
    s->state = ends ? DSP_STREAM_ENDED : DSP_STREAM_CLAIMED;
    dsp_own_stream_send_claim(s);
    return DSP_OK;
}
