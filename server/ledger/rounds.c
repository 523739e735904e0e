#include "server/ledger/rounds.h"

#include <float.h>

#define REMAINDER 0.25 /* Less of a portion than this part of a lease is not worth another micro-batch. */

/* The step that the job as a whole has got to, by the samples that it has dealt. */
static uint64_t step_of_job(const struct dsp_step *round)
{
    double dealt =
        1 - (double)(round->pending.tokens + round->suspects.tokens) / (double)round->plan.samples.tokens;
    uint64_t passed = (uint64_t)(dealt * (double)dsp_plan_steps(&round->plan));
    return DSP_MIN(round->plan.step + passed, round->plan.last_step);
}

/* A newcomer begins where the job is. So does a worker that is too slow to fill all the steps that it has
 * left, and would otherwise fall behind the schedule. */
static uint64_t next_step(const struct dsp_step *round, uint64_t step, double fillable)
{
    uint64_t last = round->plan.last_step;
    if (step == 0)
        return step_of_job(round);
    uint64_t filled = (uint64_t)fmin(fmax(fillable, 1), (double)(last - step));
    return DSP_MAX(step + 1, DSP_MIN(last + 1 - filled, step_of_job(round)));
}

double dsp_rounds_budget(const struct dsp_ledger *l, struct dsp_ledger_worker *w,
                         const struct dsp_samples *list, double left)
{
    struct dsp_portion *p = &w->share.portion;
    uint64_t last = l->open.plan.last_step;
    double samples = l->config->whole_micro_batches ? w->caps.samples : 1;
    double least = samples * list->items[list->count - 1].length;
    if (p->step < last && p->tokens < least / 2) {
        if (w->lease_count > 0 && left < least / 2)
            return 0;
        p->step = next_step(&l->open, p->step, left * (double)list->count / (samples * (double)list->tokens));
        p->tokens = fmax(left / (double)(last - p->step + 1), least);
        p->is_begun = false;
    }
    if (p->step == last)
        return INFINITY;
    return l->config->whole_micro_batches ? FLT_MAX : p->tokens; /* The lease cannot be cut to fit. */
}

void dsp_rounds_take(struct dsp_ledger_worker *w, struct dsp_lease *lease)
{
    struct dsp_portion *p = &w->share.portion;
    double tokens = (double)lease->samples.tokens;
    lease->local_step = p->step;
    lease->begins_local_step = !p->is_begun;
    p->is_begun = true;
    p->tokens = p->tokens - tokens < REMAINDER * tokens ? 0 : p->tokens - tokens;
}

void dsp_rounds_add_report(const struct dsp_ledger *l, struct dsp_share *t, const struct dsp_lease *lease,
                           const struct dsp_report *r)
{
    struct dsp_local_steps *all = &t->local_steps;
    if (r->begins_local_step || all->count == 0) {
        all->items = dsp_reserve(all->items, &all->capacity, all->count + 1, sizeof *all->items);
        all->items[all->count++] = (struct dsp_local_step){
            .step = DSP_MIN(DSP_MAX(r->local_step, lease->local_step), l->open.plan.last_step)};
    }
    all->items[all->count - 1].samples += lease->samples.count;
}

void dsp_rounds_collect(const struct dsp_ledger *l, struct dsp_commit *c)
{
    struct dsp_local_steps *all = &c->local_steps;
    dsp_samples_free(&c->plan.samples);
    for (uint32_t n = 0; n < l->worker_count; n++) {
        const struct dsp_share *t = &l->workers[n].share;
        dsp_samples_append(&c->plan.samples, t->done.items, t->done.count);
        all->items =
            dsp_reserve(all->items, &all->capacity, all->count + t->local_steps.count, sizeof *all->items);
        for (size_t i = 0; i < t->local_steps.count; i++) {
            all->items[all->count] = t->local_steps.items[i];
            all->items[all->count++].worker = n;
        }
    }
}
