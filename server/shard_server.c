#include "server/shard_server.h"

#include <inttypes.h>

#include "common/log.h"
#include "proto/channel.h"
#include "proto/loop.h"
#include "server/exit.h"
#include "server/monitor/watchdog.h"
#include "server/shard/daemon.h"
#include "server/signals.h"

struct server {
    struct dsp_shard_server_setup setup;
    char role[24]; /* For messages. */
    uint64_t process;
    uv_loop_t loop;
    uv_timer_t timer; /* For the next try at a head or, once it has one, the next check on it. */
    uv_signal_t signals[2];
    struct dsp_daemon *daemon; /* Opened once the interface is known. */

    struct dsp_channel *channel;
    struct dsp_address_text head;
    bool joined, head_is_silent;
    double silence_s;
    struct dsp_key key; /* Of the job whose heads it has served, */
    uint64_t term;      /* and the latest of their terms. */
    struct dsp_search search;

    unsigned signalled;            /* A bit for each signal that has come. */
    struct dsp_error interruption; /* What a signal has made of the outcome. */
    double interrupted_s;
    struct dsp_error outcome;
};

static void end(struct server *s, const struct dsp_error *outcome)
{
    if (s->channel)
        dsp_channel_close(s->channel, outcome);
    s->channel = NULL;
    s->joined = false;
    if (s->outcome.code == DSP_OK)
        s->outcome = *outcome;
    uv_timer_stop(&s->timer);
    uv_stop(&s->loop);
}

static bool only_relays(const struct server *s)
{
    return s->setup.shard == 0;
}

/* Looking for a head. */

static void try_head(uv_timer_t *timer);

static void on_missed(struct server *s, struct dsp_error why)
{
    if (!dsp_search_retry(&s->search, &why)) {
        end(s, &why);
        return;
    }
    if (why.text[0])
        dsp_log("%s", why.text);
    dsp_timer_start(&s->timer, try_head, s->search.pause_s);
}

static void lose_head(struct server *s, struct dsp_error why, double silent_s)
{
    if (why.code != DSP_DONE && why.code != DSP_ERR_TRAINING)
        dsp_error_prefix(&why, "the head at %s", s->head.text);
    s->channel = NULL;
    if (s->joined) {
        s->joined = false;
        dsp_daemon_revoke_all(s->daemon);
        s->search =
            (struct dsp_search){&s->setup.job, s->search.timeout_s, true, .start_s = dsp_now_s() - silent_s};
    }
    if (s->interruption.code != DSP_OK && (dsp_is_transient(why.code) || why.code == DSP_RELEASED))
        end(s, &s->interruption);
    else
        on_missed(s, why);
}

/* The head takes a ping that goes unanswered for a device that has hung, but the ping may never have come. */
static void on_closed(void *server, const struct dsp_error *reason)
{
    struct server *s = server;
    struct dsp_error why = *reason;
    if (why.code == DSP_ERR_DEVICE && s->joined && !dsp_daemon_is_stuck(s->daemon))
        why.code = DSP_ERR_LOST;
    lose_head(s, why, 0);
}

/* A silent head may only have paused, and would then need no rollback. So the connection stays for as long as
 * a search would last, unless there are signs of another head. A guest has nothing to lose, and its NAT may
 * have forgotten the connection. */
static bool is_worth_waiting_for(const struct server *s, double silent_s)
{
    union dsp_address address;
    struct dsp_key key;
    return !s->setup.job.invitation && silent_s < s->silence_s + s->search.timeout_s &&
           s->interruption.code == DSP_OK &&
           dsp_locator_read(&s->setup.job, &address, &key, &(struct dsp_error){0}) == DSP_OK &&
           strcmp(dsp_address_text(&address).text, s->head.text) == 0;
}

static void check_head(uv_timer_t *timer)
{
    struct server *s = timer->data;
    double silent_s = dsp_channel_silent_s(s->channel);
    if (silent_s < s->silence_s || is_worth_waiting_for(s, silent_s)) {
        if (silent_s >= s->silence_s && !s->head_is_silent)
            dsp_warn("the head has been silent for %g s; waiting up to %g s more for it to wake", silent_s,
                     s->search.timeout_s);
        s->head_is_silent = silent_s >= s->silence_s;
        double beat_s = s->silence_s / DSP_BEATS_PER_SILENCE;
        dsp_timer_start(timer, check_head, s->head_is_silent ? DSP_MIN(beat_s, DSP_LONGEST_RETRY_S) : beat_s);
        return;
    }
    struct dsp_error why;
    dsp_channel_close(s->channel,
                      dsp_error_set(&why, DSP_ERR_TIMEOUT, "the connection was silent for %g s", silent_s));
    lose_head(s, why, silent_s - s->silence_s);
}

/* Serving it. */

static void on_notice(void *server, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    struct server *s = server;
    if (s->joined)
        dsp_channel_send(s->channel, DSP_FRAME(NOTICE, notice, (Dsp__Notice *)notice), &stamp);
}

static void on_failed(void *server, const struct dsp_error *why)
{
    end(server, why);
}

/* A relay has nothing to save. But its workers may have had the same signal, and need it to finish their
 * step, so it gives them a worker's timeout to leave first. The head's pings bring it here meanwhile. */
static void leave_if_idle(struct server *s)
{
    if (only_relays(s) && s->interruption.code != DSP_OK &&
        (!dsp_daemon_has_workers(s->daemon) || dsp_now_s() > s->interrupted_s + s->silence_s)) {
        s->outcome = s->interruption;
        end(s, &(struct dsp_error){DSP_RELEASED, "it was interrupted"});
    }
}

/* A head that has been replaced may not know it yet, and would overwrite the copies of its successor. */
static void on_job(struct server *s, const Dsp__Job *job)
{
    if (job->term > 0 && job->term < s->term) {
        const struct dsp_error *why =
            DSP_ERROR(DSP_ERR_LOST, "the head of term %" PRIu64 " has been replaced", job->term);
        dsp_channel_close(s->channel, why);
        lose_head(s, *why, 0);
        return;
    }
    s->term = DSP_MAX(s->term, job->term);
    s->joined = true;
    s->search.timeout_s = job->reconnect_s;
    s->silence_s = job->silence_s;
    dsp_channel_keep_alive(s->channel, s->silence_s);
    dsp_channel_outlast_silence(s->channel);
    dsp_timer_start(&s->timer, check_head, s->silence_s);
    dsp_log("joined the head at %s as %s", s->head.text, s->role);
}

static enum dsp_status take_frame(struct server *s, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    if (s->joined && frame->body_case == DSP__FRAME__BODY_USER_STATE)
        return dsp_daemon_take_item(s->daemon, frame->user_state, err);
    if (!s->joined || frame->body_case != DSP__FRAME__BODY_COMMAND)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head sent a frame of kind %d out of turn",
                        frame->body_case);
    const struct dsp_user_states *record = dsp_daemon_record(s->daemon);
    for (size_t i = 0; frame->command->what_case == DSP__COMMAND__WHAT_RECALL && i < record->count; i++)
        dsp_user_state_send(s->channel, record->items[i], &stamp);
    return dsp_daemon_execute(s->daemon, frame->command, stamp, err);
}

static void on_frame(void *server, const Dsp__Frame *frame)
{
    struct server *s = server;
    struct dsp_error err;
    if (frame->body_case == DSP__FRAME__BODY_JOB && !s->joined)
        on_job(s, frame->job);
    else if (take_frame(s, frame, &err) != DSP_OK)
        end(s, &err);
    else
        leave_if_idle(s);
}

static void on_opened(void *server)
{
    struct server *s = server;
    union dsp_address local = s->setup.local ? *s->setup.local : dsp_channel_local_address(s->channel);
    struct dsp_daemon_setup setup = {&s->loop,
                                     s->setup.device,
                                     s->setup.job.job_dir,
                                     local,
                                     s->setup.machine,
                                     on_notice,
                                     on_failed,
                                     s,
                                     s->setup.job.invitation ? &s->channel : NULL};
    struct dsp_error err;
    if (!s->daemon && dsp_daemon_open(&setup, &s->daemon, &err) != DSP_OK) {
        end(s, &err);
        return;
    }
    Dsp__ShardJoin *join = dsp_daemon_describe(s->daemon);
    join->shard = s->setup.shard;
    join->only_relays = only_relays(s);
    join->process = s->process;
    dsp_channel_send(s->channel, DSP_FRAME(SHARD_JOIN, shard_join, join), NULL);
    dsp_message_free(join);
    dsp_channel_keep_alive(s->channel, DSP_CLIENT_SILENCE_S); /* Until the head gives its own timeout. */
}

static void try_head(uv_timer_t *timer)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, .closed = on_closed};
    struct server *s = timer->data;
    union dsp_address address;
    struct dsp_key key;
    struct dsp_error why;
    if (dsp_search_locate(&s->search, &address, &key, &why) != DSP_OK) {
        on_missed(s, why);
        return;
    }
    s->term = memcmp(key.bytes, s->key.bytes, sizeof key.bytes) == 0 ? s->term : 0;
    s->key = key;
    s->head = dsp_address_text(&address);
    s->channel = dsp_channel_connect(&s->loop, &address, &key, &events, s);
}

/* The first signal lets the head save what the shard has. The same signal again exits at once, in case that
 * hangs. */
static void on_signal(uv_signal_t *handle, int number)
{
    struct server *s = handle->data;
    bool again = s->signalled & 1U << number;
    s->signalled |= 1U << number;
    s->interruption = *DSP_INTERRUPTION(number);
    s->interrupted_s = dsp_now_s();
    if (!s->joined || again)
        end(s, &s->interruption);
    else if (only_relays(s))
        leave_if_idle(s);
    else
        dsp_channel_send(s->channel, DSP_EMPTY_FRAME(DRAIN, drain), NULL);
}

static char *status_line(void *server)
{
    const struct server *s = server;
    if (s->outcome.code != DSP_OK)
        return dsp_strdup(s->outcome.code == DSP_DONE ? "the job has ended" : s->outcome.text);
    if (!s->joined)
        return dsp_format("waiting for the head%s%s", s->search.last_miss.code ? ": " : "",
                          s->search.last_miss.text);
    return dsp_format("%s of the head at %s%s", s->role, s->head.text,
                      !s->interruption.code ? ""
                      : only_relays(s)      ? "; leaving after its workers"
                                            : "; leaving once the job is saved");
}

enum dsp_status dsp_shard_server_run(const struct dsp_shard_server_setup *setup, struct dsp_error *err)
{
    struct server s = {.setup = *setup, .role = "a relay", .process = dsp_secret_number()};
    if (!only_relays(&s))
        snprintf(s.role, sizeof s.role, "shard %u", setup->shard);
    DSP_TRY(dsp_loop_open(&s.loop, err));
    dsp_signals_watch(s.signals, &s.loop, on_signal, &s);
    uv_timer_init(&s.loop, &s.timer);
    s.timer.data = &s;
    s.search = (struct dsp_search){&s.setup.job, DSP_CONNECT_TIMEOUT_S, .start_s = dsp_now_s()};
    uv_timer_start(&s.timer, try_head, 0, 0);
    struct dsp_watchdog *watchdog = dsp_watchdog_open(&s.loop, status_line, &s);
    uv_run(&s.loop, UV_RUN_DEFAULT);

    dsp_watchdog_close(watchdog);
    if (s.daemon && dsp_daemon_is_stuck(s.daemon))
        dsp_daemon_exit_at_once(s.outcome.code, &s.outcome);
    if (s.daemon)
        dsp_daemon_close(s.daemon);
    uv_close((uv_handle_t *)&s.timer, NULL);
    for (size_t i = 0; i < DSP_COUNT_OF(s.signals); i++)
        uv_close((uv_handle_t *)&s.signals[i], NULL);
    dsp_loop_close(&s.loop);
    *err = s.outcome;
    return dsp_error_code(err);
}
