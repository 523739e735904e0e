#include "worker/lib/step.h"

#include <sys/eventfd.h>

#include "common/random.h"
#include "worker/lib/join.h"

/* Waiting for a micro-batch. */

/* What the caller is to get next, and the parameters that it needs for that. */
struct next {
    enum { NOTHING_YET, LEASE, RECORD, EPOCH_END, FINISH } what;
    uint64_t version; /* DSP_NO_VERSION if it needs none. */
};

static struct next what_is_next(const struct dsp_worker *w)
{
    const struct dsp_leased_batch *first = dsp_leases_first(&w->leases);
    const struct dsp_flow *flow = &w->flow;
    uint64_t committed = w->committed.step;
    if (!dsp_session_has_joined(&w->session))
        return (struct next){NOTHING_YET, DSP_NO_VERSION};
    if (flow->record_due || flow->count > 0)
        return (struct next){flow->record_due ? NOTHING_YET : RECORD, committed};
    if (w->session.state == DSP_SESSION_FINISHING)
        return (struct next){FINISH, committed};

    /* A lease of the next step arrives before the commit of this one, which an epoch limit may be keeping
     * back. */
    bool at_limit = flow->epoch_limit > 0 && flow->epoch >= flow->epoch_limit;
    if (first && !(at_limit && first->step - 1 > committed))
        return (struct next){committed == first->step - 1 && !dsp_sum_needs_clearing(&w->sum) ? LEASE
                                                                                              : NOTHING_YET,
                             first->step - 1};
    if (at_limit)
        return (struct next){EPOCH_END, committed};
    bool pushed = w->sum.state == DSP_SUM_PUSHED || w->sum.state == DSP_SUM_COMMITTED;
    return (struct next){NOTHING_YET, pushed ? w->sum.step : DSP_NO_VERSION};
}

static bool is_ready(const struct dsp_worker *w, struct next next)
{
    return next.what != NOTHING_YET && dsp_exchange_has(&w->exchange, next.version, next.what == FINISH);
}

/* This is where the broadcast begins. A worker that has pushed pulls the next version before it exists, which
 * lets a shard write the parameters in the pass that computes them. */
static bool pull_and_check(void *worker)
{
    struct dsp_worker *w = worker;
    struct next next = what_is_next(w);
    if (next.version != DSP_NO_VERSION)
        dsp_exchange_pull(&w->exchange, next.version, next.what == FINISH);
    return is_ready(w, next) || dsp_sum_needs_clearing(&w->sum) || !w->session.channel;
}

struct dsp_batch dsp_step_describe(const struct dsp_worker *w, const struct dsp_leased_batch *leased)
{
    const Dsp__Lease *lease = leased->lease;
    return (struct dsp_batch){
        .size = sizeof(struct dsp_batch),
        .step = leased->step - (lease->kind == DSP_BATCH_VALIDATION),
        .samples = lease->samples,
        .sample_count = lease->n_samples,
        .kind = (enum dsp_batch_kind)lease->kind,
        .max_length = lease->max_length,
        .loss_scale = w->committed.loss_scale,
        .update = w->committed.updates + 1,
        .seed = lease->n_samples
                    ? dsp_random_fork(dsp_random_fork(w->job.seed, leased->step), lease->samples[0])
                    : 0,
    };
}

static enum dsp_status deliver(struct dsp_worker *w, struct next next, struct dsp_batch *batch,
                               struct dsp_error *err)
{
    if (next.what == FINISH) {
        dsp_local_states_take_arrived(&w->states);
        dsp_session_end(&w->session, &(struct dsp_error){DSP_DONE, "the job has ended"});
        return dsp_session_outcome(&w->session, err);
    }
    if (next.what == LEASE) {
        dsp_leases_begin(&w->leases);
        w->idle_sessions = 0;
        if (w->leases.running.lease->has_suspects)
            dsp_session_send(&w->session, DSP_EMPTY_FRAME(SUSPECTS_BEGUN, suspects_begun),
                             w->leases.running.step);
        if (w->leases.running.lease->kind == DSP_BATCH_CLAIMED)
            dsp_own_stream_on_lease(&w->stream);
        *batch = dsp_step_describe(w, &w->leases.running);
        return DSP_OK;
    }
    dsp_local_states_take_handover(&w->states);
    *batch = (struct dsp_batch){sizeof *batch, w->committed.step, .kind = DSP_BATCH_EPOCH_END};
    if (next.what == RECORD) {
        dsp_flow_deliver_record(&w->flow);
        *batch = (struct dsp_batch){sizeof *batch, w->flow.delivered.step, .kind = DSP_BATCH_RECORD,
                                    .record = w->flow.delivered.text};
    }
    return DSP_OK;
}

enum dsp_status dsp_step_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->session.took_part || w->leases.running.lease)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_next() comes after joining, or after reporting the last batch");
    if (w->stream.state == DSP_STREAM_READING)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "with a stream, dsp_worker_next() comes after a claim or the stream's end");

    dsp_flow_acknowledge(&w->flow);
    while (!is_ready(w, what_is_next(w))) {
        if (!pull_and_check(w))
            dsp_progress_wait(&w->progress, pull_and_check, w, INFINITY);
        else if (!w->session.channel)
            DSP_TRY(dsp_join_again(w, err));
        else
            dsp_sum_clear(&w->sum);
    }
    struct next next = what_is_next(w);
    if (w->states.dropped && next.what != FINISH && dsp_local_states_take_after_drop(&w->states))
        return dsp_fail(err, DSP_RESTORED, "the head has dropped the worker's sum; load its state");
    return deliver(w, next, batch, err);
}

bool dsp_step_is_ready(const struct dsp_worker *w)
{
    struct next next = what_is_next(w);
    return !w->leases.running.lease && w->sum.step == w->committed.step + 1 && next.what == LEASE &&
           is_ready(w, next);
}

/* Reporting on it. */

static void finish_lease(struct dsp_worker *w)
{
    uv_timer_stop(&w->stream.expiry);
    dsp_leases_finish(&w->leases);
}

enum dsp_status dsp_step_report(struct dsp_worker *w, const struct dsp_result *result, struct dsp_error *err)
{
    const struct dsp_leased_batch *running = &w->leases.running;
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!running->lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_report() comes once after each dsp_worker_next()");
    if (!(isfinite(result->weight) && result->weight >= 0))
        return dsp_fail(err, DSP_ERR_INPUT, "a batch's weight is a count of 0 or more, not %g",
                        result->weight);

    Dsp__TransferTimes transfers = dsp_exchange_times(&w->exchange);
    Dsp__Report report = {DSP_MESSAGE(report),
                          .transfers = &transfers,
                          .lease = running->lease->id,
                          .weight = result->weight,
                          .loss_sum = result->loss_sum,
                          .seconds = dsp_now_s() - w->leases.running_since_s,
                          .used = (ProtobufCBinaryData){result->used ? w->declaration.layout.tensor_count : 0,
                                                        (uint8_t *)result->used},
                          .correct = result->correct,
                          .tokens = result->tokens,
                          .samples = result->samples,
                          .rates = (double *)result->rates,
                          .momenta = (double *)result->momenta,
                          .n_rates = result->rates ? w->declaration.manifest->n_groups : 0};
    if (result->group_options)
        report.group_options = (char *)result->group_options;
    report.n_momenta = result->momenta ? report.n_rates : 0;
    dsp_session_send(&w->session, DSP_FRAME(REPORT, report, &report), running->step);
    w->stream.guess.samples = result->samples;
    w->stream.guess.tokens = result->tokens ? result->tokens : result->samples;

    if (running->lease->kind != DSP_BATCH_VALIDATION)
        dsp_sum_on_micro_batch(&w->sum, running->step, result->weight);
    finish_lease(w);
    dsp_sum_push_if_due(&w->sum);
    return DSP_OK;
}

/* The worker leaves and joins again with lower caps, which returns its leases and voids any push. It leaves
 * as if it had crashed only for a lone sample, so that the head counts that against the sample. */
enum dsp_status dsp_step_out_of_memory(struct dsp_worker *w, struct dsp_error *err)
{
    const Dsp__Lease *lease = w->leases.running.lease;
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!lease)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_out_of_memory() comes in place of dsp_worker_report()");
    if (lease->n_samples > 1)
        dsp_declaration_shrink_caps(&w->declaration, lease, w->job.max_tokens);
    dsp_session_close(&w->session,
                      lease->n_samples == 1
                          ? &(struct dsp_error){DSP_ERR_MEMORY, "it ran out of memory on one sample"}
                          : &(struct dsp_error){DSP_RELEASED, "it ran out of memory"});
    finish_lease(w);
    return DSP_OK;
}

enum dsp_status dsp_step_drop_sum(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->leases.running.lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_drop_sum() comes in place of dsp_worker_report()");
    dsp_session_close(&w->session,
                      &(struct dsp_error){DSP_RELEASED, "a micro-batch failed halfway, and spoilt its sum"});
    finish_lease(w);
    return DSP_OK;
}

/* Between micro-batches. */

static bool pull_committed(void *worker)
{
    struct dsp_worker *w = worker;
    if (w->session.channel)
        dsp_exchange_pull(&w->exchange, w->committed.step, false);
    return !w->session.channel || dsp_exchange_has(&w->exchange, w->committed.step, false);
}

/* The reply to the ping shows that the head has the hold, and it comes after every commit that the head made
 * before. */
enum dsp_status dsp_step_hold(struct dsp_worker *w, bool hold, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    w->flow.hold = hold;
    dsp_flow_send(&w->flow);
    if (!hold)
        return dsp_session_outcome(s, err);
    DSP_TRY(dsp_session_request(s, "{\"cmd\":\"ping\"}", err));
    if (!s->took_part || w->leases.running.lease)
        return DSP_OK;
    dsp_progress_wait(&w->progress, pull_committed, w, INFINITY);
    if (dsp_exchange_has(&w->exchange, w->committed.step, false))
        return DSP_OK;
    DSP_TRY(dsp_join_leave_shards(w, err));
    return dsp_fail(err, DSP_UNANSWERED, "%s", s->why.text);
}

enum dsp_status dsp_step_attend(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (w->stream.state != DSP_STREAM_READING || w->leases.running.lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_attend() is for a worker that is reading its stream");
    while (!w->session.channel)
        DSP_TRY(dsp_join_again(w, err));
    if (w->session.state == DSP_SESSION_FINISHING || w->session.draining)
        return dsp_fail(err, DSP_DONE, "the job wants no more of this stream");
    eventfd_read(w->session.wake_fd, &(eventfd_t){0});
    return DSP_OK;
}
