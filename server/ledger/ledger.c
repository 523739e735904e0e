/* Takes events. Each handler only records a fact, such as a report or a departure; advance.c then does
 * whatever the facts call for. So no handler needs to know what may follow from its event. */
#include "server/ledger/ledger.h"

#include "server/ledger/advance.h"
#include "server/ledger/blame.h"
#include "server/ledger/claims.h"
#include "server/ledger/cost.h"
#include "server/ledger/decide.h"
#include "server/ledger/following.h"
#include "server/ledger/inspect.h"
#include "server/ledger/rounds.h"
#include "server/ledger/validation.h"

#define SPEED_MEMORY 0.8 /* The weight that a worker's past keeps at each report. */

void dsp_ledger_init(struct dsp_ledger *l, const struct dsp_ledger_setup *setup)
{
    *l = (struct dsp_ledger){.setup = *setup,
                             .config = setup->config,
                             .paused = setup->paused,
                             .loss_scale = setup->config->loss_scale,
                             .awaits_checkpoint = setup->config->update_on_workers,
                             .awaits_state = setup->config->update_on_workers,
                             .time = {.linger_until_s = INFINITY, .stranded_s = INFINITY},
                             .deadline_s = INFINITY};
    dsp_planner_init(&l->planner, setup->config, setup->lengths, setup->sample_count);
}

void dsp_ledger_resume(struct dsp_ledger *l, const struct dsp_position *from, bool validated,
                       uint32_t workers)
{
    l->streams_missing = workers;
    l->committed = from->step;
    l->updates = from->updates;
    l->commit.plan.end = from->cursor;
    l->max_token_cap = from->max_token_cap;

    /* The config gives a loss scale's settings, and the position only the state of a dynamic one. */
    if (l->loss_scale.window > 0 && from->loss_scale.scale > 0) {
        l->loss_scale.scale = from->loss_scale.scale;
        l->loss_scale.overflows = from->loss_scale.overflows;
        l->loss_scale.clean_steps = from->loss_scale.clean_steps;
    }
    l->validation.score.step = validated ? from->step : 0;
    dsp_validation_begin_if_due(l);
}

struct dsp_position dsp_ledger_position(const struct dsp_ledger *l)
{
    struct dsp_cursor end = l->commit.plan.end;
    bool exhausted = !l->config->streamed && end.position == l->setup.sample_count && end.window_left == 0;
    uint64_t epoch = l->open.plan.ready && l->open.plan.step > 0 ? l->open.plan.epoch : end.epoch + exhausted;
    return (struct dsp_position){l->committed,
                                 l->updates,
                                 epoch,
                                 end,
                                 l->loss_scale,
                                 l->max_token_cap,
                                 l->config->streamed ? l->live_count + l->streams_missing : 0};
}

void dsp_ledger_free(struct dsp_ledger *l)
{
    for (size_t n = 0; n < l->worker_count; n++)
        dsp_ledger_clear_worker(&l->workers[n]);
    dsp_planner_free(&l->planner);
    dsp_step_free(&l->open);
    dsp_step_free(&l->next);
    dsp_samples_free(&l->validation.pending);
    dsp_samples_free(&l->validation.suspects);
    dsp_commit_free(&l->commit);
    free(l->crash_counts);
    free(l->workers);
    free(l->actions);
}

const struct dsp_action *dsp_ledger_next_action(struct dsp_ledger *l)
{
    return l->actions_taken < l->action_count ? &l->actions[l->actions_taken++] : NULL;
}

/* Workers. */

static struct dsp_ledger_worker *live_worker(const struct dsp_ledger *l, uint32_t worker)
{
    DSP_ASSERT(worker < l->worker_count && l->workers[worker].live);
    return &l->workers[worker];
}

static struct dsp_caps limited(struct dsp_caps caps, struct dsp_limit limit)
{
    caps.tokens = limit.tokens ? DSP_MIN(caps.tokens, limit.tokens) : caps.tokens;
    caps.samples = limit.samples ? DSP_MIN(caps.samples, limit.samples) : caps.samples;
    return caps;
}

/* A higher cap applies at once, since the open step may be stuck on a sample that needs it. */
static void on_limited(struct dsp_ledger *l, const struct dsp_event *e)
{
    struct dsp_ledger_worker *w = live_worker(l, e->worker);
    struct dsp_caps was = *dsp_ledger_caps_in(w, l->committed + 1);
    w->caps = limited(w->own_caps, e->limit);
    w->caps_step = dsp_ledger_unplanned_step(l);
    w->earlier_caps = (struct dsp_caps){DSP_MAX(was.tokens, w->caps.tokens),
                                        DSP_MAX(was.samples, w->caps.samples), was.padded};
}

/* Only the move to DSP_PHASE_REDUCING waits for holds, pauses and the main worker, so a sum that is past it
 * has to go back. */
static void void_if_reducing(struct dsp_ledger *l)
{
    if (l->phase >= DSP_PHASE_REDUCING && l->state == DSP_LEDGER_RUNNING)
        dsp_ledger_begin_attempt(l);
}

static void on_flow_control(struct dsp_ledger *l, const struct dsp_event *e)
{
    live_worker(l, e->worker)->flow = e->flow;
    if (e->flow.hold || dsp_ledger_awaits_main(l))
        void_if_reducing(l);
}

/* Coming and going. */

static void on_joined(struct dsp_ledger *l, const struct dsp_event *e)
{
    l->workers = dsp_reserve(l->workers, &l->worker_capacity, e->worker + 1, sizeof *l->workers);
    while (l->worker_count <= e->worker)
        l->workers[l->worker_count++] = (struct dsp_ledger_worker){0};
    DSP_ASSERT(!l->workers[e->worker].live && e->caps.tokens > 0 && e->caps.samples > 0);
    l->workers[e->worker] = (struct dsp_ledger_worker){
        .live = true,
        .is_guest = e->is_guest,
        .follows = e->follows,
        .done_step = l->committed,
        .own_caps = e->caps,
        .caps =
            l->config->reproducible || l->config->whole_micro_batches ? e->caps : limited(e->caps, e->limit),
        .stream.rewinds = e->rewinds,
        .health.probation_until = e->on_probation ? l->committed + DSP_PROBATION_STEPS : 0};
    dsp_cost_begin(&l->workers[e->worker], e->transfers);
    dsp_cost_assess(l, &l->open);
    l->planner.longest_allowed = l->max_token_cap = DSP_MAX(l->max_token_cap, e->caps.tokens);
    l->streams_missing -= l->streams_missing > 0;
    l->live_count++;
    l->guest_count += e->is_guest;
    if (e->in_step)
        dsp_following_begin_step(l);
    on_flow_control(l, e);
}

static void on_left(struct dsp_ledger *l, const struct dsp_event *e)
{
    if (e->kind == DSP_EVENT_CRASHED)
        dsp_blame_crash(l, live_worker(l, e->worker));
    dsp_ledger_remove_worker(l, e->worker);
}

static void evict(struct dsp_ledger *l, uint32_t worker, const char *why)
{
    dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_EVICT, worker, .why = why});
    dsp_ledger_remove_worker(l, worker);
}

/* Work. */

static void on_stream_event(struct dsp_ledger *l, const struct dsp_event *e)
{
    struct dsp_stream_status *stream = &live_worker(l, e->worker)->stream;
    bool ended = e->kind == DSP_EVENT_STREAM_ENDED;
    bool unsized = !ended && e->claim.samples == 0;
    if (!l->config->streamed || stream->ended || stream->claim.samples > 0 || (unsized && !e->guess))
        evict(l, e->worker, "it spoke of its stream out of turn");
    else
        *stream = (struct dsp_stream_status){.claim = unsized ? (struct dsp_amount){1, 1} : e->claim,
                                             .claim_number = ++l->serial,
                                             .guesses = e->guess,
                                             .unsized = unsized,
                                             .ended = ended,
                                             .rewinds = stream->rewinds};
}

static void on_guess_cancelled(struct dsp_ledger *l, uint32_t worker)
{
    struct dsp_ledger_worker *w = live_worker(l, worker);
    if (!w->stream.guesses || w->lease_count == 0)
        evict(l, worker, "it gave back a lease that it did not have");
    else if (l->state == DSP_LEDGER_RUNNING)
        dsp_claims_cancel_guess(l, w);
}

static void add_to_share(struct dsp_share *t, const struct dsp_lease *lease, const struct dsp_report *r,
                         size_t tensor_count)
{
    dsp_samples_append(&t->done, lease->samples.items, lease->samples.count);
    t->amount.samples += lease->amount.samples;
    t->amount.tokens += lease->amount.tokens;
    t->micro_steps++;
    t->weight += r->weight;
    t->loss_sum += r->loss_sum;
    t->used_all |= !r->used;
    if (r->used && !t->used)
        t->used = dsp_alloc(tensor_count, 1);
    for (size_t i = 0; r->used && i < tensor_count; i++)
        t->used[i] |= r->used[i];
}

static void close_lease(struct dsp_ledger *l, struct dsp_ledger_worker *w, size_t index,
                        const struct dsp_report *r)
{
    struct dsp_lease *lease = &w->leases[index];
    if (lease->kind == DSP_LEASE_CLAIM)
        l->last_claim = lease->amount = (struct dsp_amount){r->samples ? r->samples : lease->amount.samples,
                                                            r->tokens ? r->tokens : lease->amount.tokens};
    add_to_share(&w->share, lease, r, l->setup.tensor_count);
    if (lease->local_step > 0)
        dsp_rounds_add_report(l, &w->share, lease, r);
    if (l->config->reproducible)
        l->open.outcomes[lease->samples.items[0].batch] = (struct dsp_outcome){r->weight, r->loss_sum};
    dsp_blame_clear(l, w, lease);
    dsp_cost_add_report(w, r, lease->amount.tokens);
    w->share.busy_s += fmax(r->seconds, 0);
    w->share.reported_s = l->time.now_s;
    w->micro_steps_total++;
    w->tokens_total += lease->amount.tokens;
    w->busy_total_s += fmax(r->seconds, 0);
    w->recent_tokens = SPEED_MEMORY * w->recent_tokens + (double)lease->amount.tokens;
    w->recent_leases = SPEED_MEMORY * w->recent_leases + 1;
    w->recent_seconds = SPEED_MEMORY * w->recent_seconds + fmax(r->seconds, 1e-6);
    if (w->micro_steps_total == 1)
        dsp_cost_assess(l, &l->open);
    dsp_samples_free(&lease->samples);
    memmove(lease, lease + 1, (--w->lease_count - index) * sizeof *lease);
}

static void on_reported(struct dsp_ledger *l, const struct dsp_event *e)
{
    struct dsp_ledger_worker *w = live_worker(l, e->worker);
    struct dsp_report r = e->report;
    if (l->state >= DSP_LEDGER_ENDING)
        return;
    if (r.weight == 0) /* The mean of nothing is NaN in most frameworks. */
        r.loss_sum = r.correct = 0;
    w->since_s = l->time.reported_s = l->time.now_s;

    size_t i = 0;
    while (i < w->lease_count && w->leases[i].id != r.lease)
        i++;
    if (!(isfinite(r.weight) && r.weight >= 0 && isfinite(r.seconds)))
        evict(l, e->worker, "it reported a weight or a time that is no number");
    else if (i < w->lease_count && w->leases[i].step == l->open.plan.step)
        close_lease(l, w, i, &r);
    else if (r.lease != 0 && r.lease == w->validation.id)
        dsp_validation_report(l, w, &r);
    else
        evict(l, e->worker, "it reported a lease that it could not have run");
}

static bool is_current(const struct dsp_ledger *l, const struct dsp_event *e)
{
    return l->state == DSP_LEDGER_RUNNING && e->step == l->open.plan.step && e->attempt == l->attempt;
}

static void on_pushed(struct dsp_ledger *l, const struct dsp_event *e)
{
    if (is_current(l, e) && l->phase == DSP_PHASE_PUSHING)
        live_worker(l, e->worker)->share.push_parts++;
}

static void on_push_retracted(struct dsp_ledger *l, const struct dsp_event *e)
{
    if (is_current(l, e) && l->phase >= DSP_PHASE_PUSHING)
        dsp_ledger_begin_attempt(l);
}

static void on_reduced(struct dsp_ledger *l, const struct dsp_event *e)
{
    if (is_current(l, e) && l->phase == DSP_PHASE_REDUCING) {
        l->open.squared_norm = e->squared_norm;
        dsp_inspect_begin(l);
    }
}

static void on_norm(struct dsp_ledger *l, const struct dsp_event *e)
{
    struct dsp_share *t = &live_worker(l, e->worker)->share;
    if (is_current(l, e) && t->norm_is_due) {
        t->norm_is_due = false;
        t->squared_norm = e->squared_norm;
    }
}

static void on_updated(struct dsp_ledger *l)
{
    DSP_ASSERT(l->applying);
    l->applying = false;
    l->time.opened_s = l->time.now_s;
}

static void on_stop(struct dsp_ledger *l, const struct dsp_error *error)
{
    if (error && l->failure.code == DSP_OK && l->state != DSP_LEDGER_ENDED)
        l->failure = *error;
    if (l->state < DSP_LEDGER_ENDING)
        dsp_ledger_move(l, DSP_LEDGER_ENDING);
}

/* Time. */

static void on_pause(struct dsp_ledger *l)
{
    l->time.paused_s = l->paused ? l->time.paused_s : l->time.now_s;
    l->paused = true;
    void_if_reducing(l);
}

static void skip_pause(const struct dsp_ledger *l, double *moment_s)
{
    *moment_s += l->time.now_s - fmax(*moment_s, l->time.paused_s);
}

/* A pause is no part of a step's time. */
static void on_unpause(struct dsp_ledger *l)
{
    if (!l->paused)
        return;
    l->paused = false;
    skip_pause(l, &l->time.opened_s);
    skip_pause(l, &l->time.reported_s);
    skip_pause(l, &l->time.committed_s);
    for (size_t n = 0; n < l->worker_count; n++)
        skip_pause(l, &l->workers[n].share.reported_s);
}

static double deadline_of(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    if (w->awaited == DSP_AWAITED_WORK || w->awaited == DSP_AWAITED_STEP)
        return w->since_s + l->config->lease_timeout_s;
    if (w->awaited == DSP_AWAITED_LAGGARD)
        return w->since_s + dsp_following_patience_s(l, w);
    return w->awaited == DSP_AWAITED_CLAIM ? w->since_s + l->config->stream_timeout_s : INFINITY;
}

static double find_deadline(const struct dsp_ledger *l)
{
    double earliest = l->planning ? l->time.now_s : l->time.linger_until_s;
    if (l->time.stranded_s > l->time.now_s)
        earliest = fmin(earliest, l->time.stranded_s);
    for (size_t n = 0; n < l->worker_count; n++)
        earliest = fmin(earliest, deadline_of(l, &l->workers[n]));
    return earliest;
}

static void on_tick(struct dsp_ledger *l)
{
    for (uint32_t n = 0; n < l->worker_count; n++) {
        struct dsp_ledger_worker *w = &l->workers[n];
        if (l->time.now_s < deadline_of(l, w))
            continue;
        if (w->awaited == DSP_AWAITED_WORK) {
            dsp_blame_crash(l, w);
            evict(l, n, "it made no progress within dsparam.lease_timeout_s");
        } else if (w->awaited == DSP_AWAITED_STEP) {
            evict(l, n, "it did not finish with the last step within dsparam.lease_timeout_s");
        } else if (w->awaited == DSP_AWAITED_LAGGARD) {
            evict(l, n, "it has fallen behind the other workers");
        } else {
            w->stream.absent = true;
            dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_ABSENT, .worker = n});
        }
    }
}

static void on_woke(struct dsp_ledger *l)
{
    for (size_t n = 0; n < l->worker_count; n++)
        l->workers[n].since_s = l->time.now_s;
}

static void take_event(struct dsp_ledger *l, const struct dsp_event *e)
{
    switch (e->kind) {
    case DSP_EVENT_LOADED:
        dsp_planner_seek(&l->planner, l->committed, l->commit.plan.end);
        dsp_ledger_move(l, DSP_LEDGER_WAITING);
        break;
    case DSP_EVENT_JOINED:
        on_joined(l, e);
        break;
    case DSP_EVENT_QUORUM:
        l->setup.quorum = e->quorum;
        break;
    case DSP_EVENT_STREAM_EXPECTED:
        l->streams_missing++;
        break;
    case DSP_EVENT_LEFT:
    case DSP_EVENT_CRASHED:
        on_left(l, e);
        break;
    case DSP_EVENT_DRAIN:
        live_worker(l, e->worker)->draining = true;
        break;
    case DSP_EVENT_CLAIMED:
    case DSP_EVENT_STREAM_ENDED:
        on_stream_event(l, e);
        break;
    case DSP_EVENT_GUESS_CANCELLED:
        on_guess_cancelled(l, e->worker);
        break;
    case DSP_EVENT_FLOW_CONTROL:
        on_flow_control(l, e);
        break;
    case DSP_EVENT_LIMITED:
        on_limited(l, e);
        break;
    case DSP_EVENT_SUSPECTS_BEGUN:
        dsp_blame_begin(l, live_worker(l, e->worker));
        break;
    case DSP_EVENT_REPORTED:
        on_reported(l, e);
        break;
    case DSP_EVENT_PUSHED:
        on_pushed(l, e);
        break;
    case DSP_EVENT_PUSH_RETRACTED:
        on_push_retracted(l, e);
        break;
    case DSP_EVENT_REDUCED:
        on_reduced(l, e);
        break;
    case DSP_EVENT_NORM:
        on_norm(l, e);
        break;
    case DSP_EVENT_CHECKPOINT:
        l->awaits_checkpoint = e->blocks;
        break;
    case DSP_EVENT_REPLICAS:
        l->awaits_replicas = e->blocks;
        break;
    case DSP_EVENT_STEP_DONE:
        dsp_following_on_done(l, live_worker(l, e->worker), e->step);
        break;
    case DSP_EVENT_TRAINING_STATE:
        l->awaits_state = e->blocks;
        l->state_saved = e->saved;
        break;
    case DSP_EVENT_UPDATED:
        on_updated(l);
        break;
    case DSP_EVENT_PAUSE:
        on_pause(l);
        break;
    case DSP_EVENT_UNPAUSE:
        on_unpause(l);
        break;
    case DSP_EVENT_STOP:
        on_stop(l, e->error);
        break;
    case DSP_EVENT_TICK:
        on_tick(l);
        break;
    case DSP_EVENT_WOKE:
        on_woke(l);
        break;
    }
}

void dsp_ledger_apply(struct dsp_ledger *l, const struct dsp_event *e)
{
    DSP_ASSERT(l->actions_taken == l->action_count);
    l->actions_taken = l->action_count = 0;
    l->time.now_s = e->now_s;
    take_event(l, e);
    if (e->kind == DSP_EVENT_REPORTED && dsp_advance_reporter(l, e->worker))
        return;
    dsp_advance(l);
    l->deadline_s = find_deadline(l);
}

bool dsp_ledger_has_enough_workers(const struct dsp_ledger *l)
{
    uint32_t longest = dsp_ledger_longest_unassigned(l);
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++)
        if (w->live && !w->stream.ended && w->caps.tokens >= longest)
            return l->state == DSP_LEDGER_RUNNING;
    return false;
}

uint64_t dsp_ledger_unplanned_step(const struct dsp_ledger *l)
{
    const struct dsp_plan *last = l->open.plan.ready ? &l->next.plan : &l->open.plan;
    if (l->config->local.steps > 0)
        last = &l->planner.ahead;
    bool half_planned = !last->ready && last->quota > 0;
    return l->planner.steps + 1 + half_planned;
}

uint64_t dsp_ledger_progress(const struct dsp_ledger *l)
{
    uint64_t tokens = 0, samples = 0, fewest = UINT64_MAX;
    for (size_t n = 0; n < l->worker_count; n++) {
        const struct dsp_ledger_worker *w = &l->workers[n];
        tokens += w->share.amount.tokens;
        samples += w->share.amount.samples;
        if (w->live && !w->stream.ended && !w->stream.absent)
            fewest = DSP_MIN(fewest, w->share.micro_steps);
    }
    if (l->config->boundary == DSP_BOUNDARY_MICRO_STEPS)
        return fewest == UINT64_MAX ? 0 : fewest;
    return l->config->boundary == DSP_BOUNDARY_TOKENS ? tokens : samples;
}
