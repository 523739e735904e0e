/* The rules that move a step forward. After every event, dsp_advance() looks at the facts and does what they
 * call for: it plans and opens a step, assigns its samples, requests the pushes, has them reduced and
 * inspected, commits, or ends the job. All that a commit can wait for is in request_reduction() and
 * dsp_advance(). */
#include "server/ledger/advance.h"

#include "server/ledger/assign.h"
#include "server/ledger/claims.h"
#include "server/ledger/cost.h"
#include "server/ledger/decide.h"
#include "server/ledger/following.h"
#include "server/ledger/inspect.h"
#include "server/ledger/reproducible.h"
#include "server/ledger/validation.h"

#define MANY_WORKERS 5 /* With fewer, every report leads to a fresh forecast. */

/* Returns whether the plan is ready. */
static bool plan(struct dsp_ledger *l, struct dsp_step *step)
{
    if (step->plan.ready)
        return true;
    if (dsp_planner_advance(&l->planner, &step->plan, &l->failure) != DSP_OK)
        return false;
    l->planning = !step->plan.ready;
    if (l->planning)
        return false;

    if (step->plan.dropped > 0)
        dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_DROPPED, .count = step->plan.dropped});
    (l->config->local.steps > 0 ? dsp_stack_add : dsp_pending_add)(&step->pending, step->plan.samples.items,
                                                                   step->plan.samples.count);
    if (l->config->reproducible)
        dsp_reproducible_cut(l, step);
    step->sealed = step->plan.samples.count > 0;
    dsp_cost_assess(l, step);
    for (size_t n = 0; n < l->worker_count; n++)
        l->workers[n].granted[step->plan.step % 2] = 0;
    return true;
}

/* Between two steps, a follower's validation may be queued behind a lease of the next, or behind a handover.
 */
static bool owes_report(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    bool has_leases = dsp_ledger_leases_in(w, l->open.plan.step) > 0;
    if (w->follows && !l->open.begun)
        return w->validation.id != 0 && !has_leases && !l->awaits_state;
    return w->validation.id != 0 || has_leases;
}

/* A push may overtake the last report, since they travel on different connections. Both must be in. */
static bool owes_work(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return owes_report(l, w) || w->share.norm_is_due ||
           (l->phase == DSP_PHASE_PUSHING && dsp_ledger_has_share(l, w) &&
            w->share.push_parts < l->setup.push_parts);
}

static bool owes_ack(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return w->flow.main && w->flow.acked_step < l->committed && !w->stream.absent;
}

static bool is_at_epoch_limit(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return l->open.plan.step > 0 && !dsp_ledger_may_enter(w, &l->open.plan);
}

/* A follower may have yet to enter the epoch of a step that the others have committed. */
static bool awaits_its_epoch(const struct dsp_ledger *l, const struct dsp_ledger_worker *w, bool awaits_main)
{
    if (dsp_ledger_owes_step(l, w) && !dsp_ledger_may_enter(w, &l->commit.plan))
        return true;
    return is_at_epoch_limit(l, w) && w->validation.id == 0 && (w->flow.main || !awaits_main);
}

bool dsp_ledger_awaits_main(const struct dsp_ledger *l)
{
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++)
        if (w->flow.main)
            return owes_ack(l, w) || is_at_epoch_limit(l, w);
    return false;
}

/* Workers are asked as soon as the last sample is assigned, and each pushes when it has run its leases. */
static void request_pushes(struct dsp_ledger *l)
{
    dsp_ledger_move_phase(l, DSP_PHASE_PUSHING);
    for (uint32_t n = 0; n < l->worker_count; n++)
        if (dsp_ledger_has_share(l, &l->workers[n]))
            dsp_ledger_emit(
                l, (struct dsp_action){DSP_ACTION_REQUEST_PUSH, n, l->open.plan.step, .attempt = l->attempt});
}

/* The request ends a round's last local step, and a framework's loop cannot take that step again. So it stays
 * open for as long as a worker may yet be lost with samples that it is running. */
static bool may_close_steps(const struct dsp_ledger *l)
{
    for (size_t n = 0; l->config->local.own_optimizer && n < l->worker_count; n++)
        if (l->workers[n].lease_count > 0)
            return false;
    return true;
}

/* The shards finish the sum once every report and push is in, and nobody needs the present parameters. */
static void request_reduction(struct dsp_ledger *l)
{
    if (l->applying || l->validation.active || dsp_ledger_awaits_main(l) ||
        (l->config->local.own_optimizer && dsp_ledger_key_holders(l) == 0))
        return;
    for (size_t n = 0; n < l->worker_count; n++)
        if (owes_work(l, &l->workers[n]) || l->workers[n].flow.hold)
            return;
    dsp_ledger_move_phase(l, DSP_PHASE_REDUCING);
    dsp_ledger_emit(l,
                    (struct dsp_action){DSP_ACTION_REDUCE, .step = l->open.plan.step, .attempt = l->attempt});
}

static void commit(struct dsp_ledger *l)
{
    DSP_ASSERT(!l->applying && !l->paused && l->open.plan.step == l->committed + 1);
    dsp_ledger_decide(l);
    l->committed = l->commit.plan.last_step;
    l->time.committed_s = l->time.now_s;
    l->applying = true;
    l->state_saved = false;
    dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_COMMIT, .step = l->committed, .commit = &l->commit});

    dsp_step_free(&l->open);
    l->open = l->next;
    l->next = (struct dsp_step){0};
    dsp_ledger_move_phase(l, DSP_PHASE_UNOPENED);
    dsp_validation_begin_if_due(l);
}

/* With streams, nobody knows that there is another step until some worker has data for it. */
static bool may_begin(const struct dsp_ledger *l)
{
    if (!dsp_following_leader(l))
        return !l->config->update_on_workers;
    return dsp_following_may_go_on(l) && !dsp_ledger_awaits_main(l) &&
           (!l->config->streamed || dsp_claims_are_waiting(l));
}

/* A worker's first local step changes its parameters, so a round's leases wait for the last round's commit,
 * and for its validation. */
static void advance_step(struct dsp_ledger *l)
{
    bool is_round = l->config->local.steps > 0;
    if (l->phase == DSP_PHASE_UNOPENED)
        dsp_ledger_begin_attempt(l);
    if (!l->open.begun && may_begin(l))
        dsp_following_begin_step(l);
    if (dsp_following_is_held(l) || (is_round && l->validation.active))
        return;
    if (l->config->streamed)
        dsp_claims_grant(l);
    else
        dsp_assign_all(l, &l->open);
    dsp_ledger_check_oversize(l, &l->open.pending, "sample");
    if (!l->open.sealed || dsp_step_unassigned(&l->open) > 0)
        return;

    if (l->phase == DSP_PHASE_ASSIGNING && l->open.begun && dsp_following_all_done(l) && may_close_steps(l))
        request_pushes(l);
    if (l->phase == DSP_PHASE_PUSHING)
        request_reduction(l);
    if (!l->config->streamed && plan(l, &l->next) && l->next.plan.step > 0 && !is_round)
        dsp_assign_all(l, &l->next);
}

/* Continues a wait that is due to end at `until_s`, or begins one if that is infinite. Returns whether there
 * is time left. */
static bool linger(struct dsp_ledger *l, double until_s)
{
    until_s = isinf(until_s) ? l->time.now_s + l->config->stream_timeout_s : until_s;
    l->time.linger_until_s = l->time.now_s < until_s ? until_s : INFINITY;
    return l->time.now_s < until_s;
}

static void advance_job(struct dsp_ledger *l, double linger_until_s)
{
    if (!plan(l, &l->open))
        return;
    /* A stream that was lost gets a moment to be replaced, before the others' ending ends the job. */
    if (l->config->streamed && l->open.plan.step > 0 && dsp_claims_have_ended(l) &&
        !(l->streams_missing > 0 && linger(l, linger_until_s)))
        l->open.plan.step = 0;
    bool out_of_steps = l->open.plan.step == 0;

    /* A validation that is under way is of the last step too, since no commit can pass it. */
    if (out_of_steps)
        dsp_validation_begin(l);
    dsp_validation_assign(l);
    if (!out_of_steps)
        advance_step(l);
    else if (dsp_ledger_awaits_main(l) || !dsp_following_may_go_on(l))
        return;
    else if (!l->validation.active ||
             (l->config->streamed && !dsp_validation_is_running(l) && !linger(l, linger_until_s)))
        dsp_ledger_move(l, DSP_LEDGER_ENDING);
}

/* Notes what the job awaits from each worker. A worker's timeout runs only while the worker can act, so not
 * during an update, and not for its leases of the next step. */
static void mark_awaited(struct dsp_ledger *l)
{
    bool running = l->state == DSP_LEDGER_RUNNING && !l->applying && !l->paused;
    bool awaits_main = dsp_ledger_awaits_main(l);
    bool others_wait = running && l->config->streamed && dsp_claims_are_blocked(l);
    for (size_t n = 0; n < l->worker_count; n++) {
        struct dsp_ledger_worker *w = &l->workers[n];
        enum dsp_awaited awaited = DSP_AWAITED_NOT;
        if (running && (w->flow.hold || awaits_its_epoch(l, w, awaits_main)))
            awaited = DSP_AWAITED_GO_AHEAD;
        else if (running && dsp_ledger_owes_step(l, w) && !(l->open.begun && owes_report(l, w)))
            awaited = dsp_following_awaited(l, w);
        else if (running && owes_work(l, w))
            awaited = owes_report(l, w) ? DSP_AWAITED_WORK : DSP_AWAITED_PUSH;
        else if (running && owes_ack(l, w)) /* A stream may be blocked on its data, which is no fault. */
            awaited = l->config->streamed ? DSP_AWAITED_CLAIM : DSP_AWAITED_WORK;
        else if (running && l->config->streamed)
            awaited = dsp_claims_awaited(l, w, others_wait);
        if (awaited != w->awaited)
            w->since_s = l->time.now_s;
        w->awaited = awaited;
    }
    dsp_following_note_halt(l);
}

/* A draining worker stays until the work that it has reported is committed, unless the job is paused and
 * others can redo that work. A worker with a stream also stays for its claims, whose samples exist nowhere
 * else. */
static void release_drained(struct dsp_ledger *l)
{
    for (uint32_t n = 0; n < l->worker_count; n++) {
        const struct dsp_ledger_worker *w = &l->workers[n];
        bool has_data = l->config->streamed && (!w->stream.ended || w->lease_count > 0);
        bool awaits_commit = w->share.micro_steps > 0 && (l->config->streamed || !l->paused);
        if (w->draining && (w->follows ? dsp_following_may_release(l, w) : !awaits_commit && !has_data)) {
            dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_RELEASE, .worker = n});
            dsp_ledger_remove_worker(l, n);
        }
    }
}

void dsp_advance(struct dsp_ledger *l)
{
    double linger_until_s = l->time.linger_until_s;
    l->time.linger_until_s = INFINITY;
    l->planning = false;
    l->shortcuts = 0;
    if (l->state == DSP_LEDGER_WAITING && l->live_count >= l->setup.quorum) {
        dsp_ledger_move(l, DSP_LEDGER_RUNNING);
        l->time.opened_s = l->time.committed_s = l->time.now_s;
    }
    if (l->state == DSP_LEDGER_RUNNING && l->phase == DSP_PHASE_INSPECTING)
        dsp_inspect_advance(l);
    if (l->state == DSP_LEDGER_RUNNING && l->phase == DSP_PHASE_REDUCED && !l->awaits_checkpoint &&
        !l->awaits_replicas)
        commit(l);
    /* With replicas, a commit may yet be lost until it is applied, and only its worker has a stream's part.
     */
    if (l->state <= DSP_LEDGER_RUNNING && !(l->applying && l->config->replicas > 1 && l->config->streamed))
        release_drained(l);
    if (l->state == DSP_LEDGER_RUNNING && l->failure.code == DSP_OK && !l->paused)
        advance_job(l, linger_until_s);
    if (l->state < DSP_LEDGER_ENDING && l->failure.code != DSP_OK)
        dsp_ledger_move(l, DSP_LEDGER_ENDING);
    if (l->state == DSP_LEDGER_ENDING && !l->applying) {
        dsp_ledger_move(l, DSP_LEDGER_ENDED);
        dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_END, .step = l->committed});
    }
    mark_awaited(l);
}

/* With N workers, every Nth report still gets the full dsp_advance(), so the average cost is constant. */
bool dsp_advance_reporter(struct dsp_ledger *l, uint32_t worker)
{
    bool routine = l->state == DSP_LEDGER_RUNNING && !l->paused && !l->planning && !l->validation.active &&
                   !l->config->streamed && l->config->boundary != DSP_BOUNDARY_MICRO_STEPS &&
                   l->workers[worker].awaited == DSP_AWAITED_WORK;
    if (!routine || l->live_count < MANY_WORKERS || ++l->shortcuts == l->live_count)
        return false;
    bool assigning = l->phase == DSP_PHASE_ASSIGNING;
    if (assigning || l->config->local.steps == 0)
        dsp_assign_one(l, worker, assigning ? &l->open : &l->next);
    return owes_work(l, &l->workers[worker]) && !(assigning && l->open.pending.count == 0);
}
