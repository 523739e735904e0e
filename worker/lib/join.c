/* Describing the caller's data to a head, and becoming a member of its job. */
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/bounds.h"
#include "proto/data.h"
#include "worker/lib/worker.h"

#define LENGTHS_PER_FRAME (1 << 18)
#define MOST_FRUITLESS_SESSIONS 20

/* The data. */

static enum dsp_status hash_lengths(const char *what, const uint32_t *lengths, size_t count, uint64_t *hash,
                                    struct dsp_error *err)
{
    if (count == 0)
        return DSP_OK;
    if (!lengths)
        return dsp_fail(err, DSP_ERR_INPUT, "the %ss' lengths are missing", what);
    for (size_t i = 0; i < count; i++)
        if (lengths[i] == 0 || lengths[i] > DSP_MAX_SAMPLE_LENGTH)
            return dsp_fail(err, DSP_ERR_INPUT, "%s %zu has length %u; a length is from 1 to %d", what, i,
                            lengths[i], DSP_MAX_SAMPLE_LENGTH);
    uint64_t so_far[crypto_shorthash_KEYBYTES / sizeof *hash] = {*hash};
    crypto_shorthash((uint8_t *)hash, (const uint8_t *)lengths, count * sizeof *lengths,
                     (const uint8_t *)so_far);
    return DSP_OK;
}

/* The caller's data, and what the head is told of it. */
struct description {
    struct dsp_data data;
    Dsp__Data message;
    Dsp__ValidationSet *sets;
    size_t validation_count;
};

static enum dsp_status describe(struct description *d, const struct dsp_data *given, struct dsp_error *err)
{
    const struct dsp_data *data = &d->data;
    DSP_TRY(dsp_read_sized(&d->data, sizeof d->data, given, "dsp_data", err));
    size_t set_count =
        data->validation_sets ? DSP_MIN(data->validation_set_count, DSP_MAX_VALIDATION_SETS + 1) : 0;
    Dsp__Data *m = &d->message;
    m->stream = data->stream;
    m->sample_count = data->sample_count;
    m->fingerprint = data->fingerprint;
    m->sets = dsp_alloc(set_count, sizeof(Dsp__ValidationSet *));
    d->sets = dsp_alloc(set_count, sizeof *d->sets);
    for (; m->n_sets < set_count; m->n_sets++) {
        Dsp__ValidationSet *set = m->sets[m->n_sets] = &d->sets[m->n_sets];
        dsp__validation_set__init(set);
        set->name = (char *)data->validation_sets[m->n_sets].name;
        set->sample_count = data->validation_sets[m->n_sets].sample_count;
    }

    size_t length_count;
    DSP_TRY(dsp_data_check(m, &length_count, err));
    d->validation_count = length_count - data->sample_count;
    DSP_TRY(hash_lengths("sample", data->lengths, data->sample_count, &m->lengths_hash, err));
    return hash_lengths("validation sample", data->validation_lengths, d->validation_count, &m->lengths_hash,
                        err);
}

/* Keeps what a head will need to be told, since there may be more than one. */
static enum dsp_status write_application(struct dsp_worker *w, struct description *d, struct dsp_error *err)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Dsp__Join join = DSP__JOIN__INIT;
    join.host = host;
    join.pid = (uint32_t)getpid();
    join.manifest = w->manifest;
    join.config_offer = w->config_offer;
    join.data = &d->message;
    join.max_tokens = d->data.max_tokens;
    join.micro_batch = d->data.micro_batch;
    join.padded = d->data.padded;
    if (dsp__join__get_packed_size(&join) > DSP_FRAME_LIMIT / 2)
        return dsp_fail(err, DSP_ERR_INPUT, "the model's names and configs take more than %d bytes",
                        DSP_FRAME_LIMIT / 2);

    size_t count = d->data.sample_count;
    w->length_count = count + d->validation_count;
    if (!(w->lengths = malloc((w->length_count + 1) * sizeof *w->lengths)))
        return dsp_fail(err, DSP_ERR_MEMORY, "no memory for the lengths of %zu samples", w->length_count);
    for (size_t i = 0; i < w->length_count; i++)
        w->lengths[i] = i < count ? d->data.lengths[i] : d->data.validation_lengths[i - count];
    w->application = dsp_message_copy(&join);
    return DSP_OK;
}

/* Joining, the first time or again. */

/* The old session's transfers must end before the new one's begin, and its addresses be forgotten. */
static enum dsp_status reconnect(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_error why = w->lost;
    if (++w->fruitless_sessions > MOST_FRUITLESS_SESSIONS)
        return dsp_fail(err, DSP_ERR_LOST, "gave up after joining %d times in vain: %s",
                        MOST_FRUITLESS_SESSIONS, why.text);
    dsp_error_prefix(&why, "joining the job again");
    dsp_worker_log(w, why.text);

    /* A daemon that was frozen, and has been replaced, may yet wake and answer a pull. */
    if (dsp_exchange_close(w)) {
        dsp_gpu_withdraw(w);
        DSP_TRY(dsp_region_renew(&w->region, err));
    }
    dsp_message_free(w->welcome);
    w->welcome = NULL;
    dsp_user_states_clear(&w->state.arriving);
    dsp_user_states_clear(&w->state.bequest);
    dsp_steps_forget(w);
    dsp_steering_forget(w);
    return dsp_session_open(w, w->reconnect_s, err);
}

static bool has_answer(void *worker)
{
    const struct dsp_worker *w = worker;
    return w->welcome || !w->channel;
}

static enum dsp_status ask_to_join(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_transport_open(&w->pump.loop, w->context, dsp_exchange_packet, w, &w->transport, err));
    Dsp__Join join = *w->application;
    join.name = w->name;
    join.ucx_address = dsp_transport_address(w->transport);
    Dsp__FlowControl pace = dsp_steering_pace(w);
    join.flow_control = &pace;
    join.rewinds = w->state.has_own;
    Dsp__Region offer = w->region.handle;
    offer.machine = w->machine.id;
    offer.gpu = w->may_share && !w->job.reproducible ? dsp_gpu_offer(w) : NULL;
    join.region = w->may_share ? &offer : NULL;
    dsp_channel_send(w->channel, DSP_FRAME(JOIN, join, &join), NULL);
    dsp_pump_wait(&w->pump, has_answer, w);
    dsp_gpu_settle(w);
    return dsp_worker_outcome(w, err);
}

/* The first worker of a new job supplies its parameters and lengths; that of a resumed one, the lengths. */
static enum dsp_status supply_if_first(struct dsp_worker *w, struct dsp_error *err)
{
    if (w->welcome->send_parameters && w->trained)
        return dsp_fail(err, DSP_ERR_MISMATCH,
                        "the head at %s has started a new job, not resumed this worker's", w->head.text);
    if (w->welcome->send_parameters) {
        dsp_exchange_supply(w);
        DSP_TRY(dsp_worker_outcome(w, err));
        dsp_state_supply(w);
    }
    for (size_t sent = 0; w->welcome->send_lengths && sent < w->length_count && w->channel;
         sent += LENGTHS_PER_FRAME) {
        Dsp__Lengths lengths = DSP__LENGTHS__INIT;
        lengths.n_lengths = DSP_MIN(LENGTHS_PER_FRAME, w->length_count - sent);
        lengths.lengths = w->lengths + sent;
        dsp_worker_send(w, DSP_FRAME(LENGTHS, lengths, &lengths), 0);
        dsp_pump_turn(&w->pump);
    }
    return DSP_OK;
}

static enum dsp_status enter(struct dsp_worker *w, struct dsp_error *err)
{
    do {
        DSP_TRY(dsp_worker_outcome(w, err));
        if (!w->channel)
            DSP_TRY(reconnect(w, err));
        DSP_TRY(ask_to_join(w, err));
    } while (!w->channel);
    return supply_if_first(w, err);
}

static enum dsp_status enter_job(struct dsp_worker *w, struct dsp_error *err)
{
    enum dsp_status status = enter(w, err);
    if (status != DSP_OK)
        dsp_worker_end(w, err);
    return status;
}

enum dsp_status dsp_worker_rejoin(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(enter_job(w, err));
    if (w->stream != DSP_STREAM_NONE && w->state.has_own)
        w->stream = DSP_STREAM_READING;
    dsp_stream_renew_claim(w);
    return w->state.used ? dsp_fail(err, DSP_RESTORED, "the worker has joined again; load its state")
                         : DSP_OK;
}

static enum dsp_status join(struct dsp_worker *w, struct description *d, struct dsp_error *err)
{
    DSP_TRY(dsp_worker_expect_stage(w, DSP_WORKER_DECLARED, "a worker joins once, after declaring its model",
                                    err));
    dsp_pump_leave(&w->pump); /* As for the buffers. */
    enum dsp_status status = write_application(w, d, err);
    dsp_pump_enter(&w->pump);
    DSP_TRY(status);
    DSP_TRY(dsp_worker_outcome(w, err));
    DSP_TRY(enter_job(w, err));
    free(w->name);
    w->name = dsp_strdup(w->welcome->name);
    w->stream = d->data.stream ? DSP_STREAM_READING : DSP_STREAM_NONE;
    w->stage = DSP_WORKER_JOINED;
    return DSP_OK;
}

enum dsp_status dsp_worker_join(struct dsp_worker *w, const struct dsp_data *data, struct dsp_error *err)
{
    struct description d = {.message = DSP__DATA__INIT};
    enum dsp_status status = describe(&d, data, err); /* It may take a while, so heartbeats must go on. */
    if (status == DSP_OK) {
        dsp_pump_enter(&w->pump);
        status = join(w, &d, err);
        dsp_pump_leave(&w->pump);
    }
    free(d.message.sets);
    free(d.sets);
    return status;
}

const char *dsp_worker_name(const struct dsp_worker *w)
{
    return w->name;
}
