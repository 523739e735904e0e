/* Sizes leases. A lease is as large as the worker's caps allow, until the step nears its end. From then on it
 * is the worker's part, by measured speed, of all that is left to do, so that all pushes arrive together. */
#include "server/ledger/assign.h"

#include "server/ledger/blame.h"
#include "server/ledger/cost.h"
#include "server/ledger/following.h"
#include "server/ledger/rank.h"
#include "server/ledger/reproducible.h"
#include "server/ledger/rounds.h"

#define SLACK 0.125 /* The part of its budget by which a lease may grow. */

/* How long the worker has been at its first lease of `step`, which may include a pull. */
static double elapsed_s(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                        const struct dsp_step *step)
{
    return step == &l->open && w->awaited == DSP_AWAITED_WORK ? l->time.now_s - w->since_s : 0;
}

/* The time that the worker needs for `step` if it gets no more of it: its transfers, and the leases that it
 * has probably not run yet. */
static double backlog_s(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                        const struct dsp_step *step, double speed)
{
    bool has_pulled = step == &l->open && w->share.micro_steps > 0;
    double first_s = has_pulled ? 0 : w->cost.transfers.pull_s, later_s = w->cost.transfers.push_s;
    for (size_t i = 0, seen = 0; i < w->lease_count; i++)
        if (w->leases[i].step == step->plan.step)
            *(seen++ ? &later_s : &first_s) += (double)w->leases[i].samples.tokens / speed;
    return fmax(first_s - (dsp_ledger_speed(w) > 0 ? elapsed_s(l, w, step) : 0), 0) + later_s;
}

static double speed_of(const struct dsp_ledger_worker *w, double typical)
{
    return dsp_ledger_speed(w) > 0 ? dsp_ledger_speed(w) : typical;
}

/* Assigning only moves work from the pending samples to a backlog, so one forecast serves a whole round. */
static struct dsp_forecast make_forecast(const struct dsp_ledger *l, const struct dsp_step *step)
{
    double speeds = 0, timed = 0;
    for (size_t n = 0; n < l->worker_count; n++) {
        speeds += dsp_ledger_speed(&l->workers[n]);
        timed += dsp_ledger_speed(&l->workers[n]) > 0;
    }
    double typical = timed > 0 ? speeds / timed : 1;
    double tokens = (double)(step->pending.tokens + step->suspects.tokens);
    speeds = 0;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        if (w->live && w->cost.delay_s == 0 && w->health.accusation.kind == DSP_FOUND_NOTHING) {
            speeds += speed_of(w, typical);
            tokens += speed_of(w, typical) * backlog_s(l, w, step, speed_of(w, typical));
        }
    }
    return (struct dsp_forecast){speeds > 0 ? tokens / speeds : INFINITY, typical};
}

static bool all_others_have_work(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                 const struct dsp_step *step)
{
    for (const struct dsp_ledger_worker *other = l->workers; other < l->workers + l->worker_count; other++)
        if (other != w && other->live && other->cost.delay_s == 0 &&
            dsp_ledger_leases_in(other, step->plan.step) == 0)
            return false;
    return true;
}

/* A small remainder would cost some worker a further micro-batch, whose backward pass is too short to hide a
 * push. So a lease that is nearly all that is left is rounded up. So is one that is nearly a full
 * micro-batch, if that takes less time than a push. */
static bool is_rounded_up(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                          const struct dsp_step *step, const struct dsp_samples *list, double budget)
{
    const struct dsp_caps *caps = dsp_ledger_caps_in(w, step->plan.step);
    double full = fmin((double)caps->tokens, (double)caps->samples * list->longest);
    return full <= budget + fmin(SLACK * budget, dsp_ledger_speed(w) * w->cost.transfers.push_s) ||
           ((double)list->tokens <= budget + SLACK * budget && all_others_have_work(l, w, step));
}

/* How many more tokens the worker can run by the time that the others are done. */
static double tokens_left(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                          const struct dsp_step *step)
{
    double speed = speed_of(w, step->forecast.typical_speed);
    return speed * (step->forecast.seconds - backlog_s(l, w, step, speed));
}

/* An idle worker gets one sample, or one micro-batch if they cannot be split, however slow it seems, since
 * the step must end. */
static double budget_of(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                        const struct dsp_step *step, const struct dsp_samples *list)
{
    double budget = tokens_left(l, w, step);
    if (is_rounded_up(l, w, step, list, budget))
        return INFINITY;
    if (dsp_ledger_leases_in(w, step->plan.step) > 0)
        return budget;
    if (l->config->reproducible || l->config->whole_micro_batches)
        return INFINITY;
    return fmax(budget, l->config->local.steps > 0 ? list->longest : list->items[0].length);
}

/* Rounds a budget to the list's next micro-batch, or to nothing. Since only whole ones leave a list or come
 * back to it, a step never has more than the one short micro-batch that its size calls for. */
static double all_or_nothing(const struct dsp_samples *list, const struct dsp_caps *caps, double budget)
{
    double tokens = 0;
    for (size_t i = list->count - DSP_MIN(list->count, caps->samples); i < list->count; i++)
        tokens += list->items[i].length;
    return 0.5 * tokens <= budget ? INFINITY : 0;
}

/* Under a `micro_steps` boundary, what others left behind comes on top of a worker's own micro-steps. */
static struct dsp_samples cut_share(const struct dsp_ledger *l, struct dsp_ledger_worker *w,
                                    struct dsp_step *step)
{
    bool of_suspects = step->pending.count == 0;
    struct dsp_samples *list = of_suspects ? &step->suspects : &step->pending;
    if (list->count == 0 ||
        !(of_suspects ? dsp_rank_may_take_suspects : dsp_rank_may_take)(l, w, &step->plan, list))
        return (struct dsp_samples){0};

    const struct dsp_caps *caps = dsp_ledger_caps_in(w, step->plan.step);
    bool is_round = l->config->local.steps > 0;
    double budget = is_round ? dsp_rounds_budget(l, w, list, tokens_left(l, w, step)) : INFINITY;
    if (isinf(budget) && l->config->boundary != DSP_BOUNDARY_MICRO_STEPS)
        budget = budget_of(l, w, step, list);
    if (l->config->whole_micro_batches)
        budget = all_or_nothing(list, caps, budget);
    struct dsp_samples batch = l->config->reproducible ? dsp_reproducible_take(list, caps, budget)
                               : of_suspects           ? dsp_blame_cut(l, w, DSP_LEASE_SAMPLES, list, budget)
                               : is_round              ? dsp_stack_cut(list, caps, budget)
                                                       : dsp_pending_cut(list, caps, budget);
    w->share.has_suspects |= of_suspects && step->redos > 0 && batch.count > 0;
    return batch;
}

/* With a `micro_steps` boundary, each micro-step takes a full micro-batch straight off the epoch. */
static struct dsp_samples cut_micro_step(struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                         struct dsp_step *step)
{
    struct dsp_samples batch = {0};
    struct dsp_sample sample;
    while (dsp_planner_peek(&l->planner, &step->plan, &sample)) {
        bool fits = dsp_caps_admit(dsp_ledger_caps_in(w, step->plan.step), &batch, sample.length);
        if (!fits && batch.count > 0)
            break;
        dsp_planner_take(&l->planner, &step->plan, sample);
        /* A sample that needs a larger worker uses up the micro-step. Otherwise a small worker could move the
         * whole epoch into one step. */
        if (!fits) {
            dsp_pending_add(&step->pending, &sample, 1);
            break;
        }
        dsp_samples_append(&batch, &sample, 1);
    }
    return batch;
}

static void try_assign(struct dsp_ledger *l, uint32_t worker, struct dsp_step *step)
{
    struct dsp_ledger_worker *w = &l->workers[worker];
    int64_t *granted = &w->granted[step->plan.step % 2];
    struct dsp_samples batch = {0};
    while (l->config->boundary == DSP_BOUNDARY_MICRO_STEPS && batch.count == 0 && !step->sealed &&
           *granted < step->plan.quota) {
        batch = cut_micro_step(l, w, step);
        ++*granted;
        step->sealed = !dsp_planner_peek(&l->planner, &step->plan, &(struct dsp_sample){0});
    }
    if (batch.count == 0)
        batch = cut_share(l, w, step);
    if (batch.count == 0)
        return;
    struct dsp_lease lease = {.step = step->plan.step, .samples = batch, .max_length = step->plan.max_length};
    if (l->config->local.steps > 0)
        dsp_rounds_take(w, &lease);
    dsp_ledger_grant(l, worker, lease);
}

static bool all_micro_steps_granted(const struct dsp_ledger *l, const struct dsp_step *step)
{
    for (size_t n = 0; n < l->worker_count; n++)
        if (l->workers[n].live && (step == &l->open || !l->workers[n].draining) &&
            l->workers[n].granted[step->plan.step % 2] < step->plan.quota)
            return false;
    return step->plan.samples.count > 0;
}

static size_t depth_of(const struct dsp_ledger_worker *w)
{
    double per_s = w->recent_seconds > 0 ? w->recent_leases / w->recent_seconds : 0;
    double leases =
        fmax(DSP_LEASE_COVER_S * per_s, DSP_LEASE_DEPTH + 1.5 * w->cost.transfers.round_trip_s * per_s);
    return (size_t)fmin(leases, DSP_MAX_LEASE_DEPTH);
}

/* Returns whether it gave the worker a lease. Leases of the next step do not count against work that has to
 * be redone in the open one. A draining worker still helps with the open step, since it waits for that
 * commit. */
static bool assign_if_room(struct dsp_ledger *l, uint32_t worker, struct dsp_step *step, size_t round)
{
    const struct dsp_ledger_worker *w = &l->workers[worker];
    size_t before = w->lease_count,
           count = step == &l->open ? dsp_ledger_leases_in(w, step->plan.step) : before;
    if (w->live && (step == &l->open ? dsp_following_may_assign(l, w) : !w->draining) &&
        dsp_ledger_may_enter(w, &step->plan) && count < DSP_MIN(round, depth_of(w)))
        try_assign(l, worker, step);
    return w->lease_count > before;
}

void dsp_assign_all(struct dsp_ledger *l, struct dsp_step *step)
{
    if (l->live_count == 0 || (step->sealed && dsp_step_unassigned(step) == 0))
        return;
    step->forecast = make_forecast(l, step);

    /* The forecast leaves nothing over for a slow worker's trial, so that goes first. */
    for (uint32_t n = 0; n < l->worker_count; n++)
        if (l->workers[n].cost.delay_s > 0 && l->workers[n].cost.trial_step == step->plan.step &&
            dsp_ledger_leases_in(&l->workers[n], step->plan.step) == 0)
            assign_if_room(l, n, step, DSP_LEASE_DEPTH);

    /* Everyone gets a first lease before anyone gets a second. The last round finds the samples that a late
     * micro-step put aside. */
    for (size_t round = 1, given = 0; given > 0 || round <= DSP_LEASE_DEPTH + 1; round++) {
        given = 0;
        for (uint32_t n = 0; n < l->worker_count; n++)
            given += assign_if_room(l, n, step, round);
    }
    step->sealed = step->sealed || all_micro_steps_granted(l, step);
}

void dsp_assign_one(struct dsp_ledger *l, uint32_t worker, struct dsp_step *step)
{
    while (step->pending.count > 0 && assign_if_room(l, worker, step, SIZE_MAX))
        continue;
}
