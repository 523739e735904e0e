#include "server/ledger/following.h"

#define EACH_WORKER(w, l) \
    for (const struct dsp_ledger_worker *(w) = (l)->workers; (w) < (l)->workers + (l)->worker_count; (w)++)

const struct dsp_ledger_worker *dsp_following_leader(const struct dsp_ledger *l)
{
    const struct dsp_ledger_worker *leader = NULL;
    EACH_WORKER(w, l)
        if (w->follows && (w->flow.main || (!leader && l->config->update_on_workers && !w->is_guest)))
            leader = w;
    return leader;
}

bool dsp_following_all_done(const struct dsp_ledger *l)
{
    EACH_WORKER(w, l)
        if (dsp_ledger_owes_step(l, w))
            return false;
    return true;
}

bool dsp_following_all_leave(const struct dsp_ledger *l)
{
    EACH_WORKER(w, l)
        if (w->live && !w->draining && !w->is_guest)
            return false;
    return l->config->update_on_workers;
}

bool dsp_following_may_go_on(const struct dsp_ledger *l)
{
    const struct dsp_ledger_worker *leader = dsp_following_leader(l);
    return !(leader && dsp_ledger_owes_step(l, leader)) && !l->awaits_state && !dsp_following_all_leave(l);
}

bool dsp_following_is_at_rest(const struct dsp_ledger *l)
{
    return !l->applying &&
           (!l->open.begun || l->state != DSP_LEDGER_RUNNING || l->time.now_s >= l->time.stranded_s);
}

void dsp_following_begin_step(struct dsp_ledger *l)
{
    bool has_followers = false;
    EACH_WORKER(w, l)
        has_followers |= w->follows;
    if (!l->open.begun && has_followers)
        dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_BEGIN_STEP, .step = l->committed + 1});
    l->open.begun = true;
}

/* A step halts if the workers that are in it have no room for a sample, or no data. It may then be a newcomer
 * that can finish it, so the training state has to be handed over as it is. */
void dsp_following_note_halt(struct dsp_ledger *l)
{
    bool halted = l->config->update_on_workers && l->open.begun && l->phase == DSP_PHASE_ASSIGNING;
    halted &= !dsp_following_is_held(l) || isfinite(l->time.stranded_s);
    EACH_WORKER(w, l)
        halted &= w->awaited == DSP_AWAITED_NOT || w->awaited == DSP_AWAITED_DATA;
    l->time.stranded_s =
        halted ? fmin(l->time.stranded_s, l->time.now_s + l->config->stream_timeout_s) : INFINITY;
}

/* Draining. */

static bool is_in_step(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return l->open.begun && dsp_ledger_has_share(l, w);
}

/* The last workers keep the only copies of the training state until it is saved. */
static bool is_indispensable(const struct dsp_ledger *l)
{
    return dsp_following_all_leave(l) && !l->state_saved;
}

bool dsp_following_may_release(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    bool may_be_source = l->config->update_on_workers && l->awaits_checkpoint;
    return !dsp_ledger_owes_step(l, w) && !(is_in_step(l, w) && !l->paused) && !is_indispensable(l) &&
           !may_be_source;
}

bool dsp_following_may_assign(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return !w->follows || !w->draining || is_in_step(l, w) || (l->open.begun && is_indispensable(l));
}

/* Falling behind. */

/* Whether the others could go on, or have nothing left to do. */
static bool others_wait(const struct dsp_ledger *l)
{
    const struct dsp_ledger_worker *leader = dsp_following_leader(l);
    bool has_claim = !l->config->streamed || l->open.begun;
    EACH_WORKER(w, l) {
        if (l->open.begun && dsp_ledger_leases_in(w, l->open.plan.step) > 0)
            return false;
        has_claim |= w->stream.claim.samples > 0 && !dsp_ledger_owes_step(l, w);
    }
    return has_claim && (l->open.begun ? l->open.sealed : !(leader && dsp_ledger_owes_step(l, leader)));
}

static bool is_only_reading(const struct dsp_ledger *l)
{
    EACH_WORKER(w, l)
        if (w->live && (w->stream.claim.samples > 0 || w->stream.ended || dsp_ledger_has_share(l, w)))
            return false;
    return l->config->streamed;
}

enum dsp_awaited dsp_following_awaited(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    if (is_only_reading(l))
        return DSP_AWAITED_DATA;
    bool is_dispensable = w != dsp_following_leader(l) && (l->config->streamed || w->cost.delay_s > 0);
    return is_dispensable && others_wait(l) ? DSP_AWAITED_LAGGARD : DSP_AWAITED_STEP;
}

/* A worker that is too slow for a share may delay the job by as much as its trials may. */
double dsp_following_patience_s(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return l->config->streamed ? l->config->stream_timeout_s : fmax(w->cost.lag_credit_s, 0);
}

void dsp_following_on_done(struct dsp_ledger *l, struct dsp_ledger_worker *w, uint64_t step)
{
    if (step != l->committed)
        return;
    if (w->awaited == DSP_AWAITED_LAGGARD)
        w->cost.lag_credit_s -= l->time.now_s - w->since_s;
    w->done_step = step;
    w->since_s = l->time.now_s;
}
