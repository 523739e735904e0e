#include "server/client.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "proto/channel.h"
#include "proto/loop.h"

const char *dsp_field_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double dsp_field_number(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

json_t *dsp_status_awaited(const json_t *status)
{
    json_t *set = json_object(), *names = json_object_get(status, "waiting_for");
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_set(set, json_string_value(json_array_get(names, i)), json_null());
    return set;
}

static enum dsp_status parse_reply(const char *text, json_t **reply, struct dsp_error *err)
{
    json_t *value = json_loads(text, 0, NULL);
    if (dsp_field_text(value, "state")[0]) {
        *reply = value;
        return DSP_OK;
    }
    const char *refusal = dsp_field_text(value, "error");
    enum dsp_status code =
        json_is_true(json_object_get(value, "bad_input")) ? DSP_ERR_INPUT : DSP_ERR_PROTOCOL;
    dsp_error_set(err, code, "%s", refusal[0] ? refusal : "the reply is not a dsparam status");
    json_decref(value);
    return code;
}

/* Over the control socket. */

static enum dsp_status converse(FILE *socket, const char *path, const char *request, double timeout_s,
                                json_t **reply, struct dsp_error *err)
{
    int fd = fileno(socket);
    if (isfinite(timeout_s)) {
        struct timeval limit = {(time_t)timeout_s, (suseconds_t)(1e6 * fmod(timeout_s, 1))};
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    }
    int fault = dsp_local_socket_attach(fd, path, false);
    if (fault || (fault = dsp_write_all(fd, request, strlen(request))))
        return dsp_fail(err, DSP_ERR_LOST, "no daemon answers at %s: %s", path, strerror(fault));

    char *line = NULL;
    size_t capacity = 0;
    enum dsp_status status;
    errno = 0;
    if (getline(&line, &capacity, socket) > 0)
        status = parse_reply(line, reply, err);
    else if (errno == EAGAIN)
        status = dsp_fail(err, DSP_ERR_TIMEOUT, "the daemon at %s has not answered in %g s", path, timeout_s);
    else
        status = dsp_fail(err, DSP_ERR_LOST, "the daemon at %s went away without answering", path);
    free(line);
    return status;
}

static enum dsp_status ask_socket(const char *path, const char *request, double timeout_s, json_t **reply,
                                  struct dsp_error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "r");
    if (!stream)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make a socket: %m");
    enum dsp_status status = converse(stream, path, request, timeout_s, reply, err);
    fclose(stream);
    return status;
}

/* Over the authenticated endpoint. */

struct call {
    struct dsp_channel *channel;
    uv_timer_t timer;
    const char *request;
    json_t **reply;
    struct dsp_error error;
};

static void on_opened(void *owner)
{
    struct call *call = owner;
    Dsp__Json request = DSP__JSON__INIT;
    request.text = (char *)call->request;
    dsp_channel_send(call->channel, DSP_FRAME(REQUEST, request, &request), NULL);
    dsp_channel_keep_alive(call->channel, DSP_CLIENT_SILENCE_S);
}

static void hang_up(struct call *call)
{
    dsp_channel_close(call->channel, &(struct dsp_error){DSP_DONE, ""});
    uv_close((uv_handle_t *)&call->timer, NULL);
}

static void on_frame(void *owner, const Dsp__Frame *frame)
{
    struct call *call = owner;
    parse_reply(frame->body_case == DSP__FRAME__BODY_REPLY ? frame->reply->text : "", call->reply,
                &call->error);
    hang_up(call);
}

static void on_closed(void *owner, const struct dsp_error *why)
{
    struct call *call = owner;
    call->error = *why;
    if (why->code == DSP_DONE ||
        why->code == DSP_ERR_TRAINING) /* It exited under us; its directory says how. */
        call->error.code = DSP_ERR_LOST;
    uv_close((uv_handle_t *)&call->timer, NULL);
}

static void on_late(uv_timer_t *timer)
{
    struct call *call = timer->data;
    dsp_error_set(&call->error, DSP_ERR_TIMEOUT, "it has not answered in time");
    hang_up(call);
}

static enum dsp_status ask_endpoint(const struct dsp_locator *job, const char *request, double timeout_s,
                                    json_t **reply, struct dsp_error *err)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, on_closed};
    union dsp_address address;
    struct dsp_key key;
    uv_loop_t loop;
    DSP_TRY(dsp_locator_read(job, &address, &key, err));
    if (uv_loop_init(&loop) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an event loop");

    struct call call = {.request = request, .reply = reply};
    uv_timer_init(&loop, &call.timer);
    call.timer.data = &call;
    uv_timer_start(&call.timer, on_late, dsp_milliseconds(timeout_s), 0);
    call.channel = dsp_channel_connect(&loop, &address, &key, &events, &call);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    if (call.error.code == DSP_OK)
        return DSP_OK;
    *err = call.error;
    return dsp_wrap(err, "the head at %s", dsp_address_text(&address).text);
}

static enum dsp_status ask_directory(const struct dsp_target *target, const char *request, double timeout_s,
                                     json_t **reply, struct dsp_error *err)
{
    const struct dsp_locator *job = &target->job;
    char *path = dsp_format("%s/" DSP_CONTROL_FILE, job->job_dir);
    enum dsp_status status = ask_socket(path, request, timeout_s, reply, err);
    free(path);
    if (status == DSP_ERR_LOST)
        status = ask_endpoint(job, request, timeout_s, reply, err);
    if (status != DSP_ERR_LOST)
        return status;
    if (target->must_be_live)
        return dsp_wrap(err, "no job is running in %s", job->job_dir);
    *reply = dsp_locator_last_status(job);
    return *reply ? DSP_OK : dsp_wrap(err, "no job is running in %s, and none has ended there", job->job_dir);
}

enum dsp_status dsp_client_send(const struct dsp_target *target, json_t *request, double timeout_s,
                                json_t **reply, struct dsp_error *err)
{
    char *text = json_dumps(request, JSON_COMPACT), *line = dsp_format("%s\n", text);
    enum dsp_status status;
    if (target->control)
        status = ask_socket(target->control, line, timeout_s, reply, err);
    else if (target->job.job_dir)
        status = ask_directory(target, line, timeout_s, reply, err);
    else
        status = ask_endpoint(&target->job, line, timeout_s, reply, err);
    free(line);
    free(text);
    json_decref(request);
    return status;
}

enum dsp_status dsp_client_ask(const struct dsp_target *target, const char *command, double timeout_s,
                               json_t **reply, struct dsp_error *err)
{
    return dsp_client_send(target, json_pack("{ss}", "cmd", command), timeout_s, reply, err);
}
