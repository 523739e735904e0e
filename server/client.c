/* A blocking client of the head. Each call makes its own connection, over the control socket or the
 * authenticated endpoint, so threads may call at once.
 *
 * A head may exit as soon as its job ends, so a client that asked for the status and then connected again to
 * wait could miss the end. dsp_client_wait() sends both requests in one write. The head reads them together,
 * and so has the wait before the client has the status. */
#include "server/client.h"

#include "common/file.h"
#include "proto/channel.h"
#include "proto/loop.h"

#define STATUS_REQUEST "{\"cmd\":\"status\",\"losses\":true}\n"

struct call {
    const char *request; /* One line. */
    double timeout_s;
    dsp_status_fn *on_status; /* Unless it is NULL, STATUS_REQUEST goes first, and this gets its reply. */
    void *context;
    json_t **reply;
};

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

json_t *dsp_status_overdue(const json_t *status)
{
    /* Nothing says how long a first step should take, so it gets as long as the head gives before it logs a
     * wait. */
    double last_s = dsp_field_number(status, "seconds");
    double usual_s = dsp_job_state_of(status) == DSP_JOB_WAITING ? 0
                     : isfinite(last_s) && last_s > 0            ? 2 * last_s
                                                      : dsp_field_number(status, "worker_timeout_s") / 2;
    json_t *overdue = json_object(), *wait;
    size_t i;
    json_array_foreach(json_object_get(status, "waits"), i, wait)
        if (dsp_field_number(wait, "seconds") >= fmax(usual_s, 1))
            json_object_set(overdue, dsp_field_text(wait, "for"), wait);
    return overdue;
}

static enum dsp_status parse_reply(const char *text, json_t **reply, struct dsp_error *err)
{
    json_auto_t *value = json_loads(text, 0, NULL);
    if (dsp_field_text(value, "state")[0]) {
        *reply = json_incref(value);
        return DSP_OK;
    }
    const char *refusal = dsp_field_text(value, "error");
    enum dsp_status code =
        json_is_true(json_object_get(value, "bad_input")) ? DSP_ERR_INPUT : DSP_ERR_PROTOCOL;
    return dsp_fail(err, code, "%s", refusal[0] ? refusal : "the reply is not a dsparam status");
}

/* Takes the call's next reply. If that is the status that comes before a wait, another reply is due. */
static enum dsp_status take_reply(struct call *call, const char *text, struct dsp_error *err)
{
    if (!call->on_status)
        return parse_reply(text, call->reply, err);
    json_auto_t *status = NULL;
    DSP_TRY(parse_reply(text, &status, err));
    call->on_status(call->context, status);
    call->on_status = NULL;
    return DSP_OK;
}

/* Over the control socket. */

static enum dsp_status read_reply(FILE *socket, const char *path, struct call *call, struct dsp_error *err)
{
    DSP_AUTOFREE char *line = NULL;
    errno = 0;
    if (getline(&line, &(size_t){0}, socket) > 0)
        return take_reply(call, line, err);
    if (errno == EAGAIN)
        return dsp_fail(err, DSP_ERR_TIMEOUT, "the daemon at %s has not answered in %g s", path,
                        call->timeout_s);
    return dsp_fail(err, DSP_ERR_LOST, "the daemon at %s went away without answering", path);
}

static enum dsp_status converse(FILE *socket, const char *path, struct call call, struct dsp_error *err)
{
    int fd = fileno(socket);
    if (isfinite(call.timeout_s)) {
        struct timeval limit = {(time_t)call.timeout_s, (suseconds_t)(1e6 * fmod(call.timeout_s, 1))};
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    }
    DSP_AUTOFREE char *lines = dsp_format("%s%s", call.on_status ? STATUS_REQUEST : "", call.request);
    int fault = dsp_local_socket_attach(fd, path, false);
    fault = fault ? fault : dsp_write_all(fd, lines, strlen(lines));
    if (fault)
        return dsp_fail(err, DSP_ERR_LOST, "no daemon answers at %s: %s", path, strerror(fault));
    if (call.on_status)
        DSP_TRY(read_reply(socket, path, &call, err));
    return read_reply(socket, path, &call, err);
}

static enum dsp_status ask_socket(const char *path, const struct call *call, struct dsp_error *err)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "r");
    if (!stream)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make a socket: %m");
    enum dsp_status status = converse(stream, path, *call, err);
    fclose(stream);
    return status;
}

/* Over the authenticated endpoint. */

struct connection {
    struct call call;
    struct dsp_channel *channel;
    uv_timer_t timer;
    struct dsp_error error;
};

static void post_request(struct connection *c, const char *text)
{
    Dsp__Json request = {DSP_MESSAGE(json), .text = (char *)text};
    dsp_channel_post(c->channel, DSP_FRAME(REQUEST, request, &request), NULL);
}

static void on_opened(void *owner)
{
    struct connection *c = owner;
    if (c->call.on_status)
        post_request(c, STATUS_REQUEST);
    post_request(c, c->call.request);
    dsp_channel_keep_alive(c->channel, DSP_CLIENT_SILENCE_S);
}

static void hang_up(struct connection *c)
{
    dsp_channel_close(c->channel, &(struct dsp_error){DSP_DONE, ""});
    uv_close((uv_handle_t *)&c->timer, NULL);
}

static void on_frame(void *owner, const Dsp__Frame *frame)
{
    struct connection *c = owner;
    const char *text = frame->body_case == DSP__FRAME__BODY_REPLY ? frame->reply->text : "";
    bool is_last = !c->call.on_status;
    if (take_reply(&c->call, text, &c->error) != DSP_OK || is_last)
        hang_up(c);
}

/* A head that exits closes with the job's outcome. To a client with no reply, that is only a lost head. */
static void on_closed(void *owner, const struct dsp_error *why)
{
    struct connection *c = owner;
    c->error = *why;
    if (why->code == DSP_DONE || why->code == DSP_ERR_TRAINING)
        c->error.code = DSP_ERR_LOST;
    uv_close((uv_handle_t *)&c->timer, NULL);
}

static void on_late(uv_timer_t *timer)
{
    struct connection *c = timer->data;
    dsp_error_set(&c->error, DSP_ERR_TIMEOUT, "it has not answered in time");
    hang_up(c);
}

static enum dsp_status ask_address(const struct dsp_head_address *head, const struct call *call,
                                   struct dsp_error *err)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, .closed = on_closed};
    uv_loop_t loop;
    DSP_TRY(dsp_loop_open(&loop, err));

    struct connection c = {.call = *call};
    uv_timer_init(&loop, &c.timer);
    c.timer.data = &c;
    uv_timer_start(&c.timer, on_late, dsp_milliseconds(call->timeout_s), 0);
    c.channel = dsp_channel_connect(&loop, &head->address, &head->key, &events, &c);
    dsp_loop_close(&loop);
    if (c.error.code == DSP_OK)
        return DSP_OK;
    *err = c.error;
    return dsp_wrap(err, "the head at %s", dsp_address_text(&head->address).text);
}

static enum dsp_status ask_endpoint(const struct dsp_locator *job, const struct call *call,
                                    struct dsp_error *err)
{
    struct dsp_head_address head;
    DSP_TRY(dsp_locator_read(job, &head.address, &head.key, err));
    return ask_address(&head, call, err);
}

/* The last status is on disk before anyone hears of the job's end, and a new head removes it before it
 * listens. So it also answers for a head that has ended its job and is slow to exit. */
static enum dsp_status ask_directory(const struct dsp_target *target, const struct call *call,
                                     struct dsp_error *err)
{
    const struct dsp_locator *job = &target->job;
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_CONTROL_FILE, job->job_dir);
    enum dsp_status status = ask_socket(path, call, err);
    if (status == DSP_ERR_LOST)
        status = ask_endpoint(job, call, err);
    if (dsp_is_transient(status) && !target->must_be_live && (*call->reply = dsp_locator_last_status(job)))
        return DSP_OK;
    if (status != DSP_ERR_LOST)
        return status;
    return dsp_wrap(err, "no job is running in %s%s", job->job_dir,
                    target->must_be_live ? "" : ", and none has ended there");
}

static enum dsp_status ask(const struct dsp_target *target, const struct call *call, struct dsp_error *err)
{
    if (target->head)
        return ask_address(target->head, call, err);
    if (target->control)
        return ask_socket(target->control, call, err);
    return target->job.job_dir ? ask_directory(target, call, err) : ask_endpoint(&target->job, call, err);
}

enum dsp_status dsp_client_send(const struct dsp_target *target, json_t *request, double timeout_s,
                                json_t **reply, struct dsp_error *err)
{
    DSP_AUTOFREE char *text = json_dumps(request, JSON_COMPACT);
    DSP_AUTOFREE char *line = dsp_format("%s\n", text);
    json_decref(request);
    return ask(target, &(struct call){line, timeout_s, .reply = reply}, err);
}

enum dsp_status dsp_client_ask(const struct dsp_target *target, const char *command, double timeout_s,
                               json_t **reply, struct dsp_error *err)
{
    return dsp_client_send(target, json_pack("{ss}", "cmd", command), timeout_s, reply, err);
}

enum dsp_status dsp_client_wait(const struct dsp_target *target, double timeout_s, dsp_status_fn *on_status,
                                void *context, json_t **last, struct dsp_error *err)
{
    return ask(target, &(struct call){"{\"cmd\":\"wait\"}\n", timeout_s, on_status, context, last}, err);
}
