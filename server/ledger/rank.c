/* Says which workers are fit for which samples. Workers are ranked, and samples go only to those of the
 * highest rank that can run them. So a slow or doubtful worker gets no work while there is a better one, and
 * yet no step waits while any worker could finish it. */
#include "server/ledger/rank.h"

#include "server/ledger/cost.h"

enum rank { ACCUSED, ON_PROBATION, UNPROVEN, SLOW, NEWCOMER, FIT };

typedef enum rank rank_fn(const struct dsp_ledger *l, const struct dsp_ledger_worker *w, uint64_t step);

static enum rank rank_for_any(const struct dsp_ledger *l, const struct dsp_ledger_worker *w, uint64_t step)
{
    if (w->health.accusation.kind != DSP_FOUND_NOTHING)
        return ACCUSED;
    return dsp_cost_is_too_high(w, step) && !(step == l->open.plan.step && dsp_ledger_has_share(l, w)) ? SLOW
                                                                                                       : FIT;
}

static enum rank rank_for_suspects(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                   uint64_t step)
{
    enum rank most = dsp_rank_is_on_probation(l, w) ? ON_PROBATION
                     : dsp_rank_is_known_healthy(w) ? FIT
                     : w->health.proven             ? NEWCOMER
                                                    : UNPROVEN;
    return DSP_MIN(rank_for_any(l, w, step), most);
}

/* An accused worker even waits for one that has yet to enter the epoch, since it might spoil the step. */
static bool is_among_best(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                          const struct dsp_plan *plan, uint32_t longest, rank_fn *rank_of)
{
    uint64_t step = DSP_MAX(plan->step, l->committed + 1);
    enum rank own = rank_of(l, w, step);
    for (const struct dsp_ledger_worker *o = l->workers; own < FIT && o < l->workers + l->worker_count; o++)
        if (o->live && (own == ACCUSED || dsp_ledger_may_enter(o, plan)) &&
            dsp_ledger_caps_in(o, step)->tokens >= longest && rank_of(l, o, step) > own)
            return false;
    return true;
}

bool dsp_rank_may_take(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                       const struct dsp_plan *plan, const struct dsp_samples *pending)
{
    return is_among_best(l, w, plan, pending->longest, rank_for_any);
}

bool dsp_rank_may_take_suspects(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                const struct dsp_plan *plan, const struct dsp_samples *suspects)
{
    return is_among_best(l, w, plan, suspects->longest, rank_for_suspects);
}
