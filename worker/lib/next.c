#include "worker/lib/next.h"

#include "worker/lib/pull.h"

#define NEXT(what, version) ((struct dsp_next){DSP_NEXT_##what, version})

static bool is_past_limit(const struct dsp_flow *flow, uint64_t epoch)
{
    return flow->epoch_limit > 0 && epoch >= flow->epoch_limit;
}

static struct dsp_next next_of_any(const struct dsp_worker *w)
{
    const struct dsp_leased_batch *first = dsp_leases_first(&w->leases);
    const struct dsp_flow *flow = &w->flow;
    uint64_t committed = w->committed.step;
    if (flow->record_due || flow->count > 0)
        return flow->record_due ? NEXT(NOTHING_YET, committed) : NEXT(RECORD, committed);
    if (w->session.state == DSP_SESSION_FINISHING)
        return NEXT(FINISH, committed);

    /* A lease of the next step arrives before the commit of this one, which an epoch limit may be keeping
     * back. */
    bool at_limit = is_past_limit(flow, flow->epoch);
    if (first && !(at_limit && first->step - 1 > committed))
        return committed == first->step - 1 ? NEXT(LEASE, committed) : NEXT(NOTHING_YET, first->step - 1);
    if (at_limit)
        return NEXT(EPOCH_END, committed);
    bool pushed = w->sum.state == DSP_SUM_PUSHED || w->sum.state == DSP_SUM_COMMITTED;
    return NEXT(NOTHING_YET, pushed ? w->sum.step : DSP_NO_VERSION);
}

/* Followers. */

/* The parameters that a follower needs for its own code and its micro-batches, unless it has its own. */
static uint64_t version_for(const struct dsp_worker *w, uint64_t step)
{
    return w->vectors.update_on_workers ? DSP_NO_VERSION : step;
}

static struct dsp_next next_inside_step(const struct dsp_worker *w)
{
    const struct dsp_leased_batch *first = dsp_leases_first(&w->leases);
    uint64_t step = w->follower.step + 1;
    if (w->committed.step == step)
        return w->follower.news ? NEXT(STEP_END, step) : NEXT(NOTHING_YET, step);
    if (w->window.state == DSP_WINDOW_SAVE_DUE)
        return NEXT(HANDOVER, DSP_NO_VERSION);
    if (w->flow.count > 0) /* It has become the main worker, and the commit waits for these. */
        return NEXT(RECORD, version_for(w, step - 1));
    if (w->session.state == DSP_SESSION_FINISHING)
        return NEXT(STEP_ABANDONED, DSP_NO_VERSION);
    if (!first || first->step != step)
        return NEXT(NOTHING_YET, step);
    if (dsp_declaration_outgrows_layout(&w->declaration))
        return w->layout_requested ? NEXT(NOTHING_YET, DSP_NO_VERSION) : NEXT(REQUEST_LAYOUT, DSP_NO_VERSION);
    return NEXT(LEASE, version_for(w, step - 1));
}

/* A follower begins a step only when it has a part in it, or the step is over. So if the job ends in the
 * middle of one, most callers never hear of it. */
static struct dsp_next next_between_steps(const struct dsp_worker *w)
{
    const struct dsp_follower *f = &w->follower;
    if (w->window.state == DSP_WINDOW_SAVE_DUE && w->committed.step == f->step)
        return NEXT(HANDOVER, DSP_NO_VERSION);
    if (w->window.state != DSP_WINDOW_NONE && w->window.state != DSP_WINDOW_SAVE_DUE) {
        if (is_past_limit(&w->flow,
                          w->flow.epoch)) /* The caller's code for that must not run on the new state. */
            return NEXT(EPOCH_END, DSP_NO_VERSION);
        return w->window.state == DSP_WINDOW_NEEDED     ? NEXT(REQUEST_STATE, DSP_NO_VERSION)
               : w->window.state == DSP_WINDOW_LOAD_DUE ? NEXT(HANDOVER, DSP_NO_VERSION)
                                                        : NEXT(NOTHING_YET, DSP_NO_VERSION);
    }
    if (w->committed.step > f->step) {
        bool has_any = dsp_exchange_has(&w->exchange, version_for(w, f->step), false);
        uint64_t version = has_any ? DSP_NO_VERSION : w->committed.step;
        return !f->news                                  ? NEXT(NOTHING_YET, version)
               : is_past_limit(&w->flow, f->news->epoch) ? NEXT(EPOCH_END, version)
                                                         : NEXT(STEP_BEGIN, version);
    }
    struct dsp_next next = next_of_any(w);
    next.version = version_for(w, f->step);
    if (next.what == DSP_NEXT_LEASE && dsp_leases_first(&w->leases)->lease->kind != DSP_BATCH_VALIDATION)
        next.what = f->open_step > f->step ? DSP_NEXT_STEP_BEGIN : DSP_NEXT_NOTHING_YET;
    return next;
}

/* Local steps. */

/* Whether the worker has had all its leases of the round. */
static bool is_dealt(const struct dsp_worker *w)
{
    return w->leases.count == 0 && w->sum.step > w->committed.step &&
           (w->sum.requested.step == w->sum.step || w->sum.state != DSP_SUM_LOCAL);
}

/* Whether it has no more to run in `step`. */
static bool is_past(const struct dsp_worker *w, uint64_t step)
{
    const struct dsp_leased_batch *first = dsp_leases_first(&w->leases);
    return w->committed.step >= step || is_dealt(w) ||
           (first && first->lease->local_step > 0 && dsp_rounds_step_of(&w->rounds, first->lease) > step);
}

/* A follower whose updates the library makes ends a round's last step with the job's new parameters. */
static struct dsp_next next_inside_local_step(const struct dsp_worker *w)
{
    const struct dsp_rounds *r = &w->rounds;
    uint64_t step = r->step + 1, committed = w->committed.step;
    bool awaits_commit = step == r->last_step && step > committed && !r->open.own_optimizer;
    bool has_mean = r->open.own_optimizer && r->open.verdict != DSP_LOCAL_UNDECIDED;
    if (has_mean || (is_past(w, step) && !awaits_commit))
        return NEXT(STEP_END, committed);
    struct dsp_next next = next_of_any(w);
    if (next.what == DSP_NEXT_FINISH)
        return NEXT(STEP_ABANDONED, DSP_NO_VERSION);
    return next.what == DSP_NEXT_EPOCH_END ? NEXT(NOTHING_YET, committed) : next;
}

static struct dsp_next next_between_local_steps(const struct dsp_worker *w)
{
    const struct dsp_rounds *r = &w->rounds;
    uint64_t committed = w->committed.step;
    if (r->state == DSP_ROUNDS_CLOSED && r->step <= committed)
        return NEXT(ROUND_END, committed);
    if (r->step < committed || (is_dealt(w) && r->step < r->last_step))
        return NEXT(STEP_BEGIN, committed);
    struct dsp_next next = next_of_any(w);
    if (next.what == DSP_NEXT_LEASE && dsp_leases_first(&w->leases)->lease->local_step > 0)
        next.what = DSP_NEXT_STEP_BEGIN;
    return next;
}

static struct dsp_next next_in_round(const struct dsp_worker *w)
{
    const struct dsp_rounds *r = &w->rounds;
    bool has_parameters = r->open.own_optimizer ? r->state == DSP_ROUNDS_CLOSED : r->open.number == 0;
    if (r->open.number > 0 && is_past(w, r->open.number))
        return NEXT(DECIDE_STEP, DSP_NO_VERSION);
    if (w->sum.state == DSP_SUM_LOCAL && is_dealt(w) && has_parameters)
        return NEXT(PUSH_CHANGE, DSP_NO_VERSION);
    return r->state == DSP_ROUNDS_UNFOLLOWED ? next_of_any(w)
           : r->state == DSP_ROUNDS_INSIDE   ? next_inside_local_step(w)
                                             : next_between_local_steps(w);
}

/* With the update on the workers, a shard may write the mean gradient over the sum at any time when the
 * worker has no lease. So a sum that was dropped waits for one. */
struct dsp_next dsp_next_of(const struct dsp_worker *w)
{
    enum dsp_follower_state state = w->follower.state;
    if (state == DSP_FOLLOWER_ABANDONED || w->rounds.state == DSP_ROUNDS_ABANDONED)
        return NEXT(STEP_ABANDONED, DSP_NO_VERSION);
    if (!dsp_session_has_joined(&w->session))
        return NEXT(NOTHING_YET, DSP_NO_VERSION);
    struct dsp_next next = dsp_rounds_are_on(&w->rounds)  ? next_in_round(w)
                           : state == DSP_FOLLOWER_OFF    ? next_of_any(w)
                           : state == DSP_FOLLOWER_INSIDE ? next_inside_step(w)
                                                          : next_between_steps(w);
    if (dsp_sum_needs_clearing(&w->sum) && (!w->vectors.update_on_workers || next.what == DSP_NEXT_LEASE))
        next.what = DSP_NEXT_CLEAR_SUM;
    return next;
}
