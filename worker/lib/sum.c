#include "worker/lib/sum.h"

#include "common/fsm.h"
#include "dsparam.h"
#include "worker/lib/push.h"

#define TO(state) DSP_TO(DSP_SUM_##state)

/* After a void attempt, a sum that was pushed may get more micro-batches, and is pushed again. */
static const struct dsp_fsm_state states[] = {
    [DSP_SUM_EMPTY] = {"empty", TO(EMPTY) | TO(LOCAL) | TO(ACCUMULATING) | TO(DROPPED)},
    [DSP_SUM_LOCAL] = {"local", TO(LOCAL) | TO(ACCUMULATING) | TO(DROPPED)},
    [DSP_SUM_ACCUMULATING] = {"accumulating", TO(LOCAL) | TO(ACCUMULATING) | TO(PUSHED) | TO(DROPPED)},
    [DSP_SUM_PUSHED] = {"pushed", TO(COMMITTED) | TO(LOCAL) | TO(ACCUMULATING) | TO(PUSHED) | TO(DROPPED)},
    [DSP_SUM_COMMITTED] = {"committed", TO(EMPTY) | TO(DROPPED)},
    [DSP_SUM_DROPPED] = {"dropped", TO(EMPTY) | TO(DROPPED)},
};

/* In a reproducible job the buffer holds one micro-batch at a time, which is moved into the bins here. */
void dsp_sum_on_micro_batch(struct dsp_sum *s, uint64_t step, double weight, bool is_local)
{
    struct dsp_vectors *v = s->exchange->vectors;
    DSP_ASSERT(s->state == DSP_SUM_EMPTY || s->step == step);
    if (v->bins)
        dsp_vectors_fold_gradient(v, s->state != DSP_SUM_EMPTY);
    DSP_FSM_MOVE(states, s->state, is_local ? DSP_SUM_LOCAL : DSP_SUM_ACCUMULATING);
    s->step = step;
    s->weight += weight;
    s->early.step = 0;
    dsp_local_states_on_report(s->states);
}

void dsp_sum_on_change(struct dsp_sum *s)
{
    DSP_FSM_MOVE(states, s->state, DSP_SUM_ACCUMULATING);
    dsp_sum_push_if_due(s);
}

/* A push has a part for each shard, and one for the head: the user state, and then the word that it is
 * complete. The pull of the next version follows in step.c, once the caller waits for its next batch. */
void dsp_sum_push_if_due(struct dsp_sum *s)
{
    struct dsp_session *session = s->exchange->session;
    const struct dsp_leased_batch *first = dsp_leases_first(s->leases);
    bool has_work =
        s->state == DSP_SUM_LOCAL || s->leases->running.lease || (first && first->step == s->step);
    if (s->requested.step == 0 || s->requested.step != s->step || has_work || dsp_sum_needs_clearing(s) ||
        !session->channel)
        return;
    dsp_exchange_push_gradient(s->exchange, s->requested, s->weight, 0);
    if (!session->channel) /* The GPU has failed. */
        return;
    dsp_local_states_send_changed(s->states, s->requested, s->buffers_requested);
    dsp_channel_send(session->channel, DSP_FRAME(PUSH_SENT, push_sent, &s->metrics), &s->requested);
    DSP_FSM_MOVE(states, s->state, DSP_SUM_PUSHED);
    s->requested.step = 0;
}

/* The head requests a push only after it has sent all the step's leases, and commits only after the report.
 * So an early push is of the whole share, unless its attempt is void or it is retracted in time. */
bool dsp_sum_push_early(struct dsp_sum *s, size_t ready_from, double weight)
{
    struct dsp_exchange *x = s->exchange;
    const struct dsp_leased_batch *running = &s->leases->running, *first = dsp_leases_first(s->leases);
    if (!running->lease || running->lease->kind == DSP_BATCH_VALIDATION ||
        (first && first->step == running->step) || !x->session->channel || x->vectors->bins ||
        !dsp_exchange_uses_network(x) || !(isfinite(weight) && weight >= 0))
        return false;
    if (s->requested.step == running->step && ready_from < x->vectors->region.shape.count) {
        s->early = s->requested;
        dsp_exchange_push_gradient(x, s->early, s->weight + weight, ready_from);
    }
    return true;
}

void dsp_sum_retract_push(struct dsp_sum *s)
{
    struct dsp_session *session = s->exchange->session;
    if (s->early.step == 0)
        return;
    if (session->channel)
        dsp_channel_send(session->channel, DSP_EMPTY_FRAME(PUSH_RETRACTED, push_retracted), &s->early);
    if (s->requested.attempt == s->early.attempt)
        s->requested.step = 0;
    s->early.step = 0;
}

enum dsp_status dsp_sum_send_norm(struct dsp_sum *s, struct dsp_stamp stamp, struct dsp_error *err)
{
    struct dsp_session *session = s->exchange->session;
    if (s->state != DSP_SUM_PUSHED || s->step != stamp.step)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head asked for the norm of a sum that was not pushed");
    Dsp__Norm norm = {DSP_MESSAGE(norm), .square = dsp_vectors_squared_norm(s->exchange->vectors)};
    if (session->channel) /* The GPU may have failed. */
        dsp_channel_send(session->channel, DSP_FRAME(NORM, norm, &norm), &stamp);
    return DSP_OK;
}

enum dsp_status dsp_sum_on_commit(struct dsp_sum *s, uint64_t step, struct dsp_error *err)
{
    if (s->state == DSP_SUM_EMPTY || dsp_sum_needs_clearing(s))
        return DSP_OK;
    if (s->state != DSP_SUM_PUSHED || s->step > step || s->leases->running.lease)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head committed a step without this worker's sum");
    DSP_FSM_MOVE(states, s->state, DSP_SUM_COMMITTED);
    return DSP_OK;
}

void dsp_sum_drop(struct dsp_sum *s)
{
    DSP_FSM_MOVE(states, s->state, DSP_SUM_DROPPED);
    s->step = s->requested.step = s->early.step = 0;
}

/* This overlaps with the shards' update, during which the worker has nothing else to do. In a reproducible
 * job the buffer is clear after every report, and the next fold overwrites the bins. */
void dsp_sum_clear(struct dsp_sum *s)
{
    struct dsp_vectors *v = s->exchange->vectors;
    bool committed = s->state == DSP_SUM_COMMITTED;
    DSP_FSM_MOVE(states, s->state, DSP_SUM_EMPTY);
    s->step = 0;
    s->weight = 0;
    dsp_metrics_clear(&s->metrics);
    if (committed)
        dsp_local_states_on_commit(s->states);
    if (!(committed && v->bins) || v->update_on_workers)
        dsp_vectors_clear_gradient(v);
}
