/* Finds the workers that would slow a step down. A share costs a pull, a push and at least one sample, and a
 * worker that needs longer for those than the others need for the whole step is better left out.
 *
 * A worker that is left out is not timed, and a bad timing must not stick. So each has credit, which grows
 * with time, and gets a share as a trial whenever that covers the delay. */
#include "server/ledger/cost.h"

#define FIRST_CREDIT_S 1
#define CREDIT_RATE 0.01 /* The part of the job's time that all trials together may cost. */

/* A delay matters if it is more than both of these. */
#define TOLERANCE 0.05 /* Of the step's time. */
#define NOISE_S 1e-3

void dsp_cost_begin(struct dsp_ledger_worker *w, struct dsp_transfer_times transfers)
{
    w->cost = (struct dsp_cost){transfers, .credit_s = FIRST_CREDIT_S, .lag_credit_s = FIRST_CREDIT_S};
}

void dsp_cost_add_report(struct dsp_ledger_worker *w, const struct dsp_report *r, uint64_t tokens)
{
    w->cost.transfers = r->transfers;
    w->cost.paces[1] = w->cost.paces[0];
    w->cost.paces[0] = r->seconds / (double)tokens;
}

static double transfers_s(const struct dsp_ledger_worker *w)
{
    return w->cost.transfers.pull_s + w->cost.transfers.push_s;
}

/* It takes the better of two leases, since the first may have included compiling the model. */
static double least_share_s(const struct dsp_ledger_worker *w, double least_tokens)
{
    return transfers_s(w) + least_tokens * fmax(fmin(w->cost.paces[0], w->cost.paces[1]), 0);
}

/* How long the step takes with the timed workers whose least share takes at most `limit_s`; or INFINITY if
 * there are none. */
static double step_time_s(const struct dsp_ledger *l, double tokens, double least_tokens, double limit_s)
{
    double speeds = 0, quickest_s = INFINITY;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        if (dsp_ledger_speed(w) > 0 && least_share_s(w, least_tokens) <= limit_s) {
            speeds += dsp_ledger_speed(w);
            tokens += dsp_ledger_speed(w) * transfers_s(w);
            quickest_s = fmin(quickest_s, least_share_s(w, least_tokens));
        }
    }
    return speeds > 0 ? fmax(tokens / speeds, quickest_s) : INFINITY;
}

static void grant_trials(struct dsp_ledger *l, uint64_t step, size_t slow_count)
{
    double income_s = CREDIT_RATE * (l->time.now_s - l->assessed_s) / (double)DSP_MAX(slow_count, 1);
    l->assessed_s = l->time.now_s;
    for (uint32_t n = 0; n < l->worker_count; n++) {
        struct dsp_cost *c = &l->workers[n].cost;
        c->credit_s = fmin(c->credit_s + income_s, fmax(c->delay_s, FIRST_CREDIT_S));
        c->lag_credit_s = fmin(c->lag_credit_s + income_s, FIRST_CREDIT_S);
        if (dsp_cost_is_too_high(&l->workers[n], step) && c->credit_s >= c->delay_s) {
            c->credit_s -= c->delay_s;
            c->trial_step = step;
        }
    }
}

static void announce(struct dsp_ledger *l, uint64_t step)
{
    for (uint32_t n = 0; n < l->worker_count; n++) {
        if (dsp_cost_is_too_high(&l->workers[n], step) && !l->workers[n].cost.left_out) {
            l->workers[n].cost.left_out = true;
            dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_TOO_SLOW, .worker = n});
        }
    }
}

/* With streams or a `micro_steps` boundary the config says who contributes, and the plan starts empty. */
void dsp_cost_assess(struct dsp_ledger *l, const struct dsp_step *step)
{
    const struct dsp_samples *samples = &step->plan.samples;
    if (samples->count == 0 || l->config->boundary == DSP_BOUNDARY_MICRO_STEPS)
        return;
    double tokens = (double)samples->tokens;
    size_t least_samples = l->config->whole_micro_batches ? (size_t)l->config->micro_batch : 1;
    double least_tokens =
        tokens /
        (double)(l->config->reproducible ? step->batch_count : dsp_ceil_div(samples->count, least_samples));

    /* Leaving out the slowest workers shortens the step, which may make others too slow. */
    double step_s = INFINITY;
    for (double s; (s = step_time_s(l, tokens, least_tokens, step_s)) < step_s;)
        step_s = s;

    /* Until some worker has been timed, the step may be as short as the quickest transfers. That guess is
     * enough only to keep out a worker whose trial could be long. */
    bool is_timed = isfinite(step_s);
    for (const struct dsp_ledger_worker *w = l->workers; !is_timed && w < l->workers + l->worker_count; w++)
        step_s = w->live ? fmin(step_s, transfers_s(w)) : step_s;

    size_t slow_count = 0;
    for (struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        double delay_s = least_share_s(w, least_tokens) - step_s;
        w->cost.delay_s =
            delay_s > (is_timed ? fmax(TOLERANCE * step_s, NOISE_S) : FIRST_CREDIT_S) ? delay_s : 0;
        slow_count += w->cost.delay_s > 0;
    }
    grant_trials(l, step->plan.step, slow_count);
    if (is_timed)
        announce(l, step->plan.step);
}
