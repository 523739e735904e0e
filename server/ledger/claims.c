/* Leases for streams. A worker claims a place in the step for a micro-batch that it has already read. The
 * ledger therefore knows the size, and a worker that is blocked on its data has nothing that others need. A
 * worker whose caller reads the batch later claims a guess instead, and cancels the guess if no batch comes.
 */
#include "server/ledger/claims.h"

#include "server/ledger/following.h"

static bool by_micro_steps(const struct dsp_ledger *l)
{
    return l->config->boundary == DSP_BOUNDARY_MICRO_STEPS;
}

static bool has_micro_steps_left(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return !by_micro_steps(l) || w->granted[l->open.plan.step % 2] < l->open.plan.quota;
}

static bool may_add(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return w->live && !w->stream.ended && !w->stream.absent && has_micro_steps_left(l, w);
}

static uint64_t progress_of(const struct dsp_ledger *l, struct dsp_amount amount)
{
    return l->config->boundary == DSP_BOUNDARY_TOKENS ? amount.tokens : amount.samples;
}

/* All that has been granted in the open step, and not lost. */
static uint64_t granted_progress(const struct dsp_ledger *l)
{
    uint64_t sum = 0;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        sum += progress_of(l, w->share.amount);
        for (size_t i = 0; i < w->lease_count; i++)
            sum += progress_of(l, w->leases[i].amount);
    }
    return sum;
}

static struct dsp_ledger_worker *oldest_claim(const struct dsp_ledger *l)
{
    struct dsp_ledger_worker *oldest = NULL;
    for (struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++)
        if (w->stream.claim.samples > 0 && has_micro_steps_left(l, w) && w->lease_count < DSP_LEASE_DEPTH &&
            dsp_following_may_assign(l, w) &&
            (!oldest || w->stream.claim_number < oldest->stream.claim_number))
            oldest = w;
    return oldest;
}

/* Returns how far that takes the step. */
static uint64_t grant(struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    const struct dsp_plan *plan = &l->open.plan;
    struct dsp_amount amount = w->stream.claim;
    /* Until some batch has been seen, one might fill the step. */
    if (w->stream.unsized && !by_micro_steps(l))
        amount = l->last_claim.samples ? l->last_claim : (struct dsp_amount){plan->quota, plan->quota};
    amount.tokens = DSP_MAX(1, DSP_MIN(amount.tokens, amount.samples * plan->max_length));
    w->stream.claim = (struct dsp_amount){0};
    w->granted[plan->step % 2]++;
    struct dsp_lease lease = {
        .step = plan->step, .kind = DSP_LEASE_CLAIM, .amount = amount, .max_length = plan->max_length};
    dsp_ledger_grant(l, (uint32_t)(w - l->workers), lease);
    return progress_of(l, amount);
}

void dsp_claims_grant(struct dsp_ledger *l)
{
    if (l->open.sealed || !l->open.begun)
        return;
    uint64_t progress = granted_progress(l),
             quota = by_micro_steps(l) ? UINT64_MAX : (uint64_t)l->open.plan.quota;
    for (struct dsp_ledger_worker *w; progress < quota && (w = oldest_claim(l));)
        progress += grant(l, w);

    /* What a curriculum leaves of a claim is known only from its report. */
    bool may_shrink = l->config->boundary == DSP_BOUNDARY_TOKENS && l->open.plan.max_length != UINT32_MAX;
    bool more_may_come = false, exact = true;
    for (size_t n = 0; n < l->worker_count; n++) {
        more_may_come |= may_add(l, &l->workers[n]);
        exact &= !(may_shrink || l->workers[n].stream.guesses) || l->workers[n].lease_count == 0;
    }
    l->open.sealed = (progress >= quota && exact) || (progress > 0 && !more_may_come);
}

bool dsp_claims_are_waiting(const struct dsp_ledger *l)
{
    return oldest_claim(l);
}

void dsp_claims_cancel_guess(struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    w->lease_count--;
    w->granted[l->open.plan.step % 2]--;
    l->open.sealed = false;
    if (l->phase >= DSP_PHASE_PUSHING)
        dsp_ledger_begin_attempt(l);
}

bool dsp_claims_have_ended(const struct dsp_ledger *l)
{
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++)
        if (w->live && (!w->stream.ended || dsp_ledger_has_share(l, w)))
            return false;
    return l->live_count > 0;
}

/* Only a `micro_steps` boundary can block a claim. Under the others, whoever has data fills the step. */
bool dsp_claims_are_blocked(const struct dsp_ledger *l)
{
    for (size_t n = 0; n < l->worker_count; n++)
        if (l->workers[n].stream.claim.samples > 0 && !has_micro_steps_left(l, &l->workers[n]))
            return true;
    return false;
}

enum dsp_awaited dsp_claims_awaited(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                    bool others_wait)
{
    if (!w->live || w->stream.ended || w->stream.claim.samples > 0 || l->open.sealed ||
        !has_micro_steps_left(l, w))
        return DSP_AWAITED_NOT;
    if (w->stream.absent)
        return granted_progress(l) == 0 ? DSP_AWAITED_DATA : DSP_AWAITED_NOT;
    return others_wait ? DSP_AWAITED_CLAIM : DSP_AWAITED_DATA;
}
