#include "worker/lib/sum.h"

#include "common/fsm.h"

#define TO(state) DSP_TO(DSP_SUM_##state)

/* After a void attempt, a sum that was pushed may get more micro-batches, and is pushed again. */
static const struct dsp_fsm_state states[] = {
    [DSP_SUM_EMPTY] = {"empty", TO(EMPTY) | TO(ACCUMULATING) | TO(DROPPED)},
    [DSP_SUM_ACCUMULATING] = {"accumulating", TO(ACCUMULATING) | TO(PUSHED) | TO(DROPPED)},
    [DSP_SUM_PUSHED] = {"pushed", TO(COMMITTED) | TO(ACCUMULATING) | TO(PUSHED) | TO(DROPPED)},
    [DSP_SUM_COMMITTED] = {"committed", TO(EMPTY) | TO(DROPPED)},
    [DSP_SUM_DROPPED] = {"dropped", TO(EMPTY) | TO(DROPPED)},
};

/* In a reproducible job the buffer holds one micro-batch at a time, which is moved into the bins here. */
void dsp_sum_on_micro_batch(struct dsp_sum *s, uint64_t step, double weight)
{
    struct dsp_vectors *v = s->exchange->vectors;
    DSP_ASSERT(s->state == DSP_SUM_EMPTY || s->step == step);
    if (v->region.bins)
        dsp_vectors_fold_gradient(v, s->state != DSP_SUM_EMPTY);
    DSP_FSM_MOVE(states, s->state, DSP_SUM_ACCUMULATING);
    s->step = step;
    s->weight += weight;
    dsp_local_states_on_report(s->states);
}

/* A push has a part for each shard, and one for the head: the user state, and then the word that it is
 * complete. The pull of the next version follows in step.c, once the caller waits for its next batch. */
void dsp_sum_push_if_due(struct dsp_sum *s)
{
    struct dsp_session *session = s->exchange->session;
    const struct dsp_leased_batch *first = dsp_leases_first(s->leases);
    bool has_work = s->leases->running.lease || (first && first->step == s->step);
    if (s->requested.step == 0 || s->requested.step != s->step || has_work || dsp_sum_needs_clearing(s) ||
        !session->channel)
        return;
    dsp_exchange_push_gradient(s->exchange, s->requested, s->weight);
    if (!session->channel) /* The GPU has failed. */
        return;
    dsp_local_states_send_changed(s->states, s->requested, s->buffers_requested);
    dsp_channel_send(session->channel, DSP_FRAME(PUSH_SENT, push_sent, &s->metrics), &s->requested);
    DSP_FSM_MOVE(states, s->state, DSP_SUM_PUSHED);
    s->requested.step = 0;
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
    if (s->state != DSP_SUM_PUSHED || s->step != step || s->leases->running.lease)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head committed a step without this worker's sum");
    DSP_FSM_MOVE(states, s->state, DSP_SUM_COMMITTED);
    return DSP_OK;
}

void dsp_sum_drop(struct dsp_sum *s)
{
    DSP_FSM_MOVE(states, s->state, DSP_SUM_DROPPED);
    s->step = s->requested.step = 0;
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
    if (!(committed && v->region.bins) || v->update_on_workers)
        dsp_vectors_clear_gradient(v);
}
