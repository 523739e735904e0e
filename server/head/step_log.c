#include "server/head/step_log.h"

#include "common/log.h"
#include "server/io/json.h"

#define LOG_EVERY_S 60
#define RATE_MEMORY 0.9 /* The weight that earlier steps keep in the job's tokens per second. */

void dsp_step_log_reset(struct dsp_step_log *log, const struct dsp_checkpoint *from)
{
    json_decref(log->record);
    log->logs->synced_step = 0;
    *log = (struct dsp_step_log){log->logs, .loss = NAN, .lr = NAN, .grad_norm = NAN, .seconds = NAN};
    if (!from)
        return;
    log->step = from->position.step;
    log->tokens = from->tokens;
    log->samples = from->samples;
    log->epoch = from->position.cursor.epoch;
    log->samples_in_epoch = from->position.cursor.position - from->position.cursor.window_left;
    log->losses = from->losses;
}

void dsp_step_log_begin_tensorboard(struct dsp_step_log *log, const struct dsp_spec *spec)
{
    const struct dsp_tensorboard *t = &spec->config.tensorboard;
    if (!t->enabled)
        return;
    char *directory;
    if (t->output_path[0] == '/')
        directory = dsp_format("%s/%s", t->output_path, t->job_name);
    else if (t->output_path[0])
        directory = dsp_format("%s/%s/%s", spec->setup->source->directory, t->output_path, t->job_name);
    else
        directory = dsp_format("%s/" DSP_TENSORBOARD_DIR "/%s", spec->setup->dir->root, t->job_name);
    dsp_logs_begin_tensorboard(log->logs, directory, log->samples);
}

static void log_what_was_skipped(const struct dsp_step_log *log, const struct dsp_ledger *l)
{
    const struct dsp_commit *c = &l->commit;
    if (c->plan.oversize > 0 && log->oversize == 0)
        dsp_warn("skipping samples longer than %u, which no worker takes; steps.jsonl counts them",
                 l->max_token_cap);
    if (c->verdict == DSP_VERDICT_NO_TARGETS)
        dsp_warn("step %" PRIu64 " is skipped: none of its samples has a target", c->plan.step);
    else if (c->verdict == DSP_VERDICT_NOT_FINITE && l->loss_scale.window > 0)
        dsp_log("step %" PRIu64 " is skipped: it overflowed at a loss scale of %g; the next has %g",
                c->plan.step, c->loss_scale, dsp_loss_scale_value(&l->loss_scale));
    else if (c->verdict == DSP_VERDICT_NOT_FINITE)
        dsp_warn("step %" PRIu64 " is skipped: its gradient is not finite", c->plan.step);
}

/* Returns NULL if the step has none. */
static json_t *sum_metrics(const struct dsp_commit *c, const struct dsp_workers *workers)
{
    json_auto_t *sums = json_object();
    for (size_t n = 0; n < c->worker_count; n++) {
        const struct dsp_worker_entry *w = workers->by_number[n];
        for (size_t i = 0; w && c->worker_micro_steps[n] > 0 && i < w->metrics.n_items; i++) {
            const Dsp__Metric *m = w->metrics.items[i];
            const json_t *before = json_object_get(sums, m->name);
            json_object_set_new(
                sums, m->name,
                dsp_json_number(json_is_null(before) ? NAN : json_number_value(before) + m->sum));
        }
    }
    return json_object_size(sums) > 0 ? json_incref(sums) : NULL;
}

/* The record's `sample_ids` are in the same order. */
static json_t *list_shares(const struct dsp_commit *c, const struct dsp_workers *workers)
{
    json_t *shares = json_array();
    for (size_t i = 0; i < c->local_steps.count; i++) {
        const struct dsp_local_step *one = &c->local_steps.items[i];
        json_array_append_new(shares, json_pack("[s I I]", workers->by_number[one->worker]->name,
                                                (json_int_t)one->step, (json_int_t)one->samples));
    }
    return shares;
}

void dsp_step_log_begin_record(struct dsp_step_log *log, const struct dsp_ledger *l,
                               const struct dsp_workers *workers, double lr)
{
    const struct dsp_commit *c = &l->commit;
    DSP_ASSERT(!log->record);
    json_t *micro_steps = json_object();
    for (size_t n = 0; n < c->worker_count; n++)
        if (workers->by_number[n] && workers->by_number[n]->state == DSP_ENTRY_WORKING)
            json_object_set_new(micro_steps, workers->by_number[n]->name,
                                json_integer(c->worker_micro_steps[n]));
    /* clang-format off */
    log->record = json_pack("{sI sI sI sI so sI so so so so sb sn sn so}",
        "step", (json_int_t)c->plan.last_step,
        "epoch", (json_int_t)c->plan.epoch,
        "samples", (json_int_t)c->amount.samples,
        "tokens", (json_int_t)c->amount.tokens,
        "weight", dsp_json_number(c->weight),
        "micro_steps", (json_int_t)c->micro_steps,
        "loss", dsp_json_number(c->loss),
        "grad_norm", dsp_json_number(c->grad_norm),
        "lr", dsp_json_number(lr),
        "loss_scale", dsp_json_number(c->loss_scale),
        "skipped", c->verdict != DSP_VERDICT_APPLY,
        "seconds",
        "boundary_seconds",
        "workers", micro_steps);
    /* clang-format on */
    json_t *metrics = sum_metrics(c, workers);
    if (metrics)
        json_object_set_new(log->record, "metrics", metrics);
    if (l->config->local.steps > 0)
        json_object_set_new(log->record, "local_steps", json_integer((json_int_t)dsp_plan_steps(&c->plan)));
    if (c->local_steps.count > 0)
        json_object_set_new(log->record, "shares", list_shares(c, workers));
    if (c->plan.max_length != UINT32_MAX)
        json_object_set_new(log->record, "difficulty", json_integer(c->plan.max_length));
    if (l->config->streamed)
        json_object_set_new(log->record, "lost_samples", json_integer((json_int_t)c->lost_samples));
    else if (l->config->skip_oversize)
        json_object_set_new(log->record, "oversize", json_integer((json_int_t)c->plan.oversize));
    log->lr = lr;
    log_what_was_skipped(log, l);
}

static void add_to_totals(struct dsp_step_log *log, const struct dsp_commit *c, double now_s)
{
    log->loss = c->loss;
    log->grad_norm = c->grad_norm;
    log->seconds = now_s - c->opened_s;
    dsp_curve_add(&log->losses, c->plan.step, c->plan.last_step, c->loss);
    log->tokens += c->amount.tokens;
    log->samples += c->amount.samples;
    log->oversize += c->plan.oversize;
    log->recent_tokens = RATE_MEMORY * log->recent_tokens + (double)c->amount.tokens;
    log->recent_seconds = RATE_MEMORY * log->recent_seconds + log->seconds;
    log->samples_in_epoch =
        (c->plan.epoch == log->epoch ? log->samples_in_epoch : 0) + c->amount.samples + c->plan.oversize;
    log->epoch = c->plan.epoch;
    log->step = c->plan.last_step;
    dsp_debug("step %" PRIu64 " took %.3f s, for %" PRIu64 " samples in %" PRIu64 " micro-steps; loss %.4f",
              log->step, log->seconds, c->amount.samples, c->micro_steps, log->loss);
    if (log->logged_s > 0 && now_s < log->logged_s + LOG_EVERY_S)
        return;
    log->logged_s = now_s;
    dsp_log("step %" PRIu64 ": loss %.4f", log->step, log->loss);
}

void dsp_step_log_time_record(struct dsp_step_log *log, const struct dsp_ledger *l)
{
    const struct dsp_commit *c = &l->commit;
    double now_s = dsp_now_s();
    json_object_set_new(log->record, "seconds", dsp_json_rounded(now_s - c->opened_s, 1e6));
    json_object_set_new(log->record, "boundary_seconds", dsp_json_rounded(now_s - c->closed_s, 1e6));
    if (!l->config->streamed)
        json_object_set_new(
            log->record, "ends_epoch",
            json_boolean(dsp_ledger_position(l).epoch > c->plan.epoch || l->open.plan.dropped > 0));
}

void dsp_step_log_add_digest(json_t *record, const struct dsp_shards *shards)
{
    if (shards->model.norm_block)
        json_object_set_new(record, "digest", json_sprintf("%016" PRIx64, dsp_shards_digest(shards)));
}

void dsp_step_log_complete_record(struct dsp_step_log *log, const struct dsp_ledger *l,
                                  const struct dsp_shards *shards)
{
    dsp_step_log_time_record(log, l);
    dsp_step_log_add_digest(log->record, shards);
    add_to_totals(log, &l->commit, dsp_now_s());
}

char *dsp_step_log_line(const struct dsp_step_log *log, const struct dsp_ledger *l)
{
    return dsp_logs_line(log->record,
                         l->config->log_samples ? &l->commit.plan.samples : &(struct dsp_samples){0});
}

void dsp_step_log_write_record(struct dsp_step_log *log, const struct dsp_ledger *l)
{
    struct dsp_samples samples = {0};
    if (l->config->log_samples)
        dsp_samples_append(&samples, l->commit.plan.samples.items, l->commit.plan.samples.count);
    dsp_logs_add(log->logs, &log->logs->steps, log->record, samples);
    log->record = NULL;
}

char *dsp_step_log_write_score(struct dsp_step_log *log, const char *set_name, const struct dsp_score *score)
{
    double loss = score->weight > 0 ? score->loss_sum / score->weight : NAN;
    double accuracy = score->weight > 0 ? score->correct / score->weight : NAN;
    /* clang-format off */
    json_t *record = json_pack("{sI ss sI sI so so so}",
        "step", (json_int_t)score->step,
        "set", set_name,
        "samples", (json_int_t)score->samples,
        "oversize", (json_int_t)score->oversize,
        "weight", dsp_json_number(score->weight),
        "loss", dsp_json_number(loss),
        "accuracy", dsp_json_number(accuracy));
    /* clang-format on */
    char *line = dsp_json_line(record);
    dsp_logs_add(log->logs, &log->logs->scores, record, (struct dsp_samples){0});
    if (score->oversize > 0)
        dsp_warn("%" PRIu64 " samples of %s are longer than any worker takes, and are not in its score",
                 score->oversize, set_name);
    dsp_log("step %" PRIu64 ": on %s, loss %.4f and accuracy %.1f%%", score->step, set_name, loss,
            100 * accuracy);
    return line;
}
