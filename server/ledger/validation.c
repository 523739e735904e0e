/* Validation samples are leased like any others, beside the leases of the step that follows, since both need
 * the same parameters. So every worker helps by its speed, and each sample is scored once, whichever workers
 * die. */
#include "server/ledger/validation.h"

#include "server/ledger/blame.h"
#include "server/ledger/rank.h"

#define BLOCK (1 << 15) /* Samples that become pending at a time. */

static void begin_set(struct dsp_ledger *l, size_t set)
{
    struct dsp_validation *v = &l->validation;
    v->active = set < l->setup.set_count;
    v->score = (struct dsp_score){.step = l->committed, .set = set};
    v->next = set == 0 ? 0 : v->end;
    v->end = v->next + (v->active ? l->setup.set_sizes[set] : 0);
}

void dsp_validation_begin(struct dsp_ledger *l)
{
    if (l->config->eval_every > 0 && l->validation.score.step != l->committed)
        begin_set(l, 0);
}

void dsp_validation_begin_if_due(struct dsp_ledger *l)
{
    if (l->config->eval_every > 0 && l->committed % (uint64_t)l->config->eval_every == 0)
        dsp_validation_begin(l);
}

static void refill(struct dsp_ledger *l)
{
    struct dsp_validation *v = &l->validation;
    struct dsp_samples block = {0};
    for (; v->next < v->end && block.count < BLOCK; v->next++) {
        struct dsp_sample sample = {v->next, .length = l->setup.lengths[l->setup.sample_count + v->next]};
        if (!l->config->skip_oversize || sample.length <= l->max_token_cap)
            dsp_samples_append(&block, &sample, 1);
        else
            v->score.oversize++;
    }
    dsp_pending_add(&v->pending, block.items, block.count);
    dsp_samples_free(&block);
    dsp_ledger_check_oversize(l, &v->pending, "validation sample");
}

bool dsp_validation_is_running(const struct dsp_ledger *l)
{
    for (size_t n = 0; n < l->worker_count; n++)
        if (l->workers[n].validation.id != 0)
            return true;
    return false;
}

static const struct dsp_plan *latest_plan(const struct dsp_ledger *l)
{
    return l->open.plan.step > 0 ? &l->open.plan : &l->commit.plan;
}

/* A worker at its epoch limit may be busy for as long as it likes. So may one with a stream, on its data,
 * unless it has a claim or has ended. */
static bool is_free(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return w->live && w->validation.id == 0 && dsp_ledger_may_enter(w, latest_plan(l)) &&
           (!l->config->streamed || w->stream.ended || w->stream.claim.samples > 0);
}

/* A worker that has run nothing yet is to prove itself on the open step first, if that has work for it. A
 * round has none until the validation is over. */
static bool has_yet_to_prove_itself(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    bool will_get_lease = l->config->streamed ? w->stream.claim.samples > 0 && !l->open.sealed
                                              : dsp_step_unassigned(&l->open) > 0;
    return !w->health.proven && l->open.plan.step > 0 && l->config->local.steps == 0 &&
           (will_get_lease || dsp_ledger_leases_in(w, l->open.plan.step) > 0);
}

/* A stream's worker cannot leave the suspects to a healthier one, which may never be free. */
static struct dsp_samples cut_share(struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    struct dsp_validation *v = &l->validation;
    struct dsp_samples *list = v->pending.count > 0 ? &v->pending : &v->suspects;
    double share = fmax((double)list->tokens / (double)l->live_count, list->longest);
    if (list == &v->pending && dsp_rank_may_take(l, w, latest_plan(l), list))
        return dsp_pending_cut(list, dsp_ledger_caps_in(w, l->committed + 1), share);
    if (list == &v->suspects && !has_yet_to_prove_itself(l, w) &&
        (l->config->streamed || dsp_rank_may_take_suspects(l, w, latest_plan(l), list)))
        return dsp_blame_cut(l, w, DSP_LEASE_VALIDATION, list, share);
    return (struct dsp_samples){0};
}

void dsp_validation_assign(struct dsp_ledger *l)
{
    struct dsp_validation *v = &l->validation;
    while (v->active && v->pending.count == 0) {
        refill(l);
        if (v->pending.count + v->suspects.count > 0 || dsp_validation_is_running(l))
            break;
        dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_SCORE, .score = v->score});
        begin_set(l, v->score.set + 1);
    }

    for (uint32_t n = 0; n < l->worker_count && v->pending.count + v->suspects.count > 0; n++) {
        struct dsp_lease lease = {
            .step = l->committed + 1, .kind = DSP_LEASE_VALIDATION, .max_length = UINT32_MAX};
        if (is_free(l, &l->workers[n]))
            lease.samples = cut_share(l, &l->workers[n]);
        if (lease.samples.count > 0)
            dsp_ledger_grant(l, n, lease);
    }
}

void dsp_validation_report(struct dsp_ledger *l, struct dsp_ledger_worker *w, const struct dsp_report *report)
{
    struct dsp_score *score = &l->validation.score;
    score->samples += w->validation.samples.count;
    score->weight += report->weight;
    score->loss_sum += report->loss_sum;
    score->correct += report->correct;
    dsp_blame_clear(l, w, &w->validation);
    dsp_samples_free(&w->validation.samples);
    w->validation.id = 0;
}
