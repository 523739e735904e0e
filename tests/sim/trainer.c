#include "tests/sim/trainer.h"

#include <inttypes.h>
#include <string.h>

#include "tests/sim/coverage.h"
#include "tests/sim/follower.h"
#include "tests/sim/liveness.h"
#include "tests/sim/lookahead.h"
#include "tests/sim/main_role.h"
#include "tests/sim/oracle.h"
#include "tests/sim/sickness.h"
#include "tests/sim/stream.h"
#include "tests/sim/survivors.h"
#include "tests/sim/user_state.h"

/* One process's share of the training. */
struct program {
    struct sim_trainer *trainer;
    struct sim_worker worker;
    struct sim_stream stream;
    struct sim_follower follower;
    struct sim_user_state user_state;
    bool just_loaded;
    uint64_t last_step;                   /* That it has trained on. */
    const struct sim_session *entered_in; /* When it last entered an epoch. */
};

void sim_trainer_draw(struct sim_trainer *t, unsigned number)
{
    *t = (struct sim_trainer){.number = number};
    t->max_tokens = sim_between(SIM_MAX_LENGTH, 4 * SIM_MAX_LENGTH);
    t->micro_batch = sim_between(1, 6);
    if (sim_job.reproducible)
        t->max_tokens = t->micro_batch = 0;
    t->padded = sim_one_in(2);
    t->watches = sim_job.has_main && !sim_one_in(4);
    t->follows = sim_job.update_on_workers || (sim_job.has_followers && !sim_one_in(3));
    t->by_epochs = sim_job.by_epochs && !sim_one_in(6);
    t->guesses = sim_one_in(2);
    t->pushes_early = sim_one_in(2);
    t->batch_s = sim_span_s(1e-4, 0.03);
}

/* What a program may do at any time: hold the job, or ask the head for something. */
static enum dsp_status intervene(struct program *p, struct dsp_error *err)
{
    struct sim_request request = p->trainer->request;
    if (request.command != SIM_STATUS && sim_one_in(2)) {
        p->trainer->request.command = SIM_STATUS;
        return sim_worker_request(&p->worker, request, err);
    }
    if (sim_one_in(64))
        return sim_worker_request(
            &p->worker, (struct sim_request){.command = sim_one_in(3) ? SIM_CHECKPOINT : SIM_STATUS}, err);
    return sim_one_in(48) ? sim_worker_hold(&p->worker, err) : DSP_OK;
}

/* A micro-batch. */

static void add_to_tensor(const struct sim_worker *w, size_t t, uint64_t step, const float *gradient,
                          float share)
{
    for (size_t i = 0; step >= sim_job.tensors[t].first_step && i < sim_job.tensors[t].count; i++)
        sim_worker_gradient(w, t)[i] += share * gradient[sim_job.tensors[t].offset + i];
}

static void add_first_half(const struct sim_worker *w, uint64_t step, const float *gradient)
{
    for (size_t t = 0; t < sim_job.tensor_count; t++)
        add_to_tensor(w, t, step, gradient, 0.5F);
}

/* As in a backward pass, the last tensor is finished first. A worker that pushes early is sometimes wrong. */
static void add_second_half(const struct program *p, uint64_t step, const struct sim_sum *sum)
{
    struct dsp_worker *handle = p->worker.handle;
    bool hints = p->trainer->pushes_early && dsp_worker_push_early(handle, sim_job.tensor_count, sum->weight);
    bool is_wrong = hints && sim_one_in(6);
    if (hints)
        sim_count(is_wrong ? SIM_WRONG_EARLY_PUSH : SIM_EARLY_PUSH);
    for (size_t t = sim_job.tensor_count; t-- > 0;) {
        if (!is_wrong)
            add_to_tensor(&p->worker, t, step, sum->gradient, 0.5F);
        if (hints && dsp_worker_push_early(handle, t, sum->weight))
            sim_sleep(sim_delay_s(p->trainer->batch_s / 2));
        if (is_wrong)
            add_to_tensor(&p->worker, t, step, sum->gradient, 0.5F);
    }
    if (is_wrong)
        dsp_worker_retract_push(handle);
}

static struct sim_sum compute(const struct program *p, const struct dsp_batch *batch, size_t count)
{
    struct sim_sum sum = {0};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t sample = batch->kind == DSP_BATCH_CLAIMED
                              ? sim_stream_sample(p->trainer->number, p->user_state.own.samples + i)
                              : batch->samples[i];
        sim_job_compute(&sum, sim_worker_parameters(&p->worker), batch->step, sample);
    }
    return sum;
}

static void take_time(struct sim_trainer *t)
{
    double hang_s = t->hang_s;
    t->hang_s = 0;
    if (hang_s > 0) {
        sim_count(SIM_HANG);
        sim_liveness_excuse(sim_now_s() + hang_s);
    }
    sim_moment();
    sim_sleep(sim_delay_s(t->batch_s) + hang_s);
}

static void check_batch(struct program *p, const struct dsp_batch *batch)
{
    const struct sim_worker *w = &p->worker;
    uint64_t version = batch->step - (batch->kind != DSP_BATCH_VALIDATION);
    SIM_CHECK(!p->just_loaded || (uint64_t)p->user_state.step <= version,
              "it has loaded the state of a step that is not committed");
    p->just_loaded = false;
    sim_worker_show_parameters(w, version);
    SIM_CHECK(batch->kind != DSP_BATCH_LEASED || !sim_session_is_open(w->session) ||
                  sim_oracle_reference(version)->epoch <= w->epoch_limit,
              "it has a lease of step %" PRIu64 ", which is past epoch %" PRIu64, batch->step,
              w->epoch_limit);
}

/* Time passes with half of the gradient added, so a sum that is read or kept too soon is wrong. */
static enum dsp_status run_batch(struct program *p, const struct dsp_batch *batch, struct dsp_error *err)
{
    struct dsp_worker *handle = p->worker.handle;
    bool training = batch->kind != DSP_BATCH_VALIDATION;
    size_t count = batch->kind == DSP_BATCH_CLAIMED ? p->stream.samples : batch->sample_count;
    sim_trace("%s %zu samples of step %" PRIu64, training ? "runs" : "scores", count, batch->step);
    check_batch(p, batch);
    struct sim_sum sum = compute(p, batch, count);

    if (training) {
        add_first_half(&p->worker, batch->step, sum.gradient);
        p->user_state = (struct sim_user_state){
            (int64_t)batch->step, {p->user_state.own.batches + 1, p->user_state.own.samples + count}};
        p->trainer->samples_run += count;
        p->last_step = batch->step;
    }
    if (training && sim_job.keeps_state)
        DSP_TRY(sim_user_state_set(&p->user_state, handle, err));
    take_time(p->trainer);
    sum.gradient[0] += sim_sickness_strike(p->trainer->number);
    if (sim_one_in(4))
        DSP_TRY(intervene(p, err));
    sim_worker_check_parameters(&p->worker);
    p->worker.in_batch = false;
    if (p->trainer->out_of_memory && !sim_job.reproducible) { /* That would refuse it for good. */
        p->trainer->out_of_memory = false;
        sim_count(SIM_OUT_OF_MEMORY);
        return dsp_worker_out_of_memory(handle, err);
    }
    if (training)
        add_second_half(p, batch->step, &sum);
    struct dsp_result result = {.size = sizeof result,
                                .weight = sum.weight,
                                .loss_sum = sum.loss,
                                .used = sum.used,
                                .metrics = &(struct dsp_metric){SIM_METRIC, sum.samples},
                                .metric_count = 1};
    if (batch->kind == DSP_BATCH_CLAIMED && p->stream.guesses) {
        result.samples = p->stream.samples;
        result.tokens = p->stream.tokens;
    }
    return dsp_worker_report(handle, &result, err);
}

/* One after another. */

/* The worker takes its time, as if to validate, and then goes on to the job's epoch. */
static enum dsp_status end_epoch(struct program *p, const struct dsp_batch *batch, struct dsp_error *err)
{
    struct sim_worker *w = &p->worker;
    sim_main_on_epoch_end(w, batch, p->entered_in == w->session ? w->epoch_limit : 0);
    sim_moment();
    double seconds = sim_one_in(5) ? 1.1 * sim_job.lease_timeout_s : sim_delay_s(10 * p->trainer->batch_s);
    if (seconds > sim_job.lease_timeout_s) {
        sim_count(SIM_LONG_EPOCH_END);
        sim_liveness_excuse(sim_now_s() + seconds);
    }
    sim_sleep(seconds);
    DSP_TRY(intervene(p, err));
    sim_worker_enter_epoch(w, sim_one_in(16) ? SIM_NO_LIMIT : sim_worker_standing(w).epoch);
    p->entered_in = w->session;
    return DSP_OK;
}

/* Whether only a worker that has the job's training state gets it. */
static bool needs_state(const struct dsp_batch *batch)
{
    return batch->kind == DSP_BATCH_STEP_END
               ? batch->record != NULL
               : batch->kind != DSP_BATCH_LOAD && batch->kind != DSP_BATCH_EPOCH_END;
}

static enum dsp_status take_batch(struct program *p, struct dsp_error *err)
{
    struct sim_worker *w = &p->worker;
    const struct sim_session *session = w->session;
    uint64_t heard = sim_worker_standing(w).step;
    struct sim_lookahead lookahead =
        sim_one_in(3) ? sim_look_ahead(w, p->last_step) : (struct sim_lookahead){0};
    sim_worker_check_parameters(w);
    sim_session_on_record_done(session);

    struct dsp_batch batch = {.size = sizeof batch};
    enum dsp_status status = dsp_worker_next(w->handle, &batch, err);
    sim_worker_read_parameters(w);
    DSP_TRY(status);
    sim_worker_note_session(w);
    if (w->session == session)
        sim_lookahead_check(&lookahead, &batch);
    sim_worker_note_layout(w, &batch);
    if (needs_state(&batch) && sim_job.update_on_workers) {
        if (sim_session_on_working(w->session) && sim_worker_is_main(w))
            sim_session_set_main(w->session);
        sim_replica_show(&w->replica, sim_session_is_open(w->session));
        sim_survivors_note(w->number, &w->replica);
    }

    SIM_CHECK(w->follows || batch.kind < DSP_BATCH_STEP_BEGIN, "it does not follow the steps");
    if (batch.kind >= DSP_BATCH_STEP_BEGIN)
        return sim_follower_take(&p->follower, w, &batch, err);
    if (w->follows)
        sim_follower_check_batch(&p->follower, &batch);
    if (batch.kind == DSP_BATCH_RECORD)
        return sim_main_on_record(w, &batch, w->session == session ? heard : 0, err);
    if (batch.kind == DSP_BATCH_EPOCH_END)
        return end_epoch(p, &batch, err);
    if (batch.kind == DSP_BATCH_CLAIMED)
        DSP_TRY(sim_stream_take_place(&p->stream, w, p->user_state.own.samples, err));
    else
        w->in_batch = true;
    return w->in_batch ? run_batch(p, &batch, err) : DSP_OK;
}

static enum dsp_status iterate(struct program *p, struct dsp_error *err)
{
    DSP_TRY(intervene(p, err));
    if (sim_job.streamed)
        DSP_TRY(sim_stream_claim(&p->stream, &p->worker, p->user_state.own.samples, err));
    return take_batch(p, err);
}

static void restore(struct program *p)
{
    sim_worker_note_session(&p->worker);
    if (!sim_job.keeps_state)
        return;
    sim_user_state_load(&p->user_state, p->worker.handle);
    p->just_loaded = true;
    p->stream.state = SIM_STREAM_IDLE;
}

static enum dsp_status train(struct program *p, struct dsp_error *err)
{
    struct sim_worker *w = &p->worker;
    enum dsp_status status = DSP_RESTORED;
    for (; status == DSP_OK || status == DSP_RESTORED; status = iterate(p, err))
        if (status == DSP_RESTORED)
            restore(p);
    if (status != DSP_DONE)
        return status;
    uint64_t step = sim_worker_standing(w).step;
    if (w->follows)
        sim_follower_on_done(&p->follower, w, step);
    if (sim_job.update_on_workers)
        sim_replica_show(&w->replica, true);
    sim_oracle_see_final(step, sim_worker_parameters(w));
    sim_main_on_done(w, step);
    if (sim_job.keeps_state)
        sim_user_state_check_final(w->handle, step);
    return DSP_DONE;
}

/* Joining. */

static enum dsp_status declare(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_tensor tensors[SIM_MAX_TENSORS];
    bool frozen[SIM_MAX_TENSORS];
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        tensors[t] = (struct dsp_tensor){
            .name = sim_job.tensors[t].name, .shape = &sim_job.tensors[t].count, .rank = 1};
        frozen[t] = sim_job.tensors[t].first_step > 0;
    }
    struct dsp_model model = {.size = sizeof model,
                              .tensors = tensors,
                              .tensor_count = sim_job.tensor_count,
                              .tensor_size = sizeof *tensors,
                              .update_on_workers = sim_job.update_on_workers,
                              .frozen = sim_job.unfreezes ? frozen : NULL};
    DSP_TRY(dsp_worker_declare(w, &model, err));
    for (size_t t = 0; !sim_job.update_on_workers && t < sim_job.tensor_count; t++)
        memcpy(dsp_worker_parameters(w, t), sim_job.initial + sim_job.tensors[t].offset,
               sim_job.tensors[t].count * sizeof(float));
    return sim_job.keeps_state ? sim_user_state_set(&(struct sim_user_state){0}, w, err) : DSP_OK;
}

static enum dsp_status join(struct program *p, struct dsp_error *err)
{
    const struct sim_trainer *t = p->trainer;
    struct sim_worker *w = &p->worker;
    struct dsp_data data = {
        .size = sizeof data,
        .lengths = sim_job.streamed ? NULL : sim_job.lengths,
        .sample_count = sim_job.streamed ? 0 : sim_job.sample_count,
        .max_tokens = t->max_tokens,
        .micro_batch = t->micro_batch,
        .padded = t->padded,
        .stream = sim_job.streamed,
        .validation_sets = &(struct dsp_validation_set){"held out", SIM_VALIDATION_SAMPLES},
        .validation_set_count = sim_job.eval_every > 0,
        .validation_lengths = sim_job.validation_lengths,
        .follows = t->follows,
    };
    const struct sim_socket *connection = sim_self()->connection;
    if (t->watches)
        sim_sessions_on_candidate(connection);
    struct dsp_standing before = sim_worker_standing(w);
    if (t->by_epochs)
        sim_worker_enter_epoch(w, before.epoch);
    if (before.main ? !sim_one_in(3) : sim_one_in(5)) /* It is slow to load its model. */
        sim_sleep(sim_span_s(0.1, 2));
    DSP_TRY(declare(w->handle, err));
    DSP_TRY(dsp_worker_join(w->handle, &data, err));
    sim_worker_read_parameters(w);
    sim_worker_note_session(w);
    sim_follower_on_joined(&p->follower, w);
    if (before.main && !sim_worker_is_main(w) && w->session->connection == connection)
        sim_count(SIM_SLOW_MAIN);
    return DSP_OK;
}

static void log_line(DSP_UNUSED void *context, const char *line)
{
    sim_trace("%s", line);
}

static void drain(void *worker)
{
    dsp_worker_drain(worker);
}

enum dsp_status sim_trainer_run(struct sim_trainer *t, struct dsp_error *err)
{
    struct sim_process *self = sim_self();
    struct dsp_worker_options options = {.size = sizeof options,
                                         .job_dir = sim_job.directory,
                                         .name = self->name,
                                         .log = log_line,
                                         .watches = t->watches};
    struct program p = {
        .trainer = t,
        .worker = {.number = t->number,
                   .watches = t->watches,
                   .follows = t->follows,
                   .epoch_limit = SIM_NO_LIMIT},
        .stream = {.guesses = t->guesses, .micro_batch = t->micro_batch, .read_s = t->batch_s},
        .follower.step_s = t->batch_s,
    };
    sim_replica_begin(&p.worker.replica);
    enum dsp_status status = dsp_worker_connect(&options, &p.worker.handle, err);
    if (status == DSP_OK) {
        self->on_sigterm = drain;
        self->sigterm_context = p.worker.handle;
        status = join(&p, err);
    }
    if (status == DSP_OK)
        status = train(&p, err);
    else if (status == DSP_DONE)
        status = DSP_RELEASED;
    self->on_sigterm = NULL;
    dsp_worker_close(p.worker.handle);
    return status;
}
