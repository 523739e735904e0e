#include "worker/lib/rounds.h"

#include "common/fsm.h"

#define TO(state) DSP_TO(DSP_ROUNDS_##state)

/* A caller that has closed a round begins its last step again if it gets samples that are to be redone. */
static const struct dsp_fsm_state states[] = {
    [DSP_ROUNDS_UNFOLLOWED] = {"unfollowed", 0},
    [DSP_ROUNDS_BETWEEN] = {"between", TO(INSIDE)},
    [DSP_ROUNDS_INSIDE] = {"inside", TO(ENDING) | TO(CLOSING) | TO(ABANDONED)},
    [DSP_ROUNDS_ABANDONED] = {"abandoned", TO(ENDING)},
    [DSP_ROUNDS_ENDING] = {"ending", TO(BETWEEN)},
    [DSP_ROUNDS_CLOSING] = {"closing", TO(CLOSED)},
    [DSP_ROUNDS_CLOSED] = {"closed", TO(BETWEEN) | TO(INSIDE)},
};

static struct dsp_session *session_of(const struct dsp_rounds *r)
{
    return r->sum->exchange->session;
}

/* Makes a call that takes `&err` without the lock, so that heartbeats go on. */
#define COMPUTE(r, call)                             \
    do {                                             \
        struct dsp_error err;                        \
        dsp_progress_leave(session_of(r)->progress); \
        enum dsp_status status = (call);             \
        dsp_progress_enter(session_of(r)->progress); \
        if (status != DSP_OK)                        \
            dsp_session_end(session_of(r), &err);    \
    } while (0)

enum dsp_status dsp_rounds_open(struct dsp_rounds *r, struct dsp_sum *sum, const struct dsp_layout *layout,
                                const Dsp__Manifest *manifest, uint32_t gpu, struct dsp_error *err)
{
    r->sum = sum;
    r->base = DSP_NO_VERSION;
    dsp_local_step_init(&r->open, &r->inner, manifest, manifest->own_optimizer);
    return dsp_inner_open(&r->inner, layout, gpu, manifest->own_optimizer, err);
}

void dsp_rounds_close(struct dsp_rounds *r)
{
    dsp_local_step_free(&r->open);
    dsp_inner_close(&r->inner);
    free(r->record);
}

/* Where the caller stands. */

void dsp_rounds_on_commit(struct dsp_rounds *r, uint64_t step)
{
    bool has_gone_back = step < r->committed;
    if (has_gone_back || r->state == DSP_ROUNDS_UNFOLLOWED)
        r->step = step;
    if (has_gone_back && r->state == DSP_ROUNDS_INSIDE)
        DSP_FSM_MOVE(states, r->state, DSP_ROUNDS_ABANDONED);
    r->committed = step;
}

uint64_t dsp_rounds_step_of(const struct dsp_rounds *r, const Dsp__Lease *lease)
{
    uint64_t earliest = r->state == DSP_ROUNDS_UNFOLLOWED ? 0 : r->step + 1;
    return DSP_MIN(DSP_MAX(lease->local_step, earliest), lease->last_step);
}

/* The parameters. */

void dsp_rounds_offer_parameters(struct dsp_rounds *r)
{
    COMPUTE(r, dsp_inner_store(&r->inner, r->sum->exchange->vectors->params, &err));
}

static void clear_step(struct dsp_rounds *r)
{
    if (r->is_dirty)
        COMPUTE(r, dsp_local_step_clear(&r->open, &err));
    r->is_dirty = false;
}

/* A caller with its own optimizer may still be using the gradient of a step that it has ended. */
void dsp_rounds_forget(struct dsp_rounds *r)
{
    r->base = DSP_NO_VERSION;
    r->applied = r->not_finite = 0;
    json_decref(r->open.options);
    r->open.options = NULL;
    if (r->state == DSP_ROUNDS_UNFOLLOWED || r->sum->state == DSP_SUM_DROPPED)
        clear_step(r);
}

void dsp_rounds_set_out(struct dsp_rounds *r, uint64_t version)
{
    if (version == r->base || version == DSP_NO_VERSION)
        return;
    r->base = version;
    r->generation++;
    COMPUTE(r, dsp_inner_load(&r->inner, r->sum->exchange->vectors->params, &err));
}

void dsp_rounds_finish(struct dsp_rounds *r, uint64_t version)
{
    r->base = DSP_NO_VERSION;
    r->step = version;
    dsp_rounds_set_out(r, version);
}

/* Local steps. */

void dsp_rounds_begin_lease(struct dsp_rounds *r, const Dsp__Lease *lease)
{
    if (r->open.number == 0)
        clear_step(r);
    if (lease->settings)
        COMPUTE(r, dsp_local_step_take_settings(&r->open, lease->settings, &err));
    r->is_dirty = true;
    r->last_step = lease->last_step;
    r->step = dsp_rounds_step_of(r, lease) - 1;
}

/* The time between two micro-batches counts too, since it has the updates and the caller's own code. */
enum dsp_status dsp_rounds_add(struct dsp_rounds *r, const Dsp__Lease *lease, const struct dsp_result *result,
                               Dsp__Report *report, struct dsp_error *err)
{
    report->begins_local_step = r->open.number == 0;
    report->local_step = dsp_rounds_step_of(r, lease);
    DSP_TRY(dsp_local_step_add(&r->open, report->local_step, lease->n_samples, result, err));
    double now_s = dsp_now_s();
    if (r->sum->state == DSP_SUM_LOCAL)
        report->seconds = now_s - r->reported_s;
    r->reported_s = now_s;
    return DSP_OK;
}

void dsp_rounds_decide_step(struct dsp_rounds *r)
{
    uint64_t step = r->open.number;
    COMPUTE(r, dsp_local_step_decide(&r->open, &err));
    r->applied += r->open.verdict == DSP_LOCAL_APPLIED;
    r->generation += r->open.verdict == DSP_LOCAL_APPLIED && !r->open.own_optimizer;
    if (r->open.verdict == DSP_LOCAL_NOT_FINITE && r->not_finite++ == 0)
        dsp_session_log(
            session_of(r),
            DSP_ERROR(DSP_ERR_TRAINING, "local step %" PRIu64 " is skipped: its gradient is not finite", step)
                ->text);
    if (r->state == DSP_ROUNDS_UNFOLLOWED)
        r->step = DSP_MAX(step, r->committed);
}

static enum dsp_status write_change(struct dsp_inner *inner, struct dsp_vectors *v, float weight,
                                    struct dsp_error *err)
{
    DSP_TRY(dsp_inner_store(inner, v->gradient, err));
    for (size_t i = 0; i < inner->layout->count; i++)
        v->gradient[i] = weight * (v->params[i] - v->gradient[i]);
    return DSP_OK;
}

/* If no local step was finite, nor is the sum, so that the head finds out whose fault that is. */
void dsp_rounds_push_change(struct dsp_rounds *r)
{
    float weight = r->not_finite > 0 && r->applied == 0 ? NAN : (float)r->sum->weight;
    COMPUTE(r, write_change(&r->inner, r->sum->exchange->vectors, weight, &err));
    dsp_sum_on_change(r->sum);
}

/* A follower's steps. */

void dsp_rounds_begin_step(struct dsp_rounds *r, uint64_t last_step)
{
    DSP_FSM_MOVE(states, r->state, DSP_ROUNDS_INSIDE);
    r->step = DSP_MIN(r->step, last_step - 1);
    clear_step(r);
}

void dsp_rounds_end_step(struct dsp_rounds *r, bool ends_round, uint64_t epoch)
{
    r->step++;
    bool closes = ends_round && r->open.own_optimizer;
    DSP_FSM_MOVE(states, r->state, closes ? DSP_ROUNDS_CLOSING : DSP_ROUNDS_ENDING);
    free(r->record);
    r->record = dsp_local_step_record(&r->open, r->step, epoch);
}

void dsp_rounds_abandon_step(struct dsp_rounds *r)
{
    DSP_FSM_MOVE(states, r->state, DSP_ROUNDS_ENDING);
}

/* What the caller has written is of no use unless the worker has a share, and must then be replaced. */
void dsp_rounds_finish_step(struct dsp_rounds *r)
{
    bool closes = r->state == DSP_ROUNDS_CLOSING;
    DSP_FSM_MOVE(states, r->state, closes ? DSP_ROUNDS_CLOSED : DSP_ROUNDS_BETWEEN);
    if (closes && r->sum->state != DSP_SUM_LOCAL)
        r->base = DSP_NO_VERSION;
}

void dsp_rounds_end_round(struct dsp_rounds *r)
{
    DSP_FSM_MOVE(states, r->state, DSP_ROUNDS_BETWEEN);
}
