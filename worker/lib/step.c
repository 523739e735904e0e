#include "worker/lib/step.h"

#include <sys/eventfd.h>

#include "common/random.h"
#include "worker/lib/join.h"
#include "worker/lib/next.h"
#include "worker/lib/pull.h"

/* Waiting for a micro-batch. */

static bool needs_exact_values(const struct dsp_worker *w, struct dsp_next next)
{
    return next.what == DSP_NEXT_FINISH && !w->vectors.update_on_workers;
}

static bool is_ready(const struct dsp_worker *w, struct dsp_next next)
{
    return next.what >= DSP_NEXT_CLEAR_SUM ||
           (next.what != DSP_NEXT_NOTHING_YET &&
            dsp_exchange_has(&w->exchange, next.version, needs_exact_values(w, next)));
}

/* This is where the broadcast begins. A worker that has pushed pulls the next version before it exists, which
 * lets a shard write the parameters in the pass that computes them. */
static bool pull_and_check(void *worker)
{
    struct dsp_worker *w = worker;
    struct dsp_next next = dsp_next_of(w);
    if (next.version != DSP_NO_VERSION)
        dsp_exchange_pull(&w->exchange, next.version, needs_exact_values(w, next));
    return is_ready(w, next) || !w->session.channel || w->relays;
}

/* With local steps, the caller may be ahead of the last commit, or behind it. */
static uint64_t update_of(const struct dsp_worker *w, uint64_t step)
{
    uint64_t skipped = w->committed.step - w->committed.updates;
    return step > skipped ? step - skipped : 1;
}

struct dsp_batch dsp_step_describe(const struct dsp_worker *w, const struct dsp_leased_batch *leased)
{
    const Dsp__Lease *lease = leased->lease;
    bool is_local = lease->local_step > 0;
    uint64_t step = is_local ? dsp_rounds_step_of(&w->rounds, lease) : leased->step;
    return (struct dsp_batch){
        .size = sizeof(struct dsp_batch),
        .step = step - (lease->kind == DSP_BATCH_VALIDATION),
        .samples = lease->samples,
        .sample_count = lease->n_samples,
        .kind = (enum dsp_batch_kind)lease->kind,
        .max_length = lease->max_length,
        .loss_scale = is_local ? dsp_loss_scale_value(&w->rounds.open.loss_scale) : w->committed.loss_scale,
        .update = is_local ? update_of(w, step) : w->committed.updates + 1,
        .seed = lease->n_samples ? dsp_random_fork(dsp_random_fork(w->job.seed, step), lease->samples[0]) : 0,
        .layout = w->vectors.openings,
    };
}

static struct dsp_batch begin_lease(struct dsp_worker *w)
{
    dsp_leases_begin(&w->leases);
    w->idle_sessions = 0;
    if (w->leases.running.lease->has_suspects)
        dsp_session_send(&w->session, DSP_EMPTY_FRAME(SUSPECTS_BEGUN, suspects_begun),
                         w->leases.running.step);
    if (w->leases.running.lease->kind == DSP_BATCH_CLAIMED)
        dsp_own_stream_on_lease(&w->stream);
    if (w->leases.running.lease->local_step > 0)
        dsp_rounds_begin_lease(&w->rounds, w->leases.running.lease);
    return dsp_step_describe(w, &w->leases.running);
}

static void end_step(struct dsp_worker *w, struct dsp_batch *batch)
{
    dsp_follower_end(&w->follower, true);
    w->idle_sessions = 0;
    const Dsp__StepEnd *news = w->follower.ended;
    for (size_t i = 0; i < DSP_MIN(news->used.len, w->declaration.layout.tensor_count); i++)
        news->used.data[i] &= w->declaration.layout.tensors[i].count > 0; /* A report may have said "all". */
    batch->record = news->record;
    batch->used = (const bool *)news->used.data;
    batch->wants_digest = news->send_digest;
}

/* The last step of the round that a follower's next step is in. Those that it has missed count as one. */
static uint64_t last_step_of_round(const struct dsp_worker *w)
{
    const struct dsp_leased_batch *first = dsp_leases_first(&w->leases);
    if (w->rounds.step < w->committed.step)
        return w->committed.step;
    return first && first->lease->local_step > 0 ? first->lease->last_step : w->rounds.last_step;
}

static struct dsp_batch describe_local_news(struct dsp_worker *w, struct dsp_next next)
{
    struct dsp_rounds *r = &w->rounds;
    struct dsp_batch batch = {sizeof batch, r->step + 1, .kind = DSP_BATCH_STEP_END};
    switch (next.what) {
    case DSP_NEXT_STEP_BEGIN:
        dsp_rounds_begin_step(r, last_step_of_round(w));
        batch.kind = DSP_BATCH_STEP_BEGIN;
        batch.step = r->step + 1;
        break;
    case DSP_NEXT_STEP_END:
        batch.ends_round = batch.step == last_step_of_round(w);
        dsp_rounds_end_step(r, batch.ends_round, w->flow.epoch);
        batch.record = r->record;
        batch.used = r->open.own_optimizer ? r->open.used : NULL;
        break;
    case DSP_NEXT_STEP_ABANDONED:
        dsp_rounds_abandon_step(r);
        break;
    default:
        DSP_ASSERT(next.what == DSP_NEXT_ROUND_END);
        dsp_rounds_end_round(r);
        batch.kind = DSP_BATCH_ROUND_END;
        batch.step = r->step;
    }
    batch.update = update_of(w, batch.step);
    return batch;
}

static struct dsp_batch describe_news(struct dsp_worker *w, struct dsp_next next)
{
    struct dsp_follower *f = &w->follower;
    struct dsp_batch batch = {sizeof batch, f->begun_step, .kind = DSP_BATCH_STEP_END,
                              .update = f->news ? f->news->update : w->committed.updates + 1,
                              .layout = w->vectors.openings};
    dsp_local_states_take_handover(&w->states);
    if (dsp_rounds_are_on(&w->rounds) && next.what != DSP_NEXT_RECORD && next.what != DSP_NEXT_EPOCH_END)
        return describe_local_news(w, next);
    switch (next.what) {
    case DSP_NEXT_RECORD:
        dsp_flow_deliver_record(&w->flow);
        batch.kind = DSP_BATCH_RECORD;
        batch.step = w->flow.delivered.step;
        batch.record = w->flow.delivered.text;
        break;
    case DSP_NEXT_EPOCH_END:
        batch.kind = DSP_BATCH_EPOCH_END;
        batch.step = dsp_step_committed(w);
        break;
    case DSP_NEXT_STEP_BEGIN:
        dsp_follower_begin(f);
        batch.kind = DSP_BATCH_STEP_BEGIN;
        batch.step = f->begun_step;
        break;
    case DSP_NEXT_STEP_END:
        end_step(w, &batch);
        break;
    case DSP_NEXT_STEP_ABANDONED:
        dsp_follower_end(f, false);
        break;
    default:
        DSP_ASSERT(next.what == DSP_NEXT_HANDOVER);
        dsp_window_begin(&w->window);
        batch.kind = w->window.state == DSP_WINDOW_SAVING ? DSP_BATCH_SAVE : DSP_BATCH_LOAD;
        batch.step = batch.kind == DSP_BATCH_SAVE ? f->step : w->window.order->position->step;
        if (batch.kind == DSP_BATCH_LOAD)
            dsp_follower_begin_load(f);
    }
    return batch;
}

static bool needs_parameters(const struct dsp_worker *w, struct dsp_next next)
{
    return dsp_rounds_are_on(&w->rounds) && next.version != DSP_NO_VERSION && next.version != w->rounds.base;
}

/* Returns once there is something for the caller. */
static enum dsp_status await_next(struct dsp_worker *w, struct dsp_next *next, struct dsp_error *err)
{
    for (;;) {
        while (w->relays && w->session.channel)
            dsp_join_take_relays(w);
        bool has_news = pull_and_check(w);
        *next = dsp_next_of(w);
        if (!has_news) {
            double since_s = dsp_now_s();
            dsp_progress_wait(&w->progress, pull_and_check, w, INFINITY);
            w->rounds.reported_s += dsp_now_s() - since_s;
        } else if (!is_ready(w, *next)) {
            DSP_TRY(dsp_join_again(w, err));
        } else if (next->what == DSP_NEXT_CLEAR_SUM) {
            if (dsp_rounds_are_on(&w->rounds))
                dsp_rounds_forget(&w->rounds);
            dsp_sum_clear(&w->sum);
        } else if (next->what == DSP_NEXT_DECIDE_STEP) {
            dsp_rounds_decide_step(&w->rounds);
        } else if (next->what == DSP_NEXT_PUSH_CHANGE) {
            dsp_rounds_push_change(&w->rounds);
        } else if (needs_parameters(w, *next)) {
            dsp_rounds_set_out(&w->rounds, next->version);
        } else if (next->what == DSP_NEXT_REQUEST_STATE) {
            dsp_window_request(&w->window);
        } else if (next->what == DSP_NEXT_REQUEST_LAYOUT) {
            w->layout_requested = true;
            dsp_session_send(&w->session, DSP_EMPTY_FRAME(LAYOUT_REQUEST, layout_request), 0);
        } else {
            return DSP_OK;
        }
    }
}

enum dsp_status dsp_step_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->session.took_part || w->leases.running.lease || dsp_follower_owes_report(&w->follower) ||
        dsp_window_owes_report(&w->window) || dsp_rounds_owe_report(&w->rounds))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_next() comes after joining, or after reporting the last batch");
    if (w->stream.state == DSP_STREAM_READING)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "with a stream, dsp_worker_next() comes after a claim or the stream's end");

    dsp_flow_acknowledge(&w->flow);
    struct dsp_next next;
    DSP_TRY(await_next(w, &next, err));
    if (next.what == DSP_NEXT_FINISH) {
        if (dsp_rounds_are_on(&w->rounds)) /* The job may have ended in the middle of a round. */
            dsp_rounds_finish(&w->rounds, next.version);
        dsp_local_states_take_arrived(&w->states);
        dsp_session_end(&w->session, &(struct dsp_error){DSP_DONE, "the job has ended"});
        return dsp_session_outcome(&w->session, err);
    }
    if (w->states.dropped && dsp_local_states_take_after_drop(&w->states))
        return dsp_fail(err, DSP_RESTORED, "the head has dropped the worker's sum; load its state");
    *batch = next.what == DSP_NEXT_LEASE ? begin_lease(w) : describe_news(w, next);
    return dsp_session_outcome(&w->session, err);
}

bool dsp_step_is_ready(const struct dsp_worker *w)
{
    struct dsp_next next = dsp_next_of(w);
    return !w->leases.running.lease && w->sum.step == w->committed.step + 1 && next.what == DSP_NEXT_LEASE &&
           is_ready(w, next) && !needs_parameters(w, next);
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
    if (!s->took_part || w->leases.running.lease || w->follower.state != DSP_FOLLOWER_OFF ||
        w->rounds.state != DSP_ROUNDS_UNFOLLOWED)
        return DSP_OK;
    dsp_progress_wait(&w->progress, pull_committed, w, INFINITY);
    if (dsp_exchange_has(&w->exchange, w->committed.step, false)) {
        if (dsp_rounds_are_on(&w->rounds))
            dsp_rounds_set_out(&w->rounds, w->committed.step);
        return dsp_session_outcome(s, err);
    }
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
