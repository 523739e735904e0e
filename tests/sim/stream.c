#include "tests/sim/stream.h"

#include "common/error.h"
#include "tests/sim/coverage.h"
#include "tests/sim/world/network.h"

#define TIMER_SLACK_S 0.25 /* A timer may be this late, when nothing is wrong. */

static void read_batch(struct sim_stream *s, unsigned stream, uint32_t position)
{
    sim_sleep(sim_one_in(16) ? sim_job.stream_timeout_s + sim_span_s(0.01, 2 * TIMER_SLACK_S)
                             : sim_delay_s(s->read_s));
    s->tokens = 0;
    for (s->samples = 0; s->samples < s->micro_batch; s->samples++) {
        uint32_t sample = sim_stream_sample(stream, position + s->samples);
        if (sample >= sim_job.sample_count)
            break;
        s->tokens += sim_job.lengths[sample];
    }
}

static enum dsp_status end(struct sim_stream *s, struct sim_worker *w, struct dsp_error *err)
{
    sim_trace("ends its stream");
    s->state = SIM_STREAM_ENDED;
    return dsp_worker_end_stream(w->handle, NULL, err);
}

enum dsp_status sim_stream_claim(struct sim_stream *s, struct sim_worker *w, uint32_t position,
                                 struct dsp_error *err)
{
    if (s->state != SIM_STREAM_IDLE)
        return DSP_OK;
    if (!s->guesses) {
        read_batch(s, w->number, position);
        sim_worker_check_parameters(w);
        enum dsp_status status = dsp_worker_attend(w->handle, err);
        if (status != DSP_OK && status != DSP_DONE)
            return status;
        w->session->cut_stream = status == DSP_DONE;
        if (status == DSP_DONE || s->samples == 0)
            return end(s, w, err);
    }
    s->state = SIM_STREAM_CLAIMED;
    s->claimed_s = sim_now_s();
    return s->guesses ? dsp_worker_guess(w->handle, err)
                      : dsp_worker_claim(w->handle, s->samples, s->tokens, err);
}

enum dsp_status sim_stream_take_place(struct sim_stream *s, struct sim_worker *w, uint32_t position,
                                      struct dsp_error *err)
{
    SIM_CHECK(s->state == SIM_STREAM_CLAIMED, "it has a place that it did not claim");
    s->state = SIM_STREAM_IDLE;
    w->session->claimed_s = s->claimed_s;
    w->in_batch = !s->guesses;
    if (!s->guesses)
        return DSP_OK;

    double granted_s = sim_now_s();
    read_batch(s, w->number, position);
    if (s->samples == 0) {
        sim_count(SIM_GUESS_AT_END);
        return end(s, w, err);
    }
    w->in_batch = dsp_worker_confirm(w->handle);
    double overdue_s = sim_now_s() - granted_s - sim_job.stream_timeout_s;
    SIM_CHECK(!sim_is_undisturbed() || (w->in_batch ? overdue_s < TIMER_SLACK_S : overdue_s > -TIMER_SLACK_S),
              "its place is %s after %.3f s", w->in_batch ? "still there" : "gone", sim_now_s() - granted_s);
    if (w->in_batch || sim_tcp_is_open(w->session->connection))
        sim_count(w->in_batch ? SIM_GUESS_CONFIRMED : SIM_GUESS_EXPIRED);
    return DSP_OK;
}
