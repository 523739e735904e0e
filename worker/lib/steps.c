/* A worker runs the lowest step first, pushes when asked once it has no lease of that step left, and keeps
 * its sum until the step is committed: a void attempt then costs it another push, and no computing. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/random.h"
#include "worker/lib/worker.h"

/* Returns NULL if there is none. */
static struct dsp_held_lease *first_lease(const struct dsp_worker *w)
{
    struct dsp_held_lease *first = NULL;
    for (size_t i = 0; i < w->lease_count; i++)
        if (!first || w->leases[i].step < first->step)
            first = &w->leases[i];
    return first;
}

static void push_if_due(struct dsp_worker *w)
{
    const struct dsp_held_lease *first = first_lease(w);
    uint64_t step = w->push_asked.step;
    if (step == 0 || step != w->sum.step || w->running.lease || (first && first->step == step) || !w->channel)
        return;
    dsp_exchange_push(w, w->push_asked, w->sum.weight);
    if (!w->channel) /* Its GPU has failed. */
        return;
    dsp_state_push(w, w->push_asked, w->buffers_asked);
    w->sum.pushed = true;
    w->push_asked.step = 0;
}

static bool is_runnable(const Dsp__Lease *lease, uint64_t step)
{
    return step > 0 && lease->kind <= DSP_BATCH_VALIDATION &&
           (lease->n_samples == 0) == (lease->kind == DSP_BATCH_CLAIMED);
}

enum dsp_status dsp_steps_frame(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    Dsp__Frame__BodyCase kind = frame->body_case;
    if (stamp.incarnation != w->identity.incarnation || stamp.credential != w->identity.credential)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a frame with someone else's stamp");

    if (kind == DSP__FRAME__BODY_LEASE && is_runnable(frame->lease, stamp.step)) {
        w->leases = dsp_reserve(w->leases, &w->lease_capacity, w->lease_count + 1, sizeof *w->leases);
        w->leases[w->lease_count++] = (struct dsp_held_lease){stamp.step, dsp_message_copy(frame->lease)};
    } else if (kind == DSP__FRAME__BODY_PUSH) {
        w->push_asked = stamp;
        w->buffers_asked = frame->push->with_buffers;
        push_if_due(w);
    } else if (kind == DSP__FRAME__BODY_COMMIT) {
        w->committed = stamp.step;
        w->loss_scale = frame->commit->loss_scale;
        w->updates = frame->commit->updates;
        w->watch.record_due = frame->commit->record_follows;
        w->trained |= stamp.step > 0;
        if (w->sum.step > 0 && w->sum.step == stamp.step)
            w->sum = (struct dsp_sum){
                .step = stamp.step, .pushed = true, .spent = true, .suspect = frame->commit->not_finite};
    } else if (kind == DSP__FRAME__BODY_DRAIN) {
        w->draining = true;
        eventfd_write(w->wake_fd, 1);
    } else if (kind == DSP__FRAME__BODY_LINK_DOWN) {
        dsp_error_set(&w->link_error, DSP_RELEASED, "%s", frame->link_down->text);
        dsp_session_close(w, &w->link_error);
    } else if (kind == DSP__FRAME__BODY_FINISH) {
        w->finishing = true;
        eventfd_write(w->wake_fd, 1);
    } else {
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a frame of kind %d out of turn", kind);
    }
    return DSP_OK;
}

void dsp_steps_forget(struct dsp_worker *w)
{
    while (w->lease_count > 0)
        dsp_message_free(w->leases[--w->lease_count].lease);
    w->sum = (struct dsp_sum){.spent = true};
    w->push_asked.step = 0;
    w->finishing = false;
}

/* Waiting for a micro-batch. */

enum readiness { NOT_READY, RECORD_READY, EPOCH_ENDED, LEASE_READY };

/* Asks for the parameters that are needed next, and says what the caller can be given now. */
static enum readiness get_ready(struct dsp_worker *w)
{
    const struct dsp_held_lease *first = first_lease(w);
    const struct dsp_worker_watch *watch = &w->watch;
    if (!w->channel)
        return NOT_READY;
    bool epoch_ended = watch->epochs > 0 && watch->epoch >= watch->epochs && !w->finishing && !first;
    if (watch->record_due || watch->count > 0 || epoch_ended) {
        if (!dsp_exchange_fetch(w, w->committed, false) || watch->record_due)
            return NOT_READY;
        return watch->count > 0 ? RECORD_READY : EPOCH_ENDED;
    }
    if (w->finishing) {
        if (dsp_exchange_fetch(w, w->committed, true)) {
            dsp_state_take(w);
            dsp_worker_end(w, &(struct dsp_error){DSP_DONE, "the job has ended"});
        }
        return NOT_READY;
    }
    if (!first) { /* Asking before the commit lets the shard write them as it computes them. */
        if (w->sum.pushed)
            dsp_exchange_fetch(w, w->sum.step, false);
        return NOT_READY;
    }
    bool has_parameters = dsp_exchange_fetch(w, first->step - 1, false);
    return has_parameters && w->committed == first->step - 1 && !w->sum.spent ? LEASE_READY : NOT_READY;
}

static bool has_something_to_do(void *worker)
{
    struct dsp_worker *w = worker;
    return get_ready(w) != NOT_READY || w->sum.spent || !w->channel;
}

static struct dsp_batch describe(const struct dsp_worker *w, const struct dsp_held_lease *held)
{
    const Dsp__Lease *lease = held->lease;
    return (struct dsp_batch){
        .size = sizeof(struct dsp_batch),
        .step = held->step - (lease->kind == DSP_BATCH_VALIDATION),
        .samples = lease->samples,
        .sample_count = lease->n_samples,
        .kind = (enum dsp_batch_kind)lease->kind,
        .max_length = lease->max_length,
        .loss_scale = w->loss_scale,
        .update = w->updates + 1,
        .seed = lease->n_samples
                    ? dsp_random_fork(dsp_random_fork(w->job.seed, held->step), lease->samples[0])
                    : 0,
    };
}

static struct dsp_batch begin_lease(struct dsp_worker *w)
{
    struct dsp_held_lease *first = first_lease(w);
    w->running = *first;
    w->lease_count--;
    memmove(first, first + 1, (size_t)(w->leases + w->lease_count - first) * sizeof *first);
    w->running_since_s = dsp_now_s();
    w->fruitless_sessions = 0;
    if (w->running.lease->kind == DSP_BATCH_CLAIMED)
        dsp_stream_on_lease(w);
    return describe(w, &w->running);
}

static enum dsp_status next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err)
{
    DSP_TRY(dsp_worker_outcome(w, err));
    if (w->stage != DSP_WORKER_JOINED || w->running.lease)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_next() comes after joining, or after reporting the last batch");
    if (w->stream == DSP_STREAM_READING)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "with a stream, dsp_worker_next() comes after a claim or the stream's end");

    dsp_steering_acknowledge(w);
    enum readiness ready;
    while ((ready = get_ready(w)) == NOT_READY) {
        DSP_TRY(dsp_worker_outcome(w, err));
        if (!w->channel)
            DSP_TRY(dsp_worker_rejoin(w, err));
        else if (w->sum.spent)
            dsp_sum_clear(w);
        else
            dsp_pump_wait(&w->pump, has_something_to_do, w);
    }
    if (ready == RECORD_READY) {
        dsp_steering_show(w);
        *batch = (struct dsp_batch){sizeof *batch, w->watch.shown.step, .kind = DSP_BATCH_RECORD,
                                    .record = w->watch.shown.text};
    } else if (ready == EPOCH_ENDED) {
        dsp_state_take_bequest(w);
        *batch = (struct dsp_batch){sizeof *batch, w->committed, .kind = DSP_BATCH_EPOCH_END};
    } else {
        *batch = begin_lease(w);
    }
    return DSP_OK;
}

enum dsp_status dsp_worker_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err)
{
    struct dsp_batch ours = {.size = sizeof ours};
    DSP_TRY(dsp_write_sized(batch, &ours, "dsp_batch", err));
    dsp_pump_enter(&w->pump);
    enum dsp_status status = next(w, &ours, err);
    dsp_pump_leave(&w->pump);
    return status == DSP_OK ? dsp_write_sized(batch, &ours, "dsp_batch", err) : status;
}

bool dsp_worker_is_ready(struct dsp_worker *w)
{
    dsp_pump_enter(&w->pump);
    bool ready = w->stage == DSP_WORKER_JOINED && !w->running.lease && w->committed + 1 == w->sum.step &&
                 get_ready(w) == LEASE_READY;
    dsp_pump_leave(&w->pump);
    return ready;
}

bool dsp_worker_peek(struct dsp_worker *w, size_t nth, struct dsp_batch *batch)
{
    dsp_pump_enter(&w->pump);
    bool held = nth < w->lease_count;
    struct dsp_batch ours = held ? describe(w, &w->leases[nth]) : (struct dsp_batch){0};
    dsp_pump_leave(&w->pump);
    return held && dsp_write_sized(batch, &ours, "dsp_batch", &(struct dsp_error){0}) == DSP_OK;
}

/* Reporting on it. */

static enum dsp_status report(struct dsp_worker *w, const struct dsp_result *given, struct dsp_error *err)
{
    struct dsp_result result;
    DSP_TRY(dsp_worker_outcome(w, err));
    DSP_TRY(dsp_read_sized(&result, sizeof result, given, "dsp_result", err));
    if (!w->running.lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_report() comes once after each dsp_worker_next()");
    if (!(isfinite(result.weight) && result.weight >= 0))
        return dsp_fail(err, DSP_ERR_INPUT, "a batch's weight is a count of 0 or more, not %g",
                        result.weight);

    Dsp__Report message = DSP__REPORT__INIT;
    message.lease = w->running.lease->id;
    message.weight = result.weight;
    message.loss_sum = result.loss_sum;
    message.seconds = dsp_now_s() - w->running_since_s;
    message.used = (ProtobufCBinaryData){result.used ? w->layout.tensor_count : 0, (uint8_t *)result.used};
    message.correct = result.correct;
    message.tokens = result.tokens;
    message.samples = result.samples;
    message.rates = (double *)result.rates;
    message.momenta = (double *)result.momenta;
    message.n_rates = result.rates ? w->manifest->n_groups : 0;
    message.n_momenta = result.momenta ? message.n_rates : 0;
    uv_timer_stop(&w->expiry);
    w->guess.samples = result.samples;
    w->guess.tokens = result.tokens ? result.tokens : result.samples;
    dsp_worker_send(w, DSP_FRAME(REPORT, report, &message), w->running.step);

    if (w->running.lease->kind != DSP_BATCH_VALIDATION) {
        dsp_sum_add(w, w->running.step, result.weight);
        dsp_state_on_report(w);
    }
    dsp_message_free(w->running.lease);
    w->running.lease = NULL;
    push_if_due(w);
    return DSP_OK;
}

enum dsp_status dsp_worker_report(struct dsp_worker *w, const struct dsp_result *result,
                                  struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    enum dsp_status status = report(w, result, err);
    dsp_pump_leave(&w->pump);
    return status;
}

/* Halves what the batch cost rather than the cap, which may have been far above that. The token cap keeps
 * room for any sample that the worker could take before, or the job might be left with nobody who can; the
 * sample cap goes on from there. */
static void shrink_caps(struct dsp_worker *w, const Dsp__Lease *lease)
{
    Dsp__Join *join = w->application;
    size_t first = lease->kind == DSP_BATCH_VALIDATION ? join->data->sample_count : 0;
    uint64_t sum = 0, longest = 0, needed = 0;
    for (size_t i = 0; i < lease->n_samples && first + lease->samples[i] < w->length_count; i++) {
        uint64_t length = DSP_MIN(w->lengths[first + lease->samples[i]], lease->max_length);
        sum += length;
        longest = DSP_MAX(longest, length);
    }
    uint64_t cap = join->max_tokens ? join->max_tokens : w->job.max_tokens ? w->job.max_tokens : UINT32_MAX;
    for (size_t i = 0; i < w->length_count; i++)
        needed = DSP_MAX(needed, DSP_MIN(w->lengths[i], cap));

    uint64_t half = (join->padded ? lease->n_samples * longest : sum) / 2;
    join->max_tokens = (uint32_t)DSP_MIN(DSP_MAX(half, needed), cap);
    if (half < needed)
        join->micro_batch = (uint32_t)lease->n_samples / 2;
}

/* It leaves and joins again as a smaller worker, which returns its leases and voids any push. */
static enum dsp_status out_of_memory(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_worker_outcome(w, err));
    if (!w->running.lease)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_out_of_memory() comes in place of dsp_worker_report()");
    size_t count = w->running.lease->n_samples;
    if (count > 1)
        shrink_caps(w, w->running.lease);
    struct dsp_error why;
    dsp_error_set(&why, count == 1 ? DSP_ERR_MEMORY : DSP_RELEASED, "it ran out of memory%s",
                  count == 1 ? " on one sample" : "");
    uv_timer_stop(&w->expiry);
    dsp_message_free(w->running.lease);
    w->running.lease = NULL;
    dsp_session_close(w, &why);
    return DSP_OK;
}

enum dsp_status dsp_worker_out_of_memory(struct dsp_worker *w, struct dsp_error *err)
{
    dsp_pump_enter(&w->pump);
    enum dsp_status status = out_of_memory(w, err);
    dsp_pump_leave(&w->pump);
    return status;
}
