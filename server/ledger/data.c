#include "server/ledger/data.h"

#include "common/fsm.h"

static const struct dsp_fsm_state states[] = {
    [DSP_LEDGER_LOADING] = {"loading", DSP_TO(DSP_LEDGER_WAITING)},
    [DSP_LEDGER_WAITING] = {"waiting", DSP_TO(DSP_LEDGER_RUNNING) | DSP_TO(DSP_LEDGER_ENDING)},
    [DSP_LEDGER_RUNNING] = {"running", DSP_TO(DSP_LEDGER_ENDING)},
    [DSP_LEDGER_ENDING] = {"ending", DSP_TO(DSP_LEDGER_ENDED)},
    [DSP_LEDGER_ENDED] = {"ended", 0},
};

/* Every move back to DSP_PHASE_ASSIGNING voids an attempt. */
static const struct dsp_fsm_state phases[] = {
    [DSP_PHASE_UNOPENED] = {"unopened", DSP_TO(DSP_PHASE_ASSIGNING)},
    [DSP_PHASE_ASSIGNING] = {"assigning", DSP_TO(DSP_PHASE_PUSHING)},
    [DSP_PHASE_PUSHING] = {"pushing", DSP_TO(DSP_PHASE_REDUCING) | DSP_TO(DSP_PHASE_ASSIGNING)},
    [DSP_PHASE_REDUCING] = {"reducing", DSP_TO(DSP_PHASE_INSPECTING) | DSP_TO(DSP_PHASE_REDUCED) |
                                            DSP_TO(DSP_PHASE_ASSIGNING)},
    [DSP_PHASE_INSPECTING] = {"inspecting", DSP_TO(DSP_PHASE_REDUCED) | DSP_TO(DSP_PHASE_ASSIGNING)},
    [DSP_PHASE_REDUCED] = {"reduced", DSP_TO(DSP_PHASE_UNOPENED) | DSP_TO(DSP_PHASE_ASSIGNING)},
};

void dsp_ledger_move(struct dsp_ledger *l, enum dsp_ledger_state state)
{
    DSP_FSM_MOVE(states, l->state, state);
}

void dsp_ledger_move_phase(struct dsp_ledger *l, enum dsp_phase phase)
{
    DSP_FSM_MOVE(phases, l->phase, phase);
}

void dsp_ledger_emit(struct dsp_ledger *l, struct dsp_action action)
{
    l->actions = dsp_reserve(l->actions, &l->action_capacity, l->action_count + 1, sizeof action);
    l->actions[l->action_count++] = action;
}

void dsp_ledger_begin_attempt(struct dsp_ledger *l)
{
    l->attempt = l->phase == DSP_PHASE_UNOPENED ? 0 : l->attempt + 1;
    dsp_ledger_move_phase(l, DSP_PHASE_ASSIGNING);
    for (size_t n = 0; n < l->worker_count; n++) {
        l->workers[n].share.push_parts = 0;
        l->workers[n].share.norm_is_due = false;
    }
    dsp_ledger_emit(
        l, (struct dsp_action){DSP_ACTION_BEGIN_ATTEMPT, .step = l->open.plan.step, .attempt = l->attempt});
}

void dsp_ledger_check_oversize(struct dsp_ledger *l, const struct dsp_samples *pending, const char *what)
{
    if (pending->longest <= l->max_token_cap)
        return;
    const struct dsp_sample *sample = &pending->items[pending->count - 1];
    while (sample->length < pending->longest)
        sample--;
    dsp_error_set(&l->failure, DSP_ERR_INPUT,
                  "%s %u has length %u, and no worker takes more than %u; raise --max-tokens or "
                  "dsparam.max_tokens, or set dsparam.oversize to \"skip\"",
                  what, sample->id, sample->length, l->max_token_cap);
}

void dsp_step_free(struct dsp_step *step)
{
    dsp_samples_free(&step->plan.samples);
    dsp_samples_free(&step->pending);
    dsp_samples_free(&step->suspects);
    free(step->outcomes);
    *step = (struct dsp_step){0};
}

/* Workers. */

void dsp_ledger_grant(struct dsp_ledger *l, uint32_t worker, struct dsp_lease lease)
{
    struct dsp_ledger_worker *w = &l->workers[worker];
    lease.id = ++l->serial;
    if (lease.kind != DSP_LEASE_CLAIM)
        lease.amount = (struct dsp_amount){lease.samples.count, lease.samples.tokens};
    for (size_t i = 0; l->crash_counts && i < lease.samples.count; i++)
        if (*dsp_ledger_crash_count(l, lease.kind, lease.samples.items[i]) > 0)
            lease.suspicion = DSP_SUSPECTED;
    if (lease.kind == DSP_LEASE_VALIDATION) {
        w->validation = lease;
    } else {
        DSP_ASSERT(w->lease_count < DSP_COUNT_OF(w->leases));
        w->leases[w->lease_count++] = lease;
    }
    dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_LEASE, worker, .lease = lease});
}

size_t dsp_ledger_leases_in(const struct dsp_ledger_worker *w, uint64_t step)
{
    size_t count = 0;
    for (size_t i = 0; i < w->lease_count; i++)
        count += w->leases[i].step == step;
    return count;
}

bool dsp_ledger_has_share(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return w->share.micro_steps > 0 || dsp_ledger_leases_in(w, l->open.plan.step) > 0;
}

double dsp_ledger_speed(const struct dsp_ledger_worker *w)
{
    return w->recent_seconds > 0 ? w->recent_tokens / w->recent_seconds : 0;
}

void dsp_share_clear(struct dsp_share *t)
{
    dsp_samples_free(&t->done);
    free(t->used);
    free(t->local_steps.items);
    *t = (struct dsp_share){0};
}

void dsp_ledger_clear_worker(struct dsp_ledger_worker *w)
{
    for (size_t i = 0; i < w->lease_count; i++)
        dsp_samples_free(&w->leases[i].samples);
    dsp_samples_free(&w->validation.samples);
    dsp_share_clear(&w->share);
    *w = (struct dsp_ledger_worker){0};
}

/* A reproducible job's lists are stacks of whole micro-batches. */
void dsp_ledger_put_back(const struct dsp_ledger *l, struct dsp_samples *list,
                         const struct dsp_samples *samples)
{
    if (l->config->local.steps > 0 && list != &l->open.suspects)
        dsp_stack_add(list, samples->items, samples->count);
    else
        (l->config->reproducible ? dsp_samples_prepend : dsp_pending_add)(list, samples->items,
                                                                          samples->count);
}

/* A worker's sum goes with it, so even the samples that it reported must be run again. */
static void take_back_samples(struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    dsp_ledger_put_back(l, &l->open.pending, &w->share.done);
    for (const struct dsp_lease *lease = w->leases; lease < w->leases + w->lease_count; lease++) {
        struct dsp_step *step = lease->step == l->open.plan.step ? &l->open : &l->next;
        dsp_ledger_put_back(l, lease->suspicion != DSP_UNSUSPECTED ? &step->suspects : &step->pending,
                            &lease->samples);
    }
}

/* Nobody else has a stream's samples, so others fill the step with their own. */
static void write_off_claims(struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    uint64_t lost = w->share.amount.samples + (w->stream.guesses ? 0 : w->stream.claim.samples);
    for (size_t i = 0; i < w->lease_count && !w->stream.guesses; i++)
        lost += w->leases[i].amount.samples;
    if (lost > 0 && !w->stream.rewinds) {
        l->lost_samples += lost;
        dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_LOST, .count = lost});
    }
    if (dsp_ledger_has_share(l, w))
        l->open.sealed = false;

    size_t unfinished = 0;
    for (size_t n = 0; n < l->worker_count; n++)
        unfinished += l->workers[n].live && !l->workers[n].stream.ended;
    if (!w->stream.ended && unfinished == 1)
        l->streams_missing = DSP_MAX(l->streams_missing, 1);
}

void dsp_ledger_remove_worker(struct dsp_ledger *l, uint32_t worker)
{
    struct dsp_ledger_worker *w = &l->workers[worker];
    DSP_ASSERT(w->live);
    if (l->state <= DSP_LEDGER_RUNNING) {
        (l->config->streamed ? write_off_claims : take_back_samples)(l, w);
        struct dsp_validation *v = &l->validation;
        dsp_pending_add(w->validation.suspicion != DSP_UNSUSPECTED ? &v->suspects : &v->pending,
                        w->validation.samples.items, w->validation.samples.count);

        /* A shard may have added part of its push, and the worker that redoes its samples may have pushed
         * already, so the attempt is void. */
        if (dsp_ledger_has_share(l, w) && l->phase >= DSP_PHASE_PUSHING)
            dsp_ledger_begin_attempt(l);
    }
    l->live_count--;
    l->guest_count -= w->is_guest;
    dsp_ledger_clear_worker(w);
}
