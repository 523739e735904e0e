#include "server/head/admin.h"

#include "common/log.h"
#include "server/head/guests.h"
#include "server/head/set.h"
#include "server/io/json.h"

/* Commands. Each may set what the request waits for, and a failure refuses it. */

struct call {
    struct dsp_head_job *job;
    struct dsp_request *request;
    const json_t *body;
    const char *name; /* Of the command. */
    bool by_worker;
    uint64_t invitation; /* Of the guest that gives it, or 0. */
    json_t *bad_input;   /* For some commands: whether a refusal is the request's own fault. */
};

static enum dsp_status wait_for(struct call *c, enum dsp_request_wait wait, uint64_t number)
{
    c->request->wait = wait;
    c->request->number = number;
    return DSP_OK;
}

/* A change is acknowledged only once a restart would find it. */
static enum dsp_status wait_for_changes(struct call *c)
{
    dsp_change_log_flush(&c->job->changes);
    return wait_for(c, DSP_REQUEST_CHANGES, c->job->changes.count);
}

/* A worker that asks for a checkpoint or a stop is done with the last step, so its record is not sent again.
 */
static void note_finished_step(const struct call *c)
{
    struct dsp_main_role *m = &c->job->steps.main_role;
    m->finished_step = c->by_worker ? m->last_step : m->finished_step;
}

/* A worker that waited for a checkpoint could not give its training state for it. */
static bool must_go_on(const struct call *c)
{
    return c->by_worker && c->job->spec.config.update_on_workers;
}

/* A script that stops the job has come to its last step, so it waits for the disk as it would at any other.
 */
static enum dsp_status wait_for_end(struct call *c)
{
    if (must_go_on(c))
        return wait_for(c, DSP_REQUEST_READY, 0);
    return wait_for(c, c->by_worker ? DSP_REQUEST_END : DSP_REQUEST_SAVED_END, 0);
}

static enum dsp_status run_stop(struct call *c, DSP_UNUSED struct dsp_error *err)
{
    note_finished_step(c);
    dsp_job_request_stop(c->job, !c->by_worker);
    return wait_for_end(c);
}

static enum dsp_status run_checkpoint(struct call *c, struct dsp_error *err)
{
    struct dsp_head_job *j = c->job;
    c->request->needs_save = dsp_lifecycle_is_ending(&j->life);
    if (c->request->needs_save)
        return wait_for_end(c);
    if (j->life.state == DSP_HEAD_RECOVERING)
        return dsp_fail(err, DSP_ERR_LOST,
                        "there is nothing to save until the job has been taken up from its daemons");
    if (dsp_lifecycle_is_rolling_back(&j->life))
        return dsp_fail(err, DSP_ERR_LOST,
                        "there is nothing to save: the job has lost a shard, and is rolling back");
    if (j->life.state != DSP_HEAD_TRAINING && j->spec.config.update_on_workers &&
        dsp_bootstrap_lacks_steps(&j->bootstrap))
        return dsp_fail(err, DSP_ERR_LOST,
                        "step %" PRIu64
                        " cannot be saved until the job has its shards, and a worker with that state",
                        j->bootstrap.survivors.logged_step);
    if (dsp_checkpointer_is_up_to_date(&j->checkpointer))
        return wait_for(c, DSP_REQUEST_READY, 0);
    if (j->life.state != DSP_HEAD_TRAINING && !j->steps.is_recovered)
        return dsp_fail(err, DSP_ERR_TRAINING,
                        "there is nothing to save: no worker has supplied the model yet");
    note_finished_step(c);
    dsp_checkpointer_request(&j->checkpointer);
    return wait_for(c, must_go_on(c) ? DSP_REQUEST_READY : DSP_REQUEST_CHECKPOINT, j->steps.ledger.committed);
}

static enum dsp_status run_drain_or_evict(struct call *c, struct dsp_error *err)
{
    const struct dsp_workers *all = &c->job->workers;
    const char *name = json_string_value(json_object_get(c->body, "worker"));
    struct dsp_worker_entry *w = name ? dsp_workers_find_name(all, name) : NULL;
    DSP_EACH_WORKER(other, all)
        if (!w && name && other->state == DSP_ENTRY_QUEUED &&
            strcmp(dsp_workers_name_of(all, other).text, name) == 0)
            w = other;
    if (!w)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no \"worker\" named '%.200s'", name ? name : "");
    if (c->invitation && w->conn->guest.invitation != c->invitation)
        return dsp_fail(err, DSP_ERR_KEY, DSP_ONLY_TRAINS "drain a worker that is not its own");
    bool drains = strcmp(c->name, "drain") == 0;
    if (drains && c->job->life.state < DSP_HEAD_TRAINING && w->join && w->join->position &&
        dsp_bootstrap_lacks_steps(&c->job->bootstrap))
        return dsp_fail(
            err, DSP_ERR_LOST,
            "the job is being loaded again, and may need the training state of worker %.200s; try again",
            name);
    (drains ? dsp_steps_drain_worker : dsp_steps_evict_worker)(&c->job->steps, w);
    return wait_for(c, DSP_REQUEST_READY, 0);
}

static enum dsp_status run_pause_or_resume(struct call *c, struct dsp_error *err)
{
    if (dsp_lifecycle_is_ending(&c->job->life))
        return dsp_fail(err, DSP_ERR_TRAINING, "the job has ended");
    dsp_set_paused(c->job, strcmp(c->name, "pause") == 0);
    return wait_for_changes(c);
}

static enum dsp_status run_set(struct call *c, struct dsp_error *err)
{
    const char *key = json_string_value(json_object_get(c->body, "key"));
    json_t *value = json_object_get(c->body, "value");
    if (!key || !value)
        return dsp_fail(err, DSP_ERR_INPUT, "set needs a \"key\" and a \"value\"");
    enum dsp_status status = dsp_set(c->job, key, value, c->by_worker, &c->request->from_step, err);
    c->bad_input = json_boolean(status == DSP_ERR_INPUT);
    DSP_TRY(status);
    return c->request->from_step ? wait_for_changes(c) : wait_for(c, DSP_REQUEST_READY, 0);
}

static enum dsp_status refuse_input(struct call *c, struct dsp_error *err)
{
    c->bad_input = json_true();
    return dsp_error_code(err);
}

static const char *guest_named(const struct call *c)
{
    const char *name = json_string_value(json_object_get(c->body, "name"));
    return name ? name : "";
}

static enum dsp_status run_invite(struct call *c, struct dsp_error *err)
{
    struct dsp_head_job *j = c->job;
    const char *address = json_string_value(json_object_get(c->body, "address"));
    uint64_t number;
    if (dsp_lifecycle_has_ended(&j->life))
        return dsp_fail(err, DSP_ERR_TRAINING, "the job has ended");
    if ((address && dsp_address_check_public(address, err) != DSP_OK) ||
        dsp_invitations_add(&j->invitations, guest_named(c), &number, err) != DSP_OK)
        return refuse_input(c, err);
    struct dsp_key key = dsp_key_of_invitation(&j->setup->dir->key, number);
    c->request->invitation = dsp_invitation_format(&key, address ? address : j->endpoint);
    dsp_log("guest %s has been invited", guest_named(c));
    return wait_for(c, DSP_REQUEST_INVITATIONS, j->invitations.changes);
}

static enum dsp_status run_revoke(struct call *c, struct dsp_error *err)
{
    struct dsp_head_job *j = c->job;
    uint64_t number;
    if (dsp_invitations_revoke(&j->invitations, guest_named(c), &number, err) != DSP_OK)
        return refuse_input(c, err);
    dsp_conns_revoke(&j->conns, number);
    dsp_log("the invitation of guest %s has been revoked", guest_named(c));
    return wait_for(c, DSP_REQUEST_INVITATIONS, j->invitations.changes);
}

static enum dsp_status run_agreed(struct call *c, DSP_UNUSED struct dsp_error *err)
{
    return wait_for(c, DSP_REQUEST_AGREED, dsp_agreed_refresh(&c->job->agreed));
}

/* The empty reply to a ping shows that the head has handled all that the client sent before. */
static const struct {
    const char *name;
    enum dsp_status (*run)(struct call *c, struct dsp_error *err);
    enum dsp_request_wait wait; /* For a command that has nothing to run. */
    bool for_guests;
} commands[] = {
    {"status", .wait = DSP_REQUEST_READY, .for_guests = true},
    {"wait", .wait = DSP_REQUEST_END, .for_guests = true},
    {"ping", .wait = DSP_REQUEST_IDLE, .for_guests = true},
    {"drain", .run = run_drain_or_evict, .for_guests = true},
    {"agreed", .run = run_agreed, .for_guests = true},
    {"stop", .run = run_stop},
    {"checkpoint", .run = run_checkpoint},
    {"invite", .run = run_invite},
    {"revoke", .run = run_revoke},
    {"evict", .run = run_drain_or_evict},
    {"set", .run = run_set},
    {"pause", .run = run_pause_or_resume},
    {"resume", .run = run_pause_or_resume},
};

static enum dsp_status run(struct call *c, struct dsp_error *err)
{
    const char *name = c->name = json_string_value(json_object_get(c->body, "cmd"));
    if (!name)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a request is an object with a \"cmd\", such as {\"cmd\":\"status\"}");
    for (size_t i = 0; i < DSP_COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, name) != 0)
            continue;
        if (c->invitation && !commands[i].for_guests)
            return dsp_fail(err, DSP_ERR_KEY, DSP_ONLY_TRAINS "give the command %s", name);
        return commands[i].run ? commands[i].run(c, err) : wait_for(c, commands[i].wait, 0);
    }
    return dsp_fail(err, DSP_ERR_INPUT,
                    "unknown command '%.100s'; there are status, wait, stop, checkpoint, pause, resume, "
                    "drain, evict, set, invite, revoke and ping",
                    name);
}

/* Requests and replies. */

static void reply(struct dsp_request *r, json_t *value)
{
    DSP_AUTOFREE char *line = dsp_json_line(value);
    dsp_request_cancel(r);
    r->reply(r, line);
    json_decref(value);
}

void dsp_admin_on_request(struct dsp_admin *a, struct dsp_request *r, const struct dsp_conn *from,
                          const char *text, size_t size)
{
    DSP_ASSERT(r->wait == DSP_REQUEST_IDLE);
    json_error_t fault;
    struct dsp_error err;
    json_auto_t *body = json_loadb(text, size, JSON_DECODE_ANY, &fault);
    *r = (struct dsp_request){r->reply, .with_losses = json_is_true(json_object_get(body, "losses"))};
    struct call c = {a->job, r, body, .by_worker = from && from->worker,
                     .invitation = from ? from->guest.invitation : 0};
    if (!body)
        dsp_error_set(&err, DSP_ERR_INPUT, "the request is not JSON: %s, at byte %d", fault.text,
                      fault.position);
    if (!body || run(&c, &err) != DSP_OK)
        reply(r, json_pack("{ss so*}", "error", err.text, "bad_input", c.bad_input));
    else if (r->wait == DSP_REQUEST_IDLE)
        reply(r, json_object());
    else
        LIST_INSERT_HEAD(&a->pending, r, pending);
}

static bool wait_is_over(const struct dsp_head_job *j, const struct dsp_request *r)
{
    if (r->wait == DSP_REQUEST_CHANGES)
        return j->changes.written >= r->number;
    if (r->wait == DSP_REQUEST_INVITATIONS)
        return j->invitations.written >= r->number;
    if (r->wait == DSP_REQUEST_AGREED)
        return j->agreed.read >= r->number;
    if (r->wait == DSP_REQUEST_CHECKPOINT)
        return j->checkpointer.saved_step != DSP_NO_VERSION && j->checkpointer.saved_step >= r->number;
    return r->wait == DSP_REQUEST_READY || dsp_lifecycle_has_ended(&j->life);
}

/* A checkpoint outlasts a reload, since a survivor may bring its step back. */
static bool awaits_lost_step(const struct dsp_head_job *j, const struct dsp_request *r)
{
    return r->wait == DSP_REQUEST_CHECKPOINT && r->number > j->steps.ledger.committed &&
           (j->life.state == DSP_HEAD_TRAINING || dsp_lifecycle_is_ending(&j->life));
}

void dsp_admin_answer(struct dsp_admin *a)
{
    for (struct dsp_request *r = LIST_FIRST(&a->pending), *after; r; r = after) {
        after = LIST_NEXT(r, pending);
        if (awaits_lost_step(a->job, r)) {
            reply(r, json_pack("{ss}", "error", "the job has gone back before the step was saved"));
            continue;
        }
        if (!wait_is_over(a->job, r))
            continue;
        if (r->needs_save && a->job->checkpointer.error.code != DSP_OK) {
            reply(r, json_pack("{ss}", "error", a->job->checkpointer.error.text));
            continue;
        }
        json_t *status =
            dsp_status_encode(&a->job->status, dsp_lifecycle_has_ended(&a->job->life), r->with_losses);
        if (r->from_step)
            json_object_set_new(status, "from_step", json_integer((json_int_t)r->from_step));
        if (r->invitation)
            json_object_set_new(status, "invitation", json_string(r->invitation));
        if (r->wait == DSP_REQUEST_AGREED)
            json_object_set(status, "agreed", a->job->agreed.values);
        reply(r, status);
    }
}

void dsp_admin_fail(struct dsp_admin *a, enum dsp_request_wait wait, uint64_t reached,
                    const struct dsp_error *why)
{
    for (struct dsp_request *r = LIST_FIRST(&a->pending), *after; r; r = after) {
        after = LIST_NEXT(r, pending);
        if (r->wait == wait && r->number <= reached)
            reply(r, json_pack("{ss}", "error", why->text));
    }
}
