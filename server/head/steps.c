#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/log.h"
#include "server/head/internal.h"

#define OVERSLEPT_S 0.5 /* A timer this late means that the whole job may have been suspended. */

/* The ledger's actions. */

static void send_lease(struct dsp_member *m, const struct dsp_lease *lease)
{
    Dsp__Lease message = DSP__LEASE__INIT;
    message.id = lease->id;
    message.kind = lease->kind;
    message.max_length = lease->max_length;
    message.n_samples = lease->samples.count;
    message.samples = dsp_alloc(lease->samples.count, sizeof *message.samples);
    for (size_t i = 0; i < lease->samples.count; i++)
        message.samples[i] = lease->samples.items[i].id;
    dsp_channel_post(m->channel, DSP_FRAME(LEASE, lease, &message),
                     &(struct dsp_stamp){m->head->incarnation, lease->step, .credential = m->credential});
    free(message.samples);
}

static void gather(struct dsp_head *h)
{
    dsp_watch_set_epoch(h, h->ledger.open.plan.epoch);
    h->buffers_asked = false;
    for (size_t w = 0; w < h->ledger.account_count; w++) {
        if (h->workers[w]) {
            h->workers[w]->parts_in = 0;
            dsp_user_states_clear(&h->workers[w]->states);
        }
    }
}

/* Workers are asked in the order of their numbers. */
static void ask(struct dsp_head *h, const struct dsp_action *a)
{
    dsp_debug("asking worker %s to push step %" PRIu64 ", attempt %u", h->workers[a->worker]->name, a->step,
              a->attempt + 1);
    Dsp__Push message = DSP__PUSH__INIT;
    message.with_buffers = !h->buffers_asked;
    h->buffers_asked = true;
    dsp_member_send(h->workers[a->worker], DSP_FRAME(PUSH, push, &message), a->step, a->attempt);
}

static void measure(struct dsp_head *h, const struct dsp_action *a)
{
    struct dsp_stamp stamp = {.step = a->step, .attempt = a->attempt};
    dsp_crew_await(&h->crew, DSP__NOTICE__WHAT_REDUCED, stamp);
    dsp_crew_order_all(h, DSP_ORDER(REDUCE, reduce, &(Dsp__Empty)DSP__EMPTY__INIT), stamp);
}

static void commit(struct dsp_head *h)
{
    const struct dsp_commit *c = &h->ledger.commit;
    double lr = dsp_update_begin(h);
    dsp_record_begin(h, lr);
    for (size_t w = c->worker_count; w-- > 0;) /* The lowest number has the last word. */
        if (h->workers[w])
            dsp_user_states_move(&h->states, &h->workers[w]->states, NULL);

    Dsp__Commit message = DSP__COMMIT__INIT;
    message.loss_scale = dsp_loss_scale_value(&h->ledger.loss_scale);
    message.not_finite = c->verdict == DSP_VERDICT_NOT_FINITE;
    message.updates = h->ledger.updates;
    for (size_t w = 0; w < c->worker_count; w++) {
        message.record_follows = h->workers[w] == h->watch.main;
        if (h->workers[w] && h->workers[w]->stage == DSP_STAGE_WORKING)
            dsp_member_send(h->workers[w], DSP_FRAME(COMMIT, commit, &message), c->plan.step, 0);
    }
    if (!message.not_finite)
        h->suspect[0] = '\0';
}

static void evict(struct dsp_member *m, const char *reason)
{
    struct dsp_error why;
    dsp_error_set(&why, DSP_ERR_LOST, "evicted, because %s", reason);
    dsp_member_dismiss(m, &why);
}

static void end(struct dsp_head *h)
{
    struct dsp_error outcome = h->ledger.failure;
    int64_t max_steps = h->ledger.config->max_steps;
    bool ran_dry = !h->stopped && (max_steps == 0 || h->ledger.committed < (uint64_t)max_steps);
    if (outcome.code == DSP_OK && ran_dry)
        outcome = h->stream_fault;
    bool untrained = outcome.code == DSP_OK && !h->stopped && h->ledger.committed == 0;
    if (untrained && h->setup.resume)
        dsp_error_set(&outcome, DSP_ERR_TRAINING, "it went back to step 0, and its streams had nothing left");
    else if (untrained)
        dsp_warn("nothing was trained: every stream was empty");
    if (outcome.code == DSP_OK && h->ledger.validation.active)
        dsp_warn("step %" PRIu64 " was not validated to the end", h->ledger.committed);
    if (outcome.code == DSP_ERR_TRAINING && h->suspect[0])
        dsp_error_set(&outcome, outcome.code, "%s; worker %s had a gradient that was not finite",
                      outcome.text, h->suspect);
    if (h->ledger.planner.oversize > 0)
        dsp_warn("%" PRIu64 " skipped in all, for being longer than any worker takes",
                 h->ledger.planner.oversize);
    if (h->ledger.updates < h->ledger.committed)
        dsp_warn("%" PRIu64 " of %" PRIu64 " steps were skipped", h->ledger.committed - h->ledger.updates,
                 h->ledger.committed);
    dsp_head_conclude(h, &outcome);
}

static void perform(struct dsp_head *h, const struct dsp_action *a)
{
    switch (a->kind) {
    case DSP_ACTION_GATHER:
        gather(h);
        break;
    case DSP_ACTION_LEASE:
        send_lease(h->workers[a->worker], &a->lease);
        break;
    case DSP_ACTION_ASK:
        ask(h, a);
        break;
    case DSP_ACTION_MEASURE:
        measure(h, a);
        break;
    case DSP_ACTION_COMMIT:
        commit(h);
        break;
    case DSP_ACTION_SCORE:
        dsp_record_score(h, &a->score);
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
                 h->workers[a->worker]->name);
        break;
    case DSP_ACTION_EVICT:
        evict(h->workers[a->worker], a->why);
        break;
    case DSP_ACTION_RELEASE:
        dsp_member_dismiss(h->workers[a->worker], &dsp_drained);
        break;
    case DSP_ACTION_END:
        end(h);
        break;
    }
}

static void on_deadline(uv_timer_t *timer)
{
    struct dsp_head *h = timer->data;
    bool overslept = dsp_now_s() > h->ledger_deadline_s + OVERSLEPT_S;
    dsp_head_tell(h, (struct dsp_event){.kind = overslept ? DSP_EVENT_WOKE : DSP_EVENT_TICK});
}

void dsp_head_tell(struct dsp_head *h, struct dsp_event event)
{
    event.now_s = dsp_now_s();
    dsp_ledger_apply(&h->ledger, &event);
    h->telling = true;
    for (const struct dsp_action *a; (a = dsp_ledger_next_action(&h->ledger));)
        perform(h, a);
    h->telling = false;
    if (h->watch.vacant)
        dsp_watch_elect(h);
    dsp_saving_start_if_wanted(h);

    /* A timer that is early costs one idle tick, so it is only ever moved forward. The millisecond gives the
     * rest of the loop a turn between the slices of a long plan. */
    double deadline_s = dsp_ledger_deadline(&h->ledger);
    bool covered = uv_is_active((uv_handle_t *)&h->deadline) && h->ledger_deadline_s <= deadline_s;
    if (h->state == DSP_HEAD_LIVE && isfinite(deadline_s) && !covered) {
        h->ledger_deadline_s = deadline_s;
        dsp_head_set_deadline(h, on_deadline, fmax(deadline_s - event.now_s, 0.001));
    }
}

/* What the ledger waits for. */

bool dsp_steps_is_gathering(const struct dsp_head *h, struct dsp_stamp stamp)
{
    const struct dsp_ledger *l = &h->ledger;
    if (!h->founded)
        return stamp.step == 0 && !h->setup.resume;
    return l->phase == DSP_PHASE_ASKED && stamp.step == l->open.plan.step && stamp.attempt == l->attempt;
}

void dsp_steps_on_part(struct dsp_member *m, struct dsp_stamp stamp)
{
    struct dsp_head *h = m->head;
    if (!dsp_steps_is_gathering(h, stamp) || ++m->parts_in != h->crew.count + 1)
        return;
    if (m->stage == DSP_STAGE_WORKING) {
        dsp_head_tell(h, (struct dsp_event){DSP_EVENT_PUSHED, .worker = m->worker, .step = stamp.step,
                                            .attempt = stamp.attempt});
    } else {
        h->supplied = true;
        dsp_founding_finish_if_whole(h);
    }
}

void dsp_steps_on_measured(struct dsp_head *h)
{
    struct dsp_event event = {DSP_EVENT_MEASURED, .step = h->crew.stamp.step,
                              .attempt = h->crew.stamp.attempt};
    for (size_t shard = 0; shard < h->crew.count; shard++) {
        const Dsp__Norms *norms = h->crew.seats[shard].answer->reduced;
        for (size_t i = 0; i < norms->n_squares; i++)
            event.squared_norm += norms->squares[i];
    }
    dsp_saving_gate_commit(h, event);
}

void dsp_steps_on_updated(struct dsp_head *h)
{
    if (h->crew.holds_model) {
        dsp_record_finish(h);
        dsp_saving_after_step(h);
    }
    dsp_head_tell(h, (struct dsp_event){.kind = DSP_EVENT_APPLIED});
}
