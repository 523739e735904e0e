#include "tests/sim/requests.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/full_disk.h"
#include "tests/sim/oracle.h"
#include "tests/sim/rates.h"
#include "tests/sim/sessions.h"

static struct {
    unsigned serial;
    unsigned last_pause, last_resume; /* The serials of the last that were sent. A stop resumes too. */
    enum { RUNNING, PERHAPS_PAUSED, PAUSED } pause;
    uint64_t paused_step;             /* The furthest that the job had got by then. */
    bool stop_sent, worker_stop_sent; /* To this head. */
    struct {
        unsigned unanswered;
        double answered_s;
    } drains[SIM_MAX_WORKERS];
} requests;

void sim_requests_begin(void)
{
    memset(&requests, 0, sizeof requests);
}

static void doubt_pause(void)
{
    if (requests.pause == PAUSED)
        requests.pause = PERHAPS_PAUSED;
}

void sim_requests_on_head_started(bool resumes)
{
    requests.stop_sent = requests.worker_stop_sent = false;
    if (!resumes) {
        doubt_pause();
        sim_rates_doubt();
    }
    if (requests.pause == PAUSED)
        sim_count(SIM_RESTART_PAUSED);
    if (sim_rates_are_set())
        sim_count(SIM_RESTART_WITH_RATE);
}

/* With the update on the workers, a step that they have begun is finished first. */
bool sim_job_must_be_paused(uint64_t step)
{
    return requests.pause == PAUSED && !(sim_job.update_on_workers && step <= requests.paused_step + 1);
}

void sim_requests_on_commit_by_old_head(uint64_t step)
{
    requests.paused_step = DSP_MAX(requests.paused_step, step);
}

bool sim_job_may_be_paused(void)
{
    return requests.pause != RUNNING;
}

bool sim_head_may_be_stopped(void)
{
    return requests.stop_sent;
}

bool sim_head_may_be_stopped_by_worker(void)
{
    return requests.worker_stop_sent;
}

bool sim_worker_may_be_drained(unsigned worker, double since_s)
{
    return requests.drains[worker].unanswered > 0 || requests.drains[worker].answered_s >= since_s;
}

/* Sending. */

static void write_text(const struct sim_request *r, char *text)
{
    static const char *const names[] = {
        [SIM_STATUS] = "status", [SIM_CHECKPOINT] = "checkpoint", [SIM_STOP] = "stop",
        [SIM_PAUSE] = "pause",   [SIM_RESUME] = "resume",         [SIM_WAIT] = "wait"};
    if (r->command == SIM_SET)
        snprintf(text, SIM_REQUEST_SIZE, "{\"cmd\":\"set\",\"key\":\"lr\",\"value\":%.17g}",
                 sim_rate(r->rate));
    else if (r->command == SIM_DRAIN)
        snprintf(text, SIM_REQUEST_SIZE, "{\"cmd\":\"drain\",\"worker\":\"%s\"}", r->name);
    else if (r->command == SIM_UNKNOWN)
        snprintf(text, SIM_REQUEST_SIZE, "{\"cmd\":\"<%u>\"}", r->serial);
    else
        snprintf(text, SIM_REQUEST_SIZE, "{\"cmd\":\"%s\"%s}", names[r->command],
                 r->command == SIM_STATUS && r->serial % 2 ? ",\"losses\":true" : "");
}

void sim_request_send(struct sim_request *r, char text[SIM_REQUEST_SIZE])
{
    r->serial = ++requests.serial;
    r->sent_s = sim_now_s();
    write_text(r, text);
    sim_trace("asks %s", text);
    if (r->command == SIM_DRAIN)
        requests.drains[r->worker].unanswered++;
    if (r->command == SIM_STOP) {
        requests.stop_sent = true;
        requests.worker_stop_sent |= r->by_worker;
    }
    if (r->command == SIM_PAUSE && !r->too_late) {
        requests.last_pause = r->serial;
        requests.pause = DSP_MAX(requests.pause, PERHAPS_PAUSED);
    }
    if (r->command == SIM_STOP || (r->command == SIM_RESUME && !r->too_late)) {
        requests.last_resume = r->serial;
        doubt_pause();
    }
}

/* Replies. */

static uint64_t number(const json_t *reply, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(reply, key));
}

static bool is_change(enum sim_command command)
{
    return command == SIM_SET || command == SIM_PAUSE || command == SIM_RESUME;
}

static bool is_fair_refusal(const struct sim_request *r, const json_t *reply, const char *error)
{
    char serial[16];
    snprintf(serial, sizeof serial, "<%u>", r->serial);
    switch (r->command) {
    case SIM_UNKNOWN:
        return strstr(error, serial);
    case SIM_DRAIN:
        return strstr(error, r->name);
    case SIM_SET:
        return json_is_false(json_object_get(reply, "bad_input")) ||
               (sim_job.update_on_workers && strstr(error, "its script decides the rate"));
    case SIM_CHECKPOINT:
        return strstr(error, "save");
    case SIM_PAUSE:
    case SIM_RESUME:
        return strstr(error, "ended");
    default:
        return false;
    }
}

static bool is_last_status(const json_t *status)
{
    const char *state = json_string_value(json_object_get(status, "state"));
    const char *detail = json_string_value(json_object_get(status, "detail"));
    return strcmp(state, "finished") == 0 || strcmp(state, "failed") == 0 || strstr(detail, "interrupted");
}

static bool is_fitting_status(const struct sim_request *r, const json_t *status)
{
    if (!json_is_string(json_object_get(status, "state")) ||
        !json_is_string(json_object_get(status, "detail")) ||
        (r->too_late && (is_change(r->command) || !is_last_status(status))) ||
        (number(status, "from_step") > 0) != (r->command == SIM_SET && !r->by_worker) ||
        !json_object_get(status, "losses") == (r->command == SIM_STATUS && r->serial % 2))
        return false;
    if (sim_job.update_on_workers && (r->by_worker || r->command == SIM_SET)) /* A worker cannot wait. */
        return r->command != SIM_SET;
    switch (r->command) {
    case SIM_CHECKPOINT: /* If the job was ending, the reply may come after a rollback. */
        return number(status, "checkpoint") >= DSP_MIN(r->step, number(status, "step"));
    case SIM_SET: /* An operator's reply waits for the disk, and the job may roll back meanwhile. */
        return r->by_worker ? json_number_value(json_array_get(json_object_get(status, "rates"), 0)) ==
                                  sim_rate(r->rate)
                            : number(status, "from_step") <= sim_oracle_furthest() + 1;
    case SIM_PAUSE:
        return json_is_true(json_object_get(status, "paused")) || requests.worker_stop_sent;
    case SIM_RESUME:
        return json_is_false(json_object_get(status, "paused"));
    case SIM_STOP:
    case SIM_WAIT:
        return is_last_status(status);
    default:
        return r->command != SIM_UNKNOWN;
    }
}

static void note_effect(const struct sim_request *r, const json_t *status)
{
    sim_oracle_saved(number(status, "checkpoint"));
    if (!sim_copies_were_ever_lost())
        sim_copies_on_seen(number(status, "step"));
    if (r->command == SIM_DRAIN)
        sim_sessions_on_drained(r->name, r->sent_s, number(status, "step"));
    if (r->command == SIM_PAUSE && r->serial > requests.last_resume && !requests.worker_stop_sent) {
        requests.pause = PAUSED;
        requests.paused_step = sim_job.update_on_workers ? sim_oracle_furthest() : 0;
    }
    if (r->command == SIM_RESUME && r->serial > requests.last_pause)
        requests.pause = RUNNING;
}

bool sim_request_on_reply(struct sim_request *r, const char *text)
{
    json_t *reply = json_loads(text, 0, NULL);
    const char *error = json_string_value(json_object_get(reply, "error"));
    char request[SIM_REQUEST_SIZE];
    write_text(r, request);
    sim_trace("has the reply to %s: %s", request, error ? error : "a status");
    if (error && sim_full_disk_explains(r, error)) { /* A change is then in effect, until a head is lost. */
        json_decref(reply);
        return false;
    }
    SIM_CHECK(error ? is_fair_refusal(r, reply, error) : is_fitting_status(r, reply),
              "this is no reply to %s: %s", request, text);
    if (error && strstr(error, "its script decides the rate"))
        sim_count(SIM_RATE_REFUSED);
    if (r->command == SIM_SET && !r->by_worker)
        sim_rates_on_reply(r->rate, number(reply, "from_step"));
    if (r->command == SIM_DRAIN) {
        requests.drains[r->worker].unanswered--;
        requests.drains[r->worker].answered_s = sim_now_s();
    }
    bool accepted = !error;
    if (accepted) {
        note_effect(r, reply);
        r->step = number(reply, "step");
    }
    json_decref(reply);
    return accepted;
}
