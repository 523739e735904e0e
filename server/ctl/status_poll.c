/* dsrun learns of the job only by asking for its status. A job directory can answer for an earlier run or for
 * another daemon, so this file decides which answers to believe. It also matches the status's lists of
 * workers and daemons to this node's processes, by host and pid. */
#include "server/ctl/status_poll.h"

#include "common/file.h"
#include "common/log.h"
#include "server/ctl/awake.h"

#define STATUS_TIMEOUT_S 1
#define GUEST_TIMEOUT_S 5 /* Its link may be long, and busy. */
#define LONGEST_TCP_BACKOFF_S 120
#define NODE_SKEW_S 10 /* How much later than a follower the head of an unnamed run may start. */

struct dsp_status_poll dsp_status_poll_make(struct dsp_processes *processes)
{
    const struct dsp_launch *launch = processes->launch;
    double doubt_s = launch->run ? DSP_CONNECT_TIMEOUT_S : NODE_SKEW_S;
    return (struct dsp_status_poll){processes, .doubt_until_s = launch->joins ? 0 : dsp_awake_s() + doubt_s};
}

void dsp_status_poll_expect_head(struct dsp_status_poll *poll, pid_t pid)
{
    poll->head_pid = pid;
    json_decref(poll->earlier_status);
    poll->earlier_status =
        dsp_locator_last_status(&(struct dsp_locator){.job_dir = poll->processes->launch->job_dir});
    poll->contact = DSP_CONTACT_NONE_YET;
    poll->answered_s = dsp_awake_s();
    poll->has_address = poll->device_failed = false;
    dsp_processes_expect_rejoin(poll->processes, DSP_PROCESS_ANY);
}

/* Reading a status. */

static pid_t pid_of(const json_t *object)
{
    return (pid_t)json_integer_value(json_object_get(object, "pid"));
}

static size_t count_of(const json_t *status, const char *list)
{
    return json_array_size(json_object_get(status, list));
}

/* A worker's command may be a wrapper, so the process that joins is known by its group. */
static const json_t *find_entry(const struct dsp_process *p, const json_t *status, const char *list)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    for (size_t i = 0; i < count_of(status, list); i++) {
        const json_t *entry = json_array_get(json_object_get(status, list), i);
        if (strcmp(dsp_field_text(entry, "host"), host) == 0 &&
            (p->joined_pid ? p->joined_pid == pid_of(entry) : p->child.pid == getpgid(pid_of(entry))))
            return entry;
    }
    return NULL;
}

static void track_process(struct dsp_status_poll *poll, struct dsp_process *p, const json_t *status)
{
    bool is_worker = p->role == DSP_PROCESS_WORKER;
    const json_t *entry = find_entry(p, status,
                                     is_worker                      ? "workers"
                                     : p->role == DSP_PROCESS_RELAY ? "relays"
                                                                    : "daemons");
    poll->other_workers -= entry && is_worker;
    poll->join_is_pending |= !entry && p->role != DSP_PROCESS_RELAY && (p->child.pid || p->restart_s > 0);
    if (!entry && is_worker) /* The head may keep a worker waiting for as long as it likes. */
        entry = find_entry(p, status, "joining");
    p->was_evicted = !entry && find_entry(p, status, "evicted");
    /* Unless the job is going on without it, a daemon may have the last copy, and the head be cut off. */
    bool is_needed =
        p->role == DSP_PROCESS_SHARD && poll->replicas > 1 && dsp_job_state_of(status) != DSP_JOB_RUNNING;
    if (!entry && is_needed) {
        p->dropped_s = 0;
        return;
    }
    if (entry) {
        p->joined_pid = pid_of(entry);
        p->dropped_s = 0;
    } else if (p->joined_pid && p->dropped_s == 0) {
        p->dropped_s = dsp_awake_s();
    }
    /* A dropped process joins again within the grace period, unless it hangs. But a worker with a stream may
     * only be waiting for its data. */
    bool is_overdue =
        p->dropped_s > 0 && dsp_awake_s() > fmax(p->dropped_s, poll->reconnected_s) + DSP_GRACE_S;
    if (is_overdue && (!is_worker || !poll->streams))
        dsp_child_signal(&p->child, SIGKILL);
}

static void note_record(struct dsp_status_poll *poll, double *record, double step)
{
    if (step > *record) {
        *record = step;
        poll->progress++;
    }
}

static bool waits_for_disk(const json_t *status)
{
    for (size_t i = 0; i < count_of(status, "waits"); i++)
        if (strcmp(dsp_field_text(json_array_get(json_object_get(status, "waits"), i), "for"), "disk") == 0)
            return true;
    return false;
}

static void take_status(struct dsp_status_poll *poll, const json_t *status)
{
    struct dsp_processes *t = poll->processes;
    note_record(poll, &poll->record_step, dsp_field_number(status, "step"));
    note_record(poll, &poll->record_checkpoint, dsp_field_number(status, "checkpoint"));
    poll->worker_timeout_s = json_number_value(json_object_get(status, "worker_timeout_s"));
    poll->other_workers = count_of(status, "workers");
    poll->streams |= json_is_true(json_object_get(status, "streams"));
    poll->streams_rewind = json_is_true(json_object_get(status, "streams_rewind"));
    poll->join_is_pending = count_of(status, "joining") > 0;
    poll->device_failed = json_is_string(json_object_get(status, "device_error"));
    poll->waits_for_disk = waits_for_disk(status);
    poll->shards = (uint32_t)json_integer_value(json_object_get(status, "shards"));
    poll->replicas = (uint32_t)json_integer_value(json_object_get(status, "replicas"));

    /* Loading the job again disconnects every worker, and none can return while it waits for a shard. Heads
     * in containers may have the same pid. */
    double term = json_number_value(json_object_get(status, "term"));
    double reloads = json_number_value(json_object_get(status, "reloads"));
    bool lacks_shard =
        count_of(status, "daemons") < poll->shards && dsp_job_state_of(status) == DSP_JOB_WAITING;
    if (term != poll->term)
        dsp_processes_expect_rejoin(t, DSP_PROCESS_ANY);
    else if (lacks_shard || reloads != poll->reloads)
        dsp_processes_expect_rejoin(t, DSP_PROCESS_WORKER);
    poll->term = term;
    poll->reloads = reloads;
    for (struct dsp_process *p = t->items; p < t->items + t->count; p++)
        if (p->role != DSP_PROCESS_HEAD)
            track_process(poll, p, status);
}

/* Telling runs apart. The head's node writes the run's name in the job directory, for the followers. */

void dsp_status_poll_announce_run(const struct dsp_status_poll *poll)
{
    const struct dsp_launch *launch = poll->processes->launch;
    if (!launch->run || launch->follows)
        return;
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_RUN_FILE, launch->job_dir);
    struct dsp_error err;
    if (dsp_file_write(path, 0666, launch->run, &err) != DSP_OK)
        dsp_warn("%s", err.text);
}

static bool run_is_announced(const struct dsp_launch *launch)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_RUN_FILE, launch->job_dir), *name = NULL;
    struct dsp_error ignored;
    return launch->run && dsp_file_read(path, strlen(launch->run), &name, NULL, &ignored) == DSP_OK &&
           strcmp(name, launch->run) == 0;
}

/* Asking. */

/* Takes over the request. Returns NULL unless a head that is running answers. A head whose disk has gone is
 * not frozen, and has the only copy of the model, so it is also tried where it listens. */
static json_t *ask(const struct dsp_status_poll *poll, json_t *request)
{
    const struct dsp_launch *launch = poll->processes->launch;
    struct dsp_target head = {launch->follows ? NULL : launch->control, .job = dsp_launch_locator(launch),
                              .must_be_live = true};
    double timeout_s = launch->invitation ? GUEST_TIMEOUT_S : STATUS_TIMEOUT_S;
    json_t *status;
    struct dsp_error ignored;
    enum dsp_status outcome = dsp_client_send(&head, json_incref(request), timeout_s, &status, &ignored);
    head.head = &poll->address;
    if (outcome != DSP_OK && outcome != DSP_ERR_TIMEOUT && poll->has_address)
        outcome = dsp_client_send(&head, json_incref(request), timeout_s, &status, &ignored);
    json_decref(request);
    return outcome == DSP_OK ? status : NULL;
}

/* In a container, each run's head has the same pid as the last one's. So while its head is starting, the
 * head's node believes no last status that was there before. */
static bool describes_this_run(const struct dsp_status_poll *poll, const json_t *status, bool is_live)
{
    if (poll->processes->launch->follows)
        return !dsp_job_state_is_final(dsp_job_state_of(status)) || dsp_awake_s() >= poll->doubt_until_s;
    bool is_starting =
        poll->contact == DSP_CONTACT_NONE_YET && dsp_processes_running(poll->processes, DSP_PROCESS_HEAD);
    return pid_of(status) == poll->head_pid &&
           (is_live || !is_starting || !json_equal(status, poll->earlier_status));
}

static void note_answer(struct dsp_status_poll *poll)
{
    struct dsp_locator job = dsp_launch_locator(poll->processes->launch);
    double silence_s = dsp_awake_s() - poll->answered_s;
    if (poll->contact == DSP_CONTACT_NONE_YET)
        dsp_status_poll_announce_run(poll);
    if (!poll->has_address)
        poll->has_address = dsp_locator_read(&job, &poll->address.address, &poll->address.key,
                                             &(struct dsp_error){0}) == DSP_OK;
    /* After a partition, TCP may take as long again to retry a shard's connection. */
    if (poll->contact == DSP_CONTACT_LOST)
        poll->reconnected_s = dsp_awake_s() + fmin(silence_s, LONGEST_TCP_BACKOFF_S);
    /* Workers may have hung up on a head that was silent for so long, and return only after a micro-batch. */
    if (poll->contact == DSP_CONTACT_LOST && silence_s > poll->worker_timeout_s / 2)
        dsp_processes_expect_rejoin(poll->processes, DSP_PROCESS_WORKER);
    poll->contact = DSP_CONTACT_ANSWERS;
    poll->answered_s = dsp_awake_s();
}

json_t *dsp_status_poll_run(struct dsp_status_poll *poll)
{
    const struct dsp_launch *launch = poll->processes->launch;
    if (launch->follows && poll->doubt_until_s > 0 && run_is_announced(launch))
        poll->doubt_until_s = 0;
    json_auto_t *status = ask(poll, json_pack("{ss}", "cmd", "status"));
    bool is_live = status;
    if (!is_live && poll->contact == DSP_CONTACT_ANSWERS)
        poll->contact = DSP_CONTACT_LOST;
    if (!is_live)
        status = dsp_locator_last_status(&(struct dsp_locator){.job_dir = launch->job_dir});
    /* A head that has only rechecked a finished job ends by putting that job's last status back. */
    if (poll->contact == DSP_CONTACT_LOST && !is_live && !launch->follows && launch->nodes == 1 &&
        pid_of(status) != poll->head_pid && dsp_job_state_of(status) == DSP_JOB_FINISHED)
        return json_incref(status);
    if (!describes_this_run(poll, status, is_live))
        return NULL;
    poll->doubt_until_s = 0;
    if (!status)
        return NULL;
    if (pid_of(status) != poll->head_pid)
        dsp_status_poll_expect_head(poll, pid_of(status));
    if (is_live)
        note_answer(poll);
    take_status(poll, status);
    return json_incref(status);
}

/* A signal would not do: Slurm sends its own to every process, and a second one ends a worker at once. */
void dsp_status_poll_drain_workers(const struct dsp_status_poll *poll)
{
    const struct dsp_processes *t = poll->processes;
    json_auto_t *status = ask(poll, json_pack("{ss}", "cmd", "status"));
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++) {
        if (p->role != DSP_PROCESS_WORKER)
            continue;
        json_t *name = json_object_get(find_entry(p, status, "workers"), "name");
        json_auto_t *reply = name ? ask(poll, json_pack("{ss sO}", "cmd", "drain", "worker", name)) : NULL;
        if (!reply)
            dsp_child_signal(&p->child, SIGTERM);
    }
}
