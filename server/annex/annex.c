#include "server/annex/annex.h"

#include <limits.h>
#include <signal.h>
#include <unistd.h>

#include "common/log.h"
#include "proto/channel.h"
#include "proto/loop.h"
#include "server/beacon.h"
#include "server/shard/shard.h"

struct annex {
    struct dsp_annex_setup setup;
    uint64_t process;
    uv_loop_t loop;
    uv_timer_t retry;
    uv_signal_t signals[2];
    struct dsp_shard *shard; /* Opened once the interface is known. */

    struct dsp_channel *channel;
    struct dsp_address_text head;
    bool enlisted;
    double seeking_since_s, patience_s, pause_s;
    struct dsp_error last_miss;

    unsigned signalled;            /* A bit for each signal that has come. */
    struct dsp_error interruption; /* What a signal has made of the outcome. */
    struct dsp_error outcome;
};

static void end(struct annex *a, const struct dsp_error *outcome)
{
    if (a->channel)
        dsp_channel_close(a->channel, outcome);
    a->channel = NULL;
    a->enlisted = false;
    if (a->outcome.code == DSP_OK)
        a->outcome = *outcome;
    uv_timer_stop(&a->retry);
    uv_stop(&a->loop);
}

/* Looking for a head. */

static void try_head(uv_timer_t *timer);

static void begin_seeking(struct annex *a)
{
    a->seeking_since_s = dsp_now_s();
    a->pause_s = DSP_FIRST_RETRY_S;
}

static void on_missed(struct annex *a, struct dsp_error why)
{
    bool late = dsp_now_s() >= a->seeking_since_s + a->patience_s;
    if (dsp_is_transient(why.code) && late)
        dsp_error_set(&why, DSP_ERR_TIMEOUT, "gave up waiting for the head after %g s: %s", a->patience_s,
                      why.text);
    if (!dsp_is_transient(why.code) || late) {
        end(a, &why);
        return;
    }
    if (a->pause_s == DSP_FIRST_RETRY_S || strcmp(why.text, a->last_miss.text) != 0)
        dsp_log("waiting up to %g s for the head: %s", a->patience_s, why.text);
    a->last_miss = why;
    uv_timer_start(&a->retry, try_head, dsp_milliseconds(a->pause_s), 0);
    a->pause_s = DSP_MIN(2 * a->pause_s, DSP_LONGEST_RETRY_S);
}

static void on_closed(void *annex, const struct dsp_error *reason)
{
    struct annex *a = annex;
    struct dsp_error why = *reason;
    if (why.code != DSP_DONE && why.code != DSP_ERR_TRAINING)
        dsp_error_prefix(&why, "the head at %s", a->head.text);
    a->channel = NULL;
    if (a->enlisted) {
        a->enlisted = false;
        dsp_shard_revoke_all(a->shard);
        begin_seeking(a);
    }
    if (a->interruption.code != DSP_OK && (dsp_is_transient(why.code) || why.code == DSP_RELEASED))
        end(a, &a->interruption);
    else
        on_missed(a, why);
}

/* Serving it. */

static void on_notice(void *annex, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    struct annex *a = annex;
    if (a->enlisted)
        dsp_channel_send(a->channel, DSP_FRAME(NOTICE, notice, (Dsp__Notice *)notice), &stamp);
}

static void on_failed(void *annex, const struct dsp_error *why)
{
    end(annex, why);
}

static void on_frame(void *annex, const Dsp__Frame *frame)
{
    struct annex *a = annex;
    struct dsp_error err;
    if (frame->body_case == DSP__FRAME__BODY_JOB && !a->enlisted) {
        a->enlisted = true;
        a->patience_s = frame->job->reconnect_s;
        dsp_channel_keep_alive(a->channel, frame->job->silence_s);
        dsp_log("joined the head at %s as shard %u", a->head.text, a->setup.shard);
    } else if (frame->body_case != DSP__FRAME__BODY_COMMAND || !a->enlisted) {
        dsp_error_set(&err, DSP_ERR_PROTOCOL, "the head sent a frame of kind %d out of turn",
                      frame->body_case);
        end(a, &err);
    } else if (dsp_shard_obey(a->shard, frame->command, dsp_frame_stamp(frame), &err) != DSP_OK) {
        end(a, &err);
    }
}

static void on_opened(void *annex)
{
    struct annex *a = annex;
    union dsp_address local = a->setup.local ? *a->setup.local : dsp_channel_local_address(a->channel);
    struct dsp_shard_setup setup = {&a->loop,  a->setup.device, local, a->setup.machine,
                                    on_notice, on_failed,       a};
    struct dsp_error err;
    if (!a->shard && dsp_shard_open(&setup, &a->shard, &err) != DSP_OK) {
        end(a, &err);
        return;
    }
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Dsp__ShardJoin enlist = DSP__SHARD_JOIN__INIT;
    enlist.shard = a->setup.shard;
    enlist.ucx = (char *)dsp_ucx_signature();
    enlist.ucx_address = dsp_shard_address(a->shard);
    enlist.machine = a->setup.machine.id;
    enlist.host = host;
    enlist.pid = (uint32_t)getpid();
    enlist.process = a->process;
    dsp_channel_send(a->channel, DSP_FRAME(SHARD_JOIN, shard_join, &enlist), NULL);
    dsp_channel_keep_alive(a->channel, DSP_CLIENT_SILENCE_S); /* Until the head sets the pace. */
}

static void try_head(uv_timer_t *timer)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, on_closed};
    struct annex *a = timer->data;
    union dsp_address address;
    struct dsp_key key;
    struct dsp_error why;
    if (dsp_locator_check_end(&a->setup.job, dsp_now_s() - a->seeking_since_s, a->shard != NULL, &why) !=
            DSP_OK ||
        dsp_locator_read(&a->setup.job, &address, &key, &why) != DSP_OK) {
        on_missed(a, why);
        return;
    }
    a->head = dsp_address_text(&address);
    a->channel = dsp_channel_connect(&a->loop, &address, &key, &events, a);
}

/* The first signal lets the head save what we hold. The same again is for when that hangs. */
static void on_signal(uv_signal_t *handle, int number)
{
    struct annex *a = handle->data;
    bool again = a->signalled & 1U << number;
    a->signalled |= 1U << number;
    dsp_error_set(&a->interruption, DSP_ERR_LOST, "interrupted by %s; run dsparamd again to go on",
                  number == SIGINT ? "SIGINT" : "SIGTERM");
    if (a->enlisted && !again)
        dsp_channel_send(a->channel, DSP_EMPTY_FRAME(DRAIN, drain), NULL);
    else
        end(a, &a->interruption);
}

static char *headline(void *annex)
{
    const struct annex *a = annex;
    if (a->outcome.code != DSP_OK)
        return dsp_strdup(a->outcome.code == DSP_DONE ? "the job has ended" : a->outcome.text);
    if (!a->enlisted)
        return dsp_format("waiting for the head%s%s", a->last_miss.code ? ": " : "", a->last_miss.text);
    return dsp_format("shard %u of the head at %s%s", a->setup.shard, a->head.text,
                      a->interruption.code ? "; leaving once the job is saved" : "");
}

enum dsp_status dsp_annex_run(const struct dsp_annex_setup *setup, struct dsp_error *err)
{
    struct annex a = {.setup = *setup, .process = dsp_secret_number(), .patience_s = DSP_CONNECT_TIMEOUT_S};
    int fault = uv_loop_init(&a.loop);
    if (fault)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an event loop: %s", uv_strerror(fault));
    for (size_t i = 0; i < DSP_COUNT_OF(a.signals); i++) {
        uv_signal_init(&a.loop, &a.signals[i]);
        a.signals[i].data = &a;
        uv_signal_start(&a.signals[i], on_signal, i ? SIGINT : SIGTERM);
    }
    uv_timer_init(&a.loop, &a.retry);
    a.retry.data = &a;
    begin_seeking(&a);
    uv_timer_start(&a.retry, try_head, 0, 0);
    struct dsp_beacon *beacon = dsp_beacon_open(&a.loop, headline, &a);
    uv_run(&a.loop, UV_RUN_DEFAULT);

    dsp_beacon_close(beacon);
    if (a.shard)
        dsp_shard_close(a.shard);
    uv_close((uv_handle_t *)&a.retry, NULL);
    for (size_t i = 0; i < DSP_COUNT_OF(a.signals); i++)
        uv_close((uv_handle_t *)&a.signals[i], NULL);
    uv_run(&a.loop, UV_RUN_DEFAULT); /* The farewell leaves, and handles finish closing. */
    uv_loop_close(&a.loop);
    *err = a.outcome;
    return dsp_error_code(err);
}
