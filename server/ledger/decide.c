/* The decision on a step. The sum is divided by the step's weight once, and clipping and overflow are decided
 * once, on the norm of the whole gradient. That is why the update equals one process's on the whole batch. */
#include "server/ledger/decide.h"

#include "server/ledger/reproducible.h"
#include "server/ledger/rounds.h"
#include "server/ledger/stats.h"

void dsp_commit_free(struct dsp_commit *c)
{
    dsp_samples_free(&c->plan.samples);
    free(c->worker_micro_steps);
    free(c->used);
    free(c->local_steps.items);
}

static void collect_shares(struct dsp_ledger *l, struct dsp_commit *c)
{
    struct dsp_outcome total = {0};
    bool used_all = false;
    for (size_t n = 0; n < l->worker_count; n++) {
        struct dsp_share *t = &l->workers[n].share;
        c->worker_micro_steps[n] = t->micro_steps;
        c->micro_steps += t->micro_steps;
        c->amount.samples += t->amount.samples;
        c->amount.tokens += t->amount.tokens;
        total.weight += t->weight;
        total.loss_sum += t->loss_sum;
        used_all |= t->used_all;
        for (size_t i = 0; t->used && i < l->setup.tensor_count; i++)
            c->used[i] |= t->used[i];
        dsp_share_clear(t);
    }
    DSP_ASSERT(l->config->streamed || c->amount.samples == c->plan.samples.count);
    if (used_all)
        memset(c->used, 1, l->setup.tensor_count);
    if (l->config->reproducible)
        total = dsp_reproducible_total(&l->open);
    c->weight = total.weight;
    c->loss = c->weight > 0 ? total.loss_sum / c->weight : NAN;
}

static void note_overflow(struct dsp_ledger *l, uint64_t step)
{
    enum dsp_overflow overflow = dsp_loss_scale_update(&l->loss_scale, true);
    if (overflow == DSP_OVERFLOW_FATAL)
        dsp_error_set(&l->failure, DSP_ERR_TRAINING,
                      "the gradient of step %" PRIu64 " is not finite even at the lowest loss scale, %g",
                      step, dsp_loss_scale_value(&l->loss_scale));
    else if (overflow == DSP_OVERFLOW_UNEXPLAINED && ++l->skips_in_a_row == DSP_MAX_SKIPS)
        dsp_error_set(&l->failure, DSP_ERR_TRAINING,
                      "the gradient has not been finite for %d steps in a row, up to step %" PRIu64,
                      DSP_MAX_SKIPS, step);
}

void dsp_ledger_decide(struct dsp_ledger *l)
{
    struct dsp_commit *c = &l->commit;
    dsp_commit_free(c);
    *c = (struct dsp_commit){
        .update = l->updates + 1,
        .used = dsp_alloc(l->setup.tensor_count, 1),
        .plan = l->open.plan,
        .lost_samples = l->lost_samples,
        .worker_micro_steps = dsp_alloc(l->worker_count, sizeof *c->worker_micro_steps),
        .worker_count = l->worker_count,
        .loss_scale = dsp_loss_scale_value(&l->loss_scale),
        .opened_s = l->time.opened_s,
        /* Workers may get the parameters, and report, before the head hears that the update has ended. */
        .closed_s = fmax(l->time.reported_s, l->time.opened_s),
    };
    l->open.plan = (struct dsp_plan){0};
    l->lost_samples = 0;
    dsp_stats_add_step(l);
    if (l->config->local.steps > 0 && l->config->log_samples)
        dsp_rounds_collect(l, c);
    collect_shares(l, c);
    double divisor = c->weight * c->loss_scale;
    c->grad_norm = c->weight > 0 ? sqrt(l->open.squared_norm) / divisor : 0;

    if (c->weight == 0) {
        c->verdict = DSP_VERDICT_NO_TARGETS;
    } else if (dsp_norm_overflows(c->grad_norm)) {
        c->verdict = DSP_VERDICT_NOT_FINITE;
        note_overflow(l, c->plan.step);
    } else {
        c->verdict = DSP_VERDICT_APPLY;
        c->scale = dsp_clip_factor(l->config->clip_norm, c->grad_norm) / divisor;
        dsp_loss_scale_update(&l->loss_scale, false);
        l->skips_in_a_row = 0;
        l->updates += dsp_plan_steps(&c->plan);
        for (size_t n = 0; n < l->worker_count; n++)
            l->workers[n].health.sound_steps += c->worker_micro_steps[n] > 0;
    }
}
