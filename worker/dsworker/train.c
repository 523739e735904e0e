/* dsworker's training loop. It connects to the head, declares the model and joins, and then runs each
 * micro-batch that libdsparam gives it until the job ends. It uses only the library's public API. */
#include "worker/dsworker/train.h"

#include <pthread.h>

#include "common/bounds.h"
#include "common/log.h"
#include "common/text.h"
#include "worker/dsworker/declare.h"
#include "worker/dsworker/watchdog.h"
#include "worker/models/pause.h"

/* The cap when nothing sets one. It gives enough rows for fast matrix products, and takes little memory. */
#define DEFAULT_MAX_TOKENS 2048

struct trainer {
    const struct dsp_train_options *options;
    struct dsp_worker *worker;
    struct dsp_task *task;
    struct dsp_stream_caps caps;
    uint64_t room;    /* The tokens that the task has memory for. */
    uint64_t longest; /* Of the samples that the caps admit. */
    bool joined;
    enum { STREAM_OVER, STREAM_TO_READ, STREAM_CLAIMED } stream; /* With no stream, it stays STREAM_OVER. */
    uint64_t micro_steps, tokens;
    double busy_s;
    struct dsp_worker_watchdog watchdog;
};

/* The head may change the worker's name, and by then libdsparam's thread may be logging. */
static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

static void log_line(void *context DSP_UNUSED, const char *line)
{
    pthread_mutex_lock(&log_lock);
    dsp_log("%s", line);
    pthread_mutex_unlock(&log_lock);
}

static void log_as(const char *name)
{
    static char shown[128];
    pthread_mutex_lock(&log_lock);
    dsp_text_escape(shown, sizeof shown, name);
    dsp_log_name(shown);
    pthread_mutex_unlock(&log_lock);
}

/* Joining. */

struct lengths {
    uint64_t total, longest;
};

static void add_lengths(struct lengths *to, const uint32_t *lengths, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        to->total += lengths[i];
        to->longest = DSP_MAX(to->longest, lengths[i]);
    }
}

/* Works out the caps, and the most tokens that a micro-batch can have under them. */
static void resolve_caps(struct trainer *t, const struct dsp_job *job)
{
    const struct dsp_catalog *catalog = &t->task->catalog;
    struct lengths data = {0};
    add_lengths(&data, catalog->lengths, catalog->train.count);
    add_lengths(&data, catalog->validation_lengths, dsp_catalog_validation_count(catalog));
    uint32_t micro_batch = t->options->micro_batch ? t->options->micro_batch : job->micro_batch;
    uint32_t max_tokens = t->options->max_tokens ? t->options->max_tokens : job->max_tokens;

    uint64_t fallback = DSP_MAX(DEFAULT_MAX_TOKENS, data.longest);
    if (t->task->texts.stream) {
        data = (struct lengths){UINT64_MAX, t->task->texts.stream->window.limits.max_length};
        if (data.longest < DSP_MAX_SAMPLE_LENGTH) /* The model has a limit of its own. */
            fallback = DSP_MAX(fallback, data.longest);
    }
    uint64_t full_batch = micro_batch ? micro_batch * data.longest : UINT64_MAX;
    if (max_tokens == 0)
        max_tokens = (uint32_t)(micro_batch ? DSP_MIN(full_batch, INT32_MAX) : fallback);
    t->caps = (struct dsp_stream_caps){max_tokens, micro_batch};
    t->room = DSP_MIN(max_tokens, DSP_MIN(full_batch, data.total));
    t->longest = DSP_MIN(data.longest, t->room);
}

/* All of a micro-batch's memory is taken here, so this is the only place to run out of it. On a GPU the token
 * cap is then halved, but keeps room for any sample that it admitted: nobody else may be able to take that
 * one. The host's memory is overcommitted, so there a smaller request would succeed, and get the process
 * killed. */
static enum dsp_status make_room(struct trainer *t, struct dsp_error *err)
{
    enum dsp_status status;
    while ((status = t->task->ops->reserve(t->task, t->room, err)) == DSP_ERR_MEMORY &&
           t->task->device->sharing && t->room > t->longest) {
        uint64_t less = DSP_MAX(t->room / 2, t->longest);
        dsp_warn("%s; going on with micro-batches of %" PRIu64 " tokens, not %" PRIu64, err->text, less,
                 t->room);
        t->room = t->caps.max_tokens = (uint32_t)less;
    }
    if (status != DSP_OK)
        return dsp_wrap(err, "making room for micro-batches of %" PRIu64 " tokens (see --max-tokens)",
                        t->room);
    return DSP_OK;
}

static enum dsp_status join_with_data(const struct trainer *t, struct dsp_error *err)
{
    const struct dsp_catalog *catalog = &t->task->catalog;
    DSP_AUTOFREE struct dsp_validation_set *sets = dsp_alloc(catalog->validation_set_count, sizeof *sets);
    for (size_t i = 0; i < catalog->validation_set_count; i++)
        sets[i] = (struct dsp_validation_set){catalog->validation[i].name, catalog->validation[i].count};
    struct dsp_data data = {
        .size = sizeof data,
        .lengths = catalog->lengths,
        .sample_count = catalog->train.count,
        .fingerprint = catalog->fingerprint,
        .max_tokens = t->caps.max_tokens,
        .micro_batch = t->caps.micro_batch,
        .stream = t->task->texts.stream != NULL,
        .validation_sets = sets,
        .validation_set_count = catalog->validation_set_count,
        .validation_lengths = catalog->validation_lengths,
    };
    return dsp_worker_join(t->worker, &data, err);
}

static enum dsp_status join(struct trainer *t, struct dsp_error *err)
{
    const struct dsp_job *job = dsp_worker_job(t->worker);
    struct dsp_task *task = t->task;
    resolve_caps(t, job);
    DSP_TRY(make_room(t, err));
    DSP_TRY(task->ops->initialize(task, job->seed, err));
    DSP_TRY(join_with_data(t, err));

    t->joined = true;
    t->watchdog.phase = DSP_WATCHDOG_WAITING;
    t->stream = task->texts.stream ? STREAM_TO_READ : STREAM_OVER;
    log_as(dsp_worker_name(t->worker));
    DSP_AUTOFREE char *data = task->texts.stream
                                  ? dsp_format("the stream %s", task->texts.stream->reader.path)
                                  : dsp_format("%zu samples", task->catalog.train.count);
    dsp_log("joined with %s parameters and %s, at most %" PRIu64 " tokens at a time",
            dsp_text_count((double)task->weights.parameters).text, data, t->room);
    return DSP_OK;
}

/* A micro-step. */

/* The error can be dropped, because the next call into the library returns it again. */
static bool attend(void *worker)
{
    return dsp_worker_attend(worker, &(struct dsp_error){0}) == DSP_OK;
}

/* Claims the stream's next micro-batch, or says that there is none. */
static enum dsp_status read_stream(struct trainer *t, struct dsp_error *err)
{
    struct dsp_stream *s = t->task->texts.stream;
    s->reader.lines.input.interruption =
        (struct dsp_interruption){dsp_worker_wake_fd(t->worker), attend, t->worker};
    enum dsp_status status = dsp_stream_next(s, t->caps, err);
    t->stream = status == DSP_OK ? STREAM_CLAIMED : STREAM_OVER;
    if (status == DSP_OK)
        return dsp_worker_claim(t->worker, s->count, s->tokens, err);
    if (status != DSP_DONE)
        dsp_warn("%s; the stream ends here, and this worker will fail once the job has ended", err->text);
    dsp_log("the stream has ended after %" PRIu64 " samples", s->passed);
    return dsp_worker_end_stream(t->worker, status == DSP_DONE ? NULL : s->end.text, err);
}

/* A task trusts its arguments, so nothing that came over the network reaches it unchecked. */
static enum dsp_status count_tokens(const struct trainer *t, const struct dsp_task_batch *batch,
                                    uint64_t *tokens, struct dsp_error *err)
{
    const struct dsp_catalog *catalog = &t->task->catalog;
    const uint32_t *lengths = batch->pass.learn ? catalog->lengths : catalog->validation_lengths;
    size_t available = batch->pass.learn ? catalog->train.count : dsp_catalog_validation_count(catalog);
    if (!batch->samples && t->stream == STREAM_CLAIMED) {
        lengths = t->task->texts.stream->window.lengths;
        available = batch->count;
    }
    *tokens = 0;
    for (size_t i = 0; i < batch->count; i++) {
        size_t sample = dsp_task_batch_sample(batch, i);
        if (sample >= available)
            return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent sample %zu, but the data has only %zu",
                            sample, available);
        *tokens += DSP_MIN(lengths[sample], batch->max_length);
    }
    if (*tokens == 0 || *tokens > t->room)
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "the head sent %" PRIu64 " tokens to a worker with room for %" PRIu64, *tokens,
                        t->room);
    return DSP_OK;
}

static enum dsp_status next_batch(struct trainer *t, struct dsp_task_batch *out, struct dsp_error *err)
{
    if (t->stream == STREAM_TO_READ)
        DSP_TRY(read_stream(t, err));
    struct dsp_batch batch = {.size = sizeof batch};
    DSP_TRY(dsp_worker_next(t->worker, &batch, err));
    t->watchdog.step = batch.step;
    t->watchdog.phase = DSP_WATCHDOG_COMPUTING;
    bool claimed = batch.kind == DSP_BATCH_CLAIMED && t->stream == STREAM_CLAIMED;
    *out = (struct dsp_task_batch){
        .pass = {.learn = batch.kind != DSP_BATCH_VALIDATION, .loss_scale = (float)batch.loss_scale},
        .samples = claimed ? NULL : batch.samples,
        .count = claimed ? t->task->texts.stream->count : batch.sample_count,
        .max_length = batch.max_length,
    };
    return DSP_OK;
}

static enum dsp_status micro_step(struct trainer *t, struct dsp_error *err)
{
    struct dsp_task_batch batch;
    uint64_t tokens;
    DSP_TRY(next_batch(t, &batch, err));
    DSP_TRY(count_tokens(t, &batch, &tokens, err));

    struct dsp_task_result found;
    double start_s = dsp_now_s();
    /* This is the forward and the backward pass. declare.c has bound the task to the library's buffers. */
    DSP_TRY(t->task->ops->run(t->task, &batch, &found, err));
    double took_s = (dsp_now_s() - start_s) * t->options->slowdown;
    dsp_pause_until(start_s + took_s);
    t->watchdog.batches_run++;
    t->watchdog.phase = DSP_WATCHDOG_WAITING;
    if (batch.pass.learn) {
        t->micro_steps++;
        t->tokens += tokens;
        t->busy_s += took_s;
    }
    if (!batch.samples)
        t->stream = STREAM_TO_READ;

    struct dsp_result result = {
        .size = sizeof result,
        .weight = found.weight,
        .loss_sum = found.score.loss_sum,
        .correct = batch.pass.learn ? 0 : found.score.correct,
        .tokens = batch.samples ? 0 : tokens,
    };
    return dsp_worker_report(t->worker, &result, err);
}

/* From the start to the end. */

static struct dsp_worker *volatile worker_to_drain;

static void on_sigterm(DSP_UNUSED int number)
{
    dsp_worker_drain(worker_to_drain);
}

/* A second SIGTERM ends the process at once. */
static void drain_on_sigterm(struct dsp_worker *w)
{
    worker_to_drain = w;
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_sigterm, .sa_flags = SA_RESETHAND | SA_RESTART},
              NULL);
}

static enum dsp_status work(struct trainer *t, struct dsp_device *d, struct dsp_error *err)
{
    struct dsp_worker_options options = t->options->worker;
    options.log = log_line;
    if (options.name)
        log_as(options.name);
    DSP_TRY(dsp_worker_connect(&options, &t->worker, err));
    t->watchdog.phase = DSP_WATCHDOG_JOINING;
    DSP_TRY(dsp_declare_task(t->worker, t->options->stream, d, &t->task, err));
    DSP_TRY(join(t, err));
    drain_on_sigterm(t->worker);
    for (;;)
        DSP_TRY(micro_step(t, err));
}

/* Returns DSP_DONE, or the fault that ended the stream. */
static enum dsp_status account_for_stream(const struct dsp_stream *s, struct dsp_error *err)
{
    dsp_corpus_report(&s->window, "the stream");
    if (s->skipped > 0)
        dsp_warn("skipped %" PRIu64 " of the stream's samples, which were over the cap", s->skipped);
    if (s->end.code == DSP_OK || s->end.code == DSP_DONE)
        return DSP_DONE;
    *err = s->end;
    return err->code;
}

enum dsp_status dsp_train(const struct dsp_train_options *options, struct dsp_device *d,
                          struct dsp_error *err)
{
    struct trainer t = {.options = options};
    dsp_worker_watchdog_start(&t.watchdog);
    enum dsp_status status = work(&t, d, err);
    dsp_worker_watchdog_stop(&t.watchdog, status == DSP_DONE ? "the job has ended" : err->text);
    signal(SIGTERM, SIG_IGN); /* The worker is about to be freed, and the process to exit. */
    if (status == DSP_RELEASED)
        dsp_log("leaving the job: %s", err->text);
    else if (status == DSP_DONE && !t.joined)
        dsp_log("%s", err->text);
    else if (status != DSP_DONE)
        dsp_worker_abandon(t.worker, err->text);
    else
        dsp_log("done after %" PRIu64 " micro-steps and %s tokens, at %s tokens/s while computing",
                t.micro_steps, dsp_text_count((double)t.tokens).text,
                dsp_text_count(t.busy_s > 0 ? (double)t.tokens / t.busy_s : 0).text);
    if (status == DSP_RELEASED)
        status = DSP_DONE;
    if (t.joined && t.task->texts.stream && account_for_stream(t.task->texts.stream, err) != DSP_DONE)
        status = err->code;
    dsp_task_close(t.task);
    dsp_worker_close(t.worker);
    return status;
}
