#include "tests/sim/follower.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "common/error.h"
#include "proto/layout.h"
#include "tests/sim/commits.h"
#include "tests/sim/coverage.h"
#include "tests/sim/job_files.h"
#include "tests/sim/liveness.h"
#include "tests/sim/oracle.h"
#include "tests/sim/sickness.h"
#include "tests/sim/survivors.h"

void sim_follower_on_joined(struct sim_follower *f, struct sim_worker *w)
{
    f->step = sim_job.update_on_workers ? 0 : sim_worker_standing(w).step;
    f->session = w->session;
}

void sim_follower_check_batch(const struct sim_follower *f, const struct dsp_batch *batch)
{
    if (batch->kind == DSP_BATCH_LEASED || batch->kind == DSP_BATCH_CLAIMED)
        SIM_CHECK(f->inside && f->step == batch->step,
                  "it has a lease of step %" PRIu64 ", and is not in that", batch->step);
    else if (batch->kind != DSP_BATCH_VALIDATION && batch->kind != DSP_BATCH_RECORD)
        SIM_CHECK(!f->inside, "it has news of kind %d inside step %" PRIu64, batch->kind, f->step);
}

/* With the daemons' update, a worker that joins again starts wherever the job is. */
static bool is_at(const struct sim_follower *f, const struct sim_worker *w, uint64_t step)
{
    return sim_job.update_on_workers ? w->replica.tag.step == step
                                     : f->session->connection != sim_self()->connection || f->step == step;
}

void sim_follower_on_done(const struct sim_follower *f, const struct sim_worker *w, uint64_t step)
{
    SIM_CHECK(!f->inside, "the job has ended, and its step has not");
    SIM_CHECK(is_at(f, w, step), "it has not had the end of step %" PRIu64, step);
}

static void take_time(const struct sim_follower *f)
{
    sim_moment();
    sim_sleep(sim_delay_s(f->step_s));
}

/* A step. */

/* The job is loaded again to make room, so every worker has to join again. */
static enum dsp_status unfreeze_if_due(struct sim_follower *f, struct sim_worker *w, struct dsp_error *err)
{
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        if (sim_job.tensors[t].first_step == 0 || f->step < sim_job.tensors[t].first_step || f->unfrozen[t])
            continue;
        f->unfrozen[t] = true;
        if (!dsp_worker_gradient(w->handle, t)) {
            sim_trace("unfreezes tensor %zu", t);
            sim_count(SIM_UNFREEZE);
            sim_coverage.disturbances++;
            sim_liveness_excuse(sim_now_s());
        }
        DSP_TRY(dsp_worker_unfreeze(w->handle, t, err));
    }
    return DSP_OK;
}

static enum dsp_status begin_step(struct sim_follower *f, struct sim_worker *w, uint64_t step,
                                  struct dsp_error *err)
{
    sim_trace("begins step %" PRIu64, step);
    SIM_CHECK(is_at(f, w, step - 1), "it has not had the end of the step before");
    sim_sessions_on_step_begun(w->session, step);
    f->inside = true;
    f->step = step;
    f->session = w->session;
    f->begun_s = sim_now_s();
    DSP_TRY(unfreeze_if_due(f, w, err));
    take_time(f);
    return DSP_OK;
}

/* The shards multiply the sum by one factor in fp32. If that clips, the last bits of a norm bear on it. */
static void read_mean(const struct sim_worker *w, const struct dsp_batch *batch,
                      const struct sim_reference *want, float *gradient)
{
    double tolerance = sim_job.clip > 0 ? 2 * FLT_EPSILON : 0;
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        SIM_CHECK(batch->used[t] == want->used[t], "tensor %zu is wrongly said to be %s", t,
                  batch->used[t] ? "used" : "unused");
        for (size_t i = 0, at = sim_job.tensors[t].offset; want->used[t] && i < sim_job.tensors[t].count;
             i++, at++) {
            gradient[at] = sim_worker_gradient(w, t)[i];
            SIM_CHECK(fabsf(gradient[at] - want->mean[at]) <= tolerance * fabsf(want->mean[at]),
                      "in step %" PRIu64 ", the mean gradient of parameter %zu is %.9g, not %.9g",
                      batch->step, at, gradient[at], want->mean[at]);
        }
    }
}

/* It reads the gradient twice, since that must stay as it is until the report. */
static void update(const struct sim_follower *f, struct sim_worker *w, const struct dsp_batch *batch,
                   uint64_t samples)
{
    struct sim_replica *r = &w->replica;
    const struct sim_reference *want = sim_oracle_follow(batch->step, &r->tag.version, samples);
    float gradient[SIM_MAX_PARAMETERS];
    read_mean(w, batch, want, gradient);
    take_time(f);
    read_mean(w, batch, want, gradient);
    sim_replica_apply(r, gradient, batch->used);
    r->tag.step = batch->step;
    sim_count(SIM_WORKER_UPDATE);
    if (sim_job.drifts && sim_one_in(8)) {
        sim_trace("drifts");
        r->tag.drift = sim_random();
    }
    sim_survivors_note(w->number, r);
}

static enum dsp_status end_step(struct sim_follower *f, struct sim_worker *w, const struct dsp_batch *batch,
                                struct dsp_error *err)
{
    sim_trace("%s step %" PRIu64, batch->record ? "ends" : "leaves", batch->step);
    SIM_CHECK(f->inside && f->step == batch->step, "it has not begun that step");
    struct dsp_result result = {.size = sizeof result};
    f->inside = false;
    if (!batch->record) {
        SIM_CHECK(f->session != w->session || sim_commits_have_ended() || !sim_session_is_open(w->session),
                  "the job goes on, and it is still in it");
        sim_count(SIM_STEP_LEFT);
        f->step--;
        return dsp_worker_report(w->handle, &result, err);
    }
    json_auto_t *record = json_loads(batch->record, 0, NULL);
    if (sim_job.update_on_workers)
        update(f, w, batch, sim_files_samples_of(record));
    else
        take_time(f);
    sim_worker_check_parameters(w);
    sim_worker_show_parameters(w, batch->step);
    if (sim_session_is_open(w->session))
        sim_files_check_record(record, batch->step);
    sim_count(SIM_STEP_END);
    if (sim_job.streamed && sim_one_in(24)) /* Others do not wait for long, unless it is the main worker. */
        sim_sleep(1.5 * sim_job.stream_timeout_s);

    result.digest = batch->wants_digest ? sim_replica_digest(&w->replica) : 0;
    result.digest_s = 1e-4;
    sim_session_on_step_done(w->session, batch->step, result.digest);
    return dsp_worker_report(w->handle, &result, err);
}

/* The training state. */

/* Moves the bytes from `at` on, in parts of any size. Over a slow link that may take long. */
static enum dsp_status move(struct sim_worker *w, bool saves, uint8_t *bytes, size_t at, size_t size,
                            struct dsp_error *err)
{
    for (size_t count; at < size; at += count) {
        count = sim_one_in(4) ? DSP_PIECE_SIZE : sim_between(0, 6 * DSP_PIECE_SIZE);
        count = DSP_MIN(count, size - at);
        DSP_TRY(saves ? dsp_worker_save(w->handle, bytes + at, count, err)
                      : dsp_worker_load(w->handle, bytes + at, count, err));
        sim_moment();
        if (sim_sickness_of(w->number) == SIM_SLOW_LINK)
            sim_liveness_excuse(sim_now_s());
    }
    return DSP_OK;
}

/* A step that was begun on a guess may find every stream ended. One that a job which has since begun anew had
 * begun waits for the first checkpoint. */
static bool may_save_inside(const struct sim_follower *f)
{
    return sim_commits_were_cut_short() || (sim_job.streamed && sim_commits_have_ended()) ||
           (f->step == 1 && !sim_files_have_checkpoint()) ||
           sim_now_s() >= f->begun_s + sim_job.stream_timeout_s;
}

static enum dsp_status save(const struct sim_follower *f, struct sim_worker *w, uint64_t step,
                            struct dsp_error *err)
{
    sim_trace("saves its state of step %" PRIu64, step);
    SIM_CHECK(!f->inside || may_save_inside(f), "it is inside a step that has not halted");
    sim_count(f->inside ? SIM_SAVE_IN_STEP : SIM_SAVE);
    sim_worker_show_parameters(w, step);
    uint8_t bytes[SIM_REPLICA_BYTES];
    size_t size = sim_replica_encode(&w->replica, bytes);
    if (size % DSP_PIECE_SIZE == 0)
        sim_count(SIM_WHOLE_PIECES);
    take_time(f);
    return move(w, true, bytes, 0, size, err);
}

static enum dsp_status load(const struct sim_follower *f, struct sim_worker *w, uint64_t step,
                            struct dsp_result *result, struct dsp_error *err)
{
    sim_trace("loads the state of step %" PRIu64, step);
    sim_session_on_load(w->session);
    sim_survivors_note(w->number, NULL);
    uint64_t drift = w->replica.tag.drift;
    w->replica.tag.step = UINT64_MAX; /* If the load breaks off, it has no state at all. */
    take_time(f);
    uint8_t bytes[SIM_REPLICA_BYTES];
    DSP_TRY(move(w, false, bytes, 0, sim_replica_least_size(), err));
    size_t size = sim_replica_size_of(bytes);
    DSP_TRY(move(w, false, bytes, sim_replica_least_size(), size, err));
    sim_replica_decode(&w->replica, bytes, size);
    sim_worker_show_parameters(w, step);
    sim_count(w->session->is_newcomer ? SIM_LOAD : SIM_DRIFT_MENDED);
    result->drift = drift == w->replica.tag.drift ? 0 : drift % 2 ? 1e-7 : 1;
    result->drifted_tensor = sim_job.tensors[0].name;
    return DSP_OK;
}

enum dsp_status sim_follower_take(struct sim_follower *f, struct sim_worker *w, const struct dsp_batch *batch,
                                  struct dsp_error *err)
{
    if (batch->kind == DSP_BATCH_STEP_END)
        return end_step(f, w, batch, err);
    if (batch->kind != DSP_BATCH_SAVE)
        sim_follower_check_batch(f, batch);
    if (batch->kind == DSP_BATCH_STEP_BEGIN)
        return begin_step(f, w, batch->step, err);

    struct dsp_result result = {.size = sizeof result};
    enum dsp_status status =
        batch->kind == DSP_BATCH_SAVE ? save(f, w, batch->step, err) : load(f, w, batch->step, &result, err);
    if (status == DSP_UNANSWERED)
        sim_count(SIM_HANDOVER_BROKEN_OFF);
    else
        DSP_TRY(status);
    return dsp_worker_report(w->handle, &result, err);
}
