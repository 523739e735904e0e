#include "server/head/steps.h"

#include <float.h>

#include "common/log.h"
#include "proto/loop.h"
#include "server/head/decision.h"
#include "server/head/findings.h"
#include "server/head/guests.h"
#include "server/ledger/following.h"

static const struct dsp_error drained = {DSP_RELEASED, "it was drained"};

void dsp_steps_drop_ledger(struct dsp_steps *s)
{
    dsp_ledger_free(&s->ledger);
    s->ledger = (struct dsp_ledger){.committed = dsp_steps_confirmed(s), .updates = s->ledger.updates};
    s->is_unconfirmed = false;
    dsp_rates_end_step(&s->rates);
    s->drift.comparing = s->followers.layout_requested = false;
    uv_timer_stop(&s->tick);
}

void dsp_steps_open_ledger(struct dsp_steps *s)
{
    const struct dsp_spec *spec = s->spec;
    dsp_steps_drop_ledger(s);
    /* A push arrives in a part for each shard, and one more at the head, which has the worker's user state.
     */
    dsp_ledger_init(&s->ledger, &(struct dsp_ledger_setup){
                                    &spec->config, s->quorum, spec->layout.tensor_count,
                                    .push_parts = (uint32_t)dsp_shards_to_use(s->shards, &spec->layout) + 1,
                                    spec->lengths, spec->length_count, (uint32_t)spec->data->sample_count,
                                    spec->set_sizes, spec->data->n_sets, s->changes->paused});
}

/* 1. An attempt begins, and samples are leased. */

static void take_rate_change(struct dsp_steps *s, uint64_t step)
{
    const struct dsp_change *change = dsp_change_log_rate_at(s->changes, step);
    if (change && change->rates && !dsp_rates_fit(change->rates, s->spec->manifest->n_groups))
        dsp_warn("the rates that " DSP_CHANGES_FILE " has for step %" PRIu64
                 " are ignored: they are for other parameter groups",
                 step);
    else if (change)
        dsp_rates_set(&s->rates, change->rates);
}

static void begin_attempt(struct dsp_steps *s)
{
    if (s->spec->config.local.steps > 0) /* A round needs its rates before its commit. */
        take_rate_change(s, s->ledger.open.plan.step);
    dsp_main_role_set_epoch(&s->main_role, s->ledger.open.plan.epoch);
    s->buffers_requested = false;
    for (size_t n = 0; n < s->ledger.worker_count; n++)
        if (s->workers->by_number[n])
            dsp_user_states_clear(&s->workers->by_number[n]->pushed);
}

void dsp_steps_on_claim(struct dsp_steps *s, const struct dsp_worker_entry *w, const Dsp__Claim *claim)
{
    if (claim->fault[0]) {
        const struct dsp_error *fault =
            DSP_ERROR(DSP_ERR_INPUT, "the stream of worker %s broke off: %s", w->name, claim->fault);
        dsp_warn("%s", fault->text);
        s->stream_fault = dsp_worker_entry_is_guest(w) ? s->stream_fault : *fault;
    }
    enum dsp_event_kind kind =
        claim->samples > 0 || claim->guess ? DSP_EVENT_CLAIMED : DSP_EVENT_STREAM_ENDED;
    dsp_steps_apply_to(
        s, w, (struct dsp_event){kind, .claim = {claim->samples, claim->tokens}, .guess = claim->guess});
}

static void send_lease(const struct dsp_steps *s, const struct dsp_worker_entry *w,
                       const struct dsp_lease *lease)
{
    Dsp__Lease message = {DSP_MESSAGE(lease),
                          .id = lease->id,
                          .kind = lease->kind,
                          .max_length = lease->max_length,
                          .n_samples = lease->samples.count,
                          .has_suspects = lease->suspicion != DSP_UNSUSPECTED,
                          .local_step = lease->local_step,
                          .last_step = lease->local_step ? s->ledger.open.plan.last_step : 0};
    if (lease->begins_local_step)
        message.settings = dsp_rates_local_settings(
            &s->rates, s->spec, s->ledger.updates + lease->local_step - s->ledger.committed);
    DSP_AUTOFREE uint32_t *ids = message.samples = dsp_alloc(lease->samples.count, sizeof *ids);
    for (size_t i = 0; i < lease->samples.count; i++)
        ids[i] = lease->samples.items[i].id;
    if (w->conn->channel)
        dsp_channel_post(
            w->conn->channel, DSP_FRAME(LEASE, lease, &message),
            &(struct dsp_stamp){w->stamp.incarnation, lease->step, .credential = w->stamp.credential});
    dsp_message_free(message.settings);
}

/* 2. Workers accumulate, and report on each lease. */

/* fmax() also turns NaN into 0. */
static struct dsp_transfer_times read_times(const Dsp__TransferTimes *t)
{
    return t ? (struct dsp_transfer_times){fmin(fmax(t->pull_s, 0), FLT_MAX),
                                           fmin(fmax(t->push_s, 0), FLT_MAX),
                                           fmin(fmax(t->round_trip_s, 0), FLT_MAX)}
             : (struct dsp_transfer_times){0};
}

static void note_bytes(struct dsp_worker_entry *w, const Dsp__TransferTimes *t)
{
    w->bytes_sent = t ? DSP_MIN(t->bytes_sent, INT64_MAX) : 0;
    w->bytes_received = t ? DSP_MIN(t->bytes_received, INT64_MAX) : 0;
}

void dsp_steps_on_ready(struct dsp_worker_entry *w, const Dsp__TransferTimes *times)
{
    note_bytes(w, times);
    w->estimate = read_times(times);
}

enum dsp_status dsp_steps_on_report(struct dsp_steps *s, struct dsp_worker_entry *w,
                                    const Dsp__Report *report, struct dsp_error *err)
{
    size_t tensor_count = s->spec->layout.tensor_count;
    if (report->used.len != 0 && report->used.len != tensor_count)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it reported on %zu tensors of %zu", report->used.len,
                        tensor_count);
    /* Only streams that each give a step the same number of micro-batches have them in an order. So
     * do a round's local steps. */
    bool ordered = s->spec->config.streamed && s->spec->config.boundary == DSP_BOUNDARY_MICRO_STEPS &&
                   w->number < s->ledger.worker_count;
    DSP_TRY(dsp_rates_take_report(
        &s->rates, s->spec, report,
        ordered ? s->ledger.workers[w->number].share.micro_steps : report->local_step, err));
    note_bytes(w, report->transfers);
    if (report->withholds_state && w->state_withheld == DSP_STATE_NOT_WITHHELD)
        w->state_withheld = DSP_STATE_WITHHELD;
    const uint8_t *used = report->used.len ? report->used.data : NULL;
    struct dsp_report facts = {report->lease,
                               report->weight,
                               report->loss_sum,
                               report->seconds,
                               used,
                               .correct = report->correct,
                               report->tokens,
                               report->samples,
                               read_times(report->transfers),
                               report->local_step,
                               report->begins_local_step};
    dsp_steps_apply_to(s, w, (struct dsp_event){DSP_EVENT_REPORTED, .report = facts});
    return DSP_OK;
}

/* 3. Pushes are requested as soon as the last sample is leased, which is before the last reports come. The
 * gradients go to the shards, and only the user state comes here. dispatch.c tells the ledger of each part.
 */

/* If every worker's buffers are spoilt, the samples did it, as they would in one process. */
static bool may_supply_buffers(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    if (w->buffers_spoilt)
        DSP_EACH_WORKER(other, s->workers)
            if (other->state == DSP_ENTRY_WORKING && !other->buffers_spoilt &&
                !dsp_worker_entry_is_guest(other))
                return false;
    return !dsp_worker_entry_is_guest(w);
}

/* Workers are asked in the order of their numbers, so the job's buffers are the lowest-numbered worker's. */
static void request_push(struct dsp_steps *s, struct dsp_worker_entry *w, const struct dsp_action *a)
{
    dsp_debug("asking worker %s to push step %" PRIu64 ", attempt %u", w->name, a->step, a->attempt + 1);
    Dsp__PushRequest message = {DSP_MESSAGE(push_request),
                                .with_buffers = !s->buffers_requested && may_supply_buffers(s, w)};
    message.through_relays =
        dsp_nodes_join_sum(&s->nodes, w, (struct dsp_stamp){.step = a->step, .attempt = a->attempt});
    s->buffers_requested |= message.with_buffers;
    dsp_worker_entry_send(w, DSP_FRAME(PUSH_REQUEST, push_request, &message), a->step, a->attempt);
}

enum dsp_status dsp_steps_on_user_state(struct dsp_steps *s, struct dsp_worker_entry *w,
                                        const Dsp__UserState *piece, struct dsp_stamp stamp,
                                        struct dsp_error *err)
{
    const struct dsp_ledger *l = &s->ledger;
    if (piece->at_once) {
        DSP_TRY(dsp_user_states_receive(&w->at_once, piece, w->name, err));
        dsp_user_states_move(&s->workers->user_states, &w->at_once, NULL);
        return DSP_OK;
    }
    bool is_initial = !dsp_ledger_is_loaded(l) && stamp.step == 0;
    bool is_current =
        l->phase == DSP_PHASE_PUSHING && stamp.step == l->open.plan.step && stamp.attempt == l->attempt;
    return is_initial || is_current ? dsp_user_states_receive(&w->pushed, piece, w->name, err) : DSP_OK;
}

/* A second one would pass for a shard's part of the push. */
enum dsp_status dsp_steps_on_push_sent(struct dsp_worker_entry *w, const Dsp__Metrics *metrics,
                                       struct dsp_stamp stamp, struct dsp_error *err)
{
    if (stamp.step < w->push_sent.step ||
        (stamp.step == w->push_sent.step && stamp.attempt < w->push_sent.attempt))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it pushed step %" PRIu64 " twice", stamp.step);
    w->push_sent = (struct dsp_stamp){.step = stamp.step, .attempt = stamp.attempt + 1};
    dsp_metrics_clear(&w->metrics);
    for (size_t i = 0; i < metrics->n_items; i++)
        DSP_TRY(dsp_metrics_add(&w->metrics, metrics->items[i]->name, metrics->items[i]->sum, err));
    return DSP_OK;
}

/* 4. The shards reduce the sum, and the ledger is given its norm. It may then ask for each worker's. */

static void reduce(struct dsp_steps *s, const struct dsp_action *a)
{
    for (size_t shard = 0; shard < s->shards->used; shard++) {
        const struct dsp_slice *slice = &s->shards->primaries[shard].slice;
        dsp_shards_ask(s->shards, shard, DSP_EMPTY_COMMAND(REDUCE, reduce),
                       (struct dsp_stamp){.step = a->step, .attempt = a->attempt},
                       dsp_ceil_div(slice->count, dsp_store_norm_length(s->spec->layout.norm_block, slice)));
    }
}

/* The norms are added in the order of the vector, which a reproducible job has on any number of shards. */
void dsp_steps_on_reduced(struct dsp_steps *s)
{
    struct dsp_event event = {DSP_EVENT_REDUCED, .step = s->shards->stamp.step,
                              .attempt = s->shards->stamp.attempt};
    const struct dsp_slice *cut = &s->shards->primaries->slice;
    size_t length = dsp_store_norm_length(s->spec->layout.norm_block, cut);
    for (size_t at = 0; at < cut->total; at += length) {
        const Dsp__Norms *norms = s->shards->primaries[dsp_slice_owner(cut, at)].answer->reduced;
        event.squared_norm += norms->squares[dsp_vector_stretch(cut, at).in_slice / length];
    }
    dsp_steps_apply(s, event);
}

static void note_not_finite(struct dsp_steps *s, struct dsp_worker_entry *w, const struct dsp_action *a)
{
    w->buffers_spoilt |= a->finding.measure == DSP_MEASURE_LOSS;
    memcpy(s->not_finite_worker, w->name, sizeof w->name);
    if (s->ledger.loss_scale.window == 0)
        dsp_warn("the gradient of worker %s was not finite in step %" PRIu64, w->name, a->step);
}

/* 5. The ledger commits. The shards are told to update, and the workers to drop their sums. Workers get the
 * new parameters from the shards, in answer to the pulls that followed their pushes. */

static void send_commit(const struct dsp_steps *s, const struct dsp_worker_entry *w,
                        const struct dsp_commit *c)
{
    Dsp__Commit message = {DSP_MESSAGE(commit), .loss_scale = dsp_loss_scale_value(&s->ledger.loss_scale),
                           .updates = s->ledger.updates, .record_follows = c && w == s->main_role.worker};
    dsp_worker_entry_send(w, DSP_FRAME(COMMIT, commit, &message), s->ledger.committed, 0);
}

static void commit(struct dsp_steps *s, const struct dsp_commit *c)
{
    const struct dsp_config *config = &s->spec->config;
    dsp_rates_commit(&s->rates, s->spec);
    take_rate_change(s, c->plan.step);
    s->order = dsp_update_plan(s->spec, &s->rates, c);
    s->followers.origin = s->shards->incarnation;
    s->is_unconfirmed = s->shards->has_replicas;
    if (s->is_unconfirmed)
        dsp_workers_cork(s->workers, true);
    else
        dsp_update_send(s->spec, s->shards, s->order);
    uint64_t update = c->update + dsp_plan_steps(&c->plan) - 1;
    dsp_step_log_begin_record(&s->log, &s->ledger, s->workers,
                              dsp_config_scripts_update(config)
                                  ? NAN
                                  : dsp_rates_at(&s->rates, config, &config->optimizer, 0, update).lr);
    dsp_rates_end_step(&s->rates);
    dsp_guests_warn_of_withheld_state(s->workers, c);
    /* The lowest-numbered worker's user state has the last word. */
    for (size_t n = c->worker_count; n-- > 0;) {
        struct dsp_worker_entry *w = s->workers->by_number[n];
        if (w && w->state == DSP_ENTRY_WORKING) {
            dsp_user_states_move(&s->workers->user_states, &w->pushed,
                                 may_supply_buffers(s, w) ? NULL : dsp_user_state_is_blob);
            send_commit(s, w, c);
        }
    }
    if (c->verdict != DSP_VERDICT_NOT_FINITE)
        s->not_finite_worker[0] = '\0';
    if (s->is_unconfirmed)
        dsp_decision_record(s);
}

void dsp_steps_confirm(struct dsp_steps *s)
{
    s->is_unconfirmed = false;
    dsp_update_send(s->spec, s->shards, s->order);
    dsp_workers_cork(s->workers, false);
}

/* 6. Every shard has updated. The step's record goes to the main worker, which acknowledges it, and to the
 * disk. */

static void tell_flow_control(struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    if (w)
        dsp_steps_apply_to(
            s, w,
            (struct dsp_event){DSP_EVENT_FLOW_CONTROL, .flow = dsp_main_role_flow_of(&s->main_role, w)});
}

void dsp_steps_on_updated(struct dsp_steps *s)
{
    dsp_step_log_complete_record(&s->log, &s->ledger, s->shards);
    if (s->followers.resumed_at_ms > 0)
        json_object_set_new(s->log.record, "resumed_at_ms",
                            json_integer((json_int_t)s->followers.resumed_at_ms));
    tell_flow_control(s, dsp_main_role_publish(&s->main_role, s->log.record, s->rates.by_hand));
    dsp_followers_send_end(&s->followers, dsp_drift_begin_comparison(&s->drift));
    if (dsp_decision_is_recorded(s))
        dsp_commit_record_stage_step(&s->record, s->ledger.committed, dsp_step_log_line(&s->log, &s->ledger));
    dsp_step_log_write_record(&s->log, &s->ledger);
    dsp_steps_apply(s, (struct dsp_event){.kind = DSP_EVENT_UPDATED});
}

void dsp_steps_on_step_done(struct dsp_steps *s, struct dsp_worker_entry *w, uint64_t step,
                            const Dsp__StepDone *done)
{
    dsp_drift_take_digest(&s->drift, w, step, done);
    dsp_steps_apply_to(s, w, (struct dsp_event){DSP_EVENT_STEP_DONE, .step = step});
    if (s->spec->config.update_on_workers && step == s->ledger.committed &&
        dsp_following_all_done(&s->ledger))
        dsp_shards_send_all(s->shards, DSP_EMPTY_COMMAND(DISCARD, discard), (struct dsp_stamp){.step = step});
}

void dsp_steps_on_flow_control(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__FlowControl *flow)
{
    dsp_main_role_take_flow_control(&s->main_role, w, flow);
    tell_flow_control(s, w);
}

/* Driving the ledger. */

static void log_left_out(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    DSP_AUTOFREE char *why = dsp_findings_why_left_out(&s->ledger.workers[w->number]);
    if (why)
        dsp_log("worker %s gets no share for now: %s", w->name, why);
}

static void write_score(struct dsp_steps *s, const struct dsp_score *score)
{
    char *line = dsp_step_log_write_score(&s->log, s->spec->data->sets[score->set]->name, score);
    if (dsp_decision_is_recorded(s))
        dsp_commit_record_stage_score(&s->record, score->step, score->set, line);
    else
        free(line);
}

static void perform(struct dsp_steps *s, const struct dsp_action *a)
{
    struct dsp_worker_entry *w = s->workers->by_number[a->worker];
    switch (a->kind) {
    case DSP_ACTION_BEGIN_ATTEMPT:
        begin_attempt(s);
        break;
    case DSP_ACTION_BEGIN_STEP:
        dsp_followers_send_begin(&s->followers, NULL);
        break;
    case DSP_ACTION_LEASE:
        send_lease(s, w, &a->lease);
        break;
    case DSP_ACTION_REQUEST_PUSH:
        request_push(s, w, a);
        break;
    case DSP_ACTION_REDUCE:
        reduce(s, a);
        break;
    case DSP_ACTION_REQUEST_NORM:
        dsp_worker_entry_send(w, DSP_EMPTY_FRAME(NORM_REQUEST, norm_request), a->step, a->attempt);
        break;
    case DSP_ACTION_NOT_FINITE:
        note_not_finite(s, w, a);
        break;
    case DSP_ACTION_DROP_SUM:
        dsp_findings_drop_sum(s->workers, w, a);
        break;
    case DSP_ACTION_BLAME:
        dsp_findings_blame(s->workers, w, a);
        break;
    case DSP_ACTION_CONVICT:
        dsp_findings_convict(w, a);
        break;
    case DSP_ACTION_TOO_SLOW:
        log_left_out(s, w);
        break;
    case DSP_ACTION_COMMIT:
        commit(s, a->commit);
        break;
    case DSP_ACTION_SCORE:
        write_score(s, &a->score);
        break;
    case DSP_ACTION_DROPPED:
        dsp_log("the last samples of an epoch do not fill a step: %zu dropped (dsparam.drop_last)", a->count);
        break;
    case DSP_ACTION_LOST:
        dsp_warn("the samples that its stream had not committed went with it: %zu lost", a->count);
        break;
    case DSP_ACTION_ABSENT:
        dsp_warn("the stream of worker %s has kept others waiting for dsparam.stream_timeout_s; steps close "
                 "without it until it has data",
                 w->name);
        break;
    case DSP_ACTION_EVICT:
        dsp_conn_close(w->conn, DSP_ERROR(DSP_ERR_LOST, "evicted, because %s", a->why));
        break;
    case DSP_ACTION_RELEASE:
        dsp_conn_close(w->conn, &drained);
        break;
    case DSP_ACTION_END:
        dsp_events_post(s->events, (struct dsp_head_event){.kind = DSP_HEAD_LEDGER_ENDED});
        break;
    }
}

static void on_timer(uv_timer_t *timer)
{
    dsp_events_deliver(DSP_OWNER_OF(timer, struct dsp_steps, tick)->events,
                       (struct dsp_head_event){.kind = DSP_HEAD_TICK});
}

void dsp_steps_on_tick(struct dsp_steps *s)
{
    dsp_steps_apply(s,
                    (struct dsp_event){.kind = dsp_now_s() > s->tick_s + DSP_OVERSLEPT_S ? DSP_EVENT_WOKE
                                                                                         : DSP_EVENT_TICK});
}

void dsp_steps_apply(struct dsp_steps *s, struct dsp_event event)
{
    struct dsp_ledger *l = &s->ledger;
    bool had_started = l->state >= DSP_LEDGER_RUNNING;
    event.now_s = dsp_now_s();
    dsp_ledger_apply(l, &event);
    for (const struct dsp_action *a; (a = dsp_ledger_next_action(l));)
        perform(s, a);
    dsp_nodes_send_sums(&s->nodes);
    if (!had_started && l->state == DSP_LEDGER_RUNNING)
        dsp_events_post(s->events, (struct dsp_head_event){.kind = DSP_HEAD_LEDGER_STARTED});

    /* A timer that is early costs one idle tick, so it is only ever moved to an earlier time. The millisecond
     * gives the rest of the loop a turn between the slices of a long plan. */
    if (isfinite(l->deadline_s) && !(uv_is_active((uv_handle_t *)&s->tick) && s->tick_s <= l->deadline_s)) {
        s->tick_s = l->deadline_s;
        dsp_timer_start(&s->tick, on_timer, fmax(l->deadline_s - event.now_s, 0.001));
    }
}

void dsp_steps_apply_to(struct dsp_steps *s, const struct dsp_worker_entry *w, struct dsp_event event)
{
    event.worker = w->number;
    if (w->number < s->ledger.worker_count && s->ledger.workers[w->number].live)
        dsp_steps_apply(s, event);
}

/* Workers come and go. */

void dsp_steps_add_worker(struct dsp_steps *s, struct dsp_worker_entry *w)
{
    /* A job that is new has yet to save step 0, whatever a worker had begun in an earlier one. */
    bool in_step = w->join->in_step && !dsp_worker_entry_is_guest(w) && w->state != DSP_ENTRY_NEWCOMER &&
                   s->followers.saved_step != DSP_NO_VERSION;
    dsp_workers_move(s->workers, w, DSP_ENTRY_WORKING);
    w->joined_step = s->ledger.committed;
    w->flow.epoch_limit =
        DSP_MIN(w->flow.epoch_limit, s->main_role.epoch + 1); /* The job may have rolled back. */
    send_commit(s, w, NULL);                                  /* This tells it the step and the loss scale. */
    if (s->ledger.open.begun)
        dsp_followers_send_begin(&s->followers, w);
    dsp_steps_apply(s, (struct dsp_event){DSP_EVENT_JOINED, .worker = w->number, .caps = w->caps,
                                          .limit = dsp_change_log_limit(s->changes, w->name),
                                          .rewinds = w->join->rewinds, .on_probation = w->on_probation,
                                          .transfers = w->estimate, .follows = w->join->follows,
                                          .is_guest = dsp_worker_entry_is_guest(w), .in_step = in_step,
                                          .flow = dsp_main_role_flow_of(&s->main_role, w)});
}

void dsp_steps_drain_worker(struct dsp_steps *s, struct dsp_worker_entry *w)
{
    if (w->state != DSP_ENTRY_WORKING) {
        dsp_conn_close(w->conn, &drained);
        return;
    }
    dsp_worker_entry_send(w, DSP_EMPTY_FRAME(DRAIN, drain), 0, 0);
    dsp_steps_apply_to(s, w, (struct dsp_event){.kind = DSP_EVENT_DRAIN});
}

/* A worker that is frozen may never read its last frame, so its credential is remembered too. */
void dsp_steps_evict_worker(struct dsp_steps *s, struct dsp_worker_entry *w)
{
    struct dsp_fault_record *r = dsp_faults_add(&s->workers->faults, dsp_workers_name_of(s->workers, w).text,
                                                s->ledger.committed + 1, DSP_EVICTED_ON_REQUEST);
    r->eviction = (struct dsp_eviction){w->stamp.credential, .pid = w->join->pid};
    snprintf(r->eviction.host, sizeof r->eviction.host, "%s", w->join->host);
    dsp_conn_close(w->conn, &(struct dsp_error){DSP_RELEASED, DSP_EVICTED_ON_REQUEST});
}

static void warn_if_stranded(const struct dsp_steps *s)
{
    const struct dsp_ledger *l = &s->ledger;
    uint32_t cap = 0;
    for (size_t n = 0; n < l->worker_count; n++)
        cap = DSP_MAX(cap, l->workers[n].caps.tokens);
    if (cap == 0 && !l->config->update_on_workers)
        dsp_warn("no worker is left; the job goes on when one joins");
    else if (cap > 0 && cap < DSP_MIN(s->spec->longest, l->max_token_cap))
        dsp_warn("no worker that is left takes more than %u; at a longer sample, the job will wait for one "
                 "that does",
                 cap);
}

/* The successor is elected first, so that the ledger never goes on for want of a main worker. */
void dsp_steps_remove_worker(struct dsp_steps *s, struct dsp_worker_entry *w, bool elect)
{
    if (w == s->main_role.worker) {
        s->main_role.worker = NULL;
        tell_flow_control(s, elect ? dsp_main_role_elect(&s->main_role) : NULL);
    }
    /* A timeout says nothing of the sample, since no sample can silence the thread that sends heartbeats. */
    enum dsp_status code = w->conn->why_closed.code;
    dsp_steps_apply_to(s, w,
                       (struct dsp_event){.kind = code == DSP_RELEASED || code == DSP_ERR_TIMEOUT
                                                      ? DSP_EVENT_LEFT
                                                      : DSP_EVENT_CRASHED});
    if (w->state == DSP_ENTRY_WORKING && s->ledger.state == DSP_LEDGER_RUNNING)
        warn_if_stranded(s);
    if (w->stamp.credential)
        dsp_shards_send_all(s->shards, DSP_EMPTY_COMMAND(REVOKE, revoke), w->stamp);
    dsp_nodes_remove_worker(&s->nodes, w);
    dsp_workers_remove(s->workers, w);
}

/* The end. */

struct dsp_error dsp_steps_conclude(const struct dsp_steps *s, bool stopped_on_request, bool resumed)
{
    const struct dsp_ledger *l = &s->ledger;
    struct dsp_error outcome = l->failure;
    bool ran_dry =
        !stopped_on_request && (l->config->max_steps == 0 || l->committed < (uint64_t)l->config->max_steps);
    if (outcome.code == DSP_OK && ran_dry)
        outcome = s->stream_fault;
    bool untrained = outcome.code == DSP_OK && !stopped_on_request && l->committed == 0;
    if (untrained && resumed)
        dsp_error_set(&outcome, DSP_ERR_TRAINING, "it went back to step 0, and its streams had nothing left");
    else if (untrained)
        dsp_warn("nothing was trained: every stream was empty");
    if (outcome.code == DSP_OK && l->validation.active)
        dsp_warn("step %" PRIu64 " was not validated to the end", l->committed);
    if (outcome.code == DSP_ERR_TRAINING && s->not_finite_worker[0])
        dsp_error_set(&outcome, outcome.code, "%s; worker %s had a gradient that was not finite",
                      outcome.text, s->not_finite_worker);
    if (l->planner.oversize > 0)
        dsp_warn("%" PRIu64 " skipped in all, for being longer than any worker takes", l->planner.oversize);
    if (l->updates < l->committed)
        dsp_warn("%" PRIu64 " of %" PRIu64 " steps were skipped", l->committed - l->updates, l->committed);
    return outcome;
}
