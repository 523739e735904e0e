/* dsrun learns of the job only by asking for its status. A job directory can answer for an earlier run or for
 * another daemon, so this file decides which answers to believe. It also matches the status's lists of
 * workers and daemons to this node's processes, by host and pid. */
#include "server/ctl/status_poll.h"

#define STATUS_TIMEOUT_S 1
#define NODE_SKEW_S 10 /* How much later than a follower the head's node may start. */

struct dsp_status_poll dsp_status_poll_make(struct dsp_processes *processes)
{
    return (struct dsp_status_poll){processes, .doubt_until_s =
                                                   processes->launch->joins ? 0 : dsp_now_s() + NODE_SKEW_S};
}

static pid_t pid_of(const json_t *object)
{
    return (pid_t)json_integer_value(json_object_get(object, "pid"));
}

/* A worker's command may be a wrapper, so the process that joins is known by its group. */
static const json_t *find_entry(const struct dsp_process *p, const json_t *status)
{
    const json_t *list = json_object_get(status, p->role == DSP_PROCESS_WORKER ? "workers" : "daemons");
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        if (strcmp(dsp_field_text(entry, "host"), host) == 0 &&
            (p->joined_pid ? p->joined_pid == pid_of(entry) : p->child.pid == getpgid(pid_of(entry))))
            return entry;
    }
    return NULL;
}

static void track_process(struct dsp_status_poll *poll, struct dsp_process *p, const json_t *status)
{
    const json_t *entry = find_entry(p, status);
    poll->join_is_pending |= !entry && p->child.pid;
    if (entry) {
        p->joined_pid = pid_of(entry);
        p->dropped_s = 0;
    } else if (p->joined_pid && p->dropped_s == 0) {
        p->dropped_s = dsp_now_s();
    }
    /* A dropped process joins again within the grace period, unless it hangs. But a worker with a stream may
     * only be waiting for its data. */
    bool is_overdue = p->dropped_s > 0 && dsp_now_s() > p->dropped_s + DSP_GRACE_S;
    if (is_overdue && (p->role == DSP_PROCESS_SHARD || !poll->streams))
        dsp_child_signal(&p->child, SIGKILL);
}

static void take_status(struct dsp_status_poll *poll, const json_t *status)
{
    struct dsp_processes *t = poll->processes;
    poll->streams |= json_is_true(json_object_get(status, "streams"));
    poll->streams_rewind = json_is_true(json_object_get(status, "streams_rewind"));
    poll->join_is_pending = false;
    /* A rollback disconnects every worker, and none can return until the job has all its shards. */
    if ((double)json_array_size(json_object_get(status, "daemons")) < dsp_field_number(status, "shards"))
        dsp_processes_expect_rejoin(t, DSP_PROCESS_WORKER);
    for (struct dsp_process *p = t->items; p < t->items + t->count; p++)
        if (p->role != DSP_PROCESS_HEAD)
            track_process(poll, p, status);
}

static struct dsp_target target_of(const struct dsp_status_poll *poll, bool must_be_live)
{
    return (struct dsp_target){.job.job_dir = poll->processes->launch->job_dir, .must_be_live = must_be_live};
}

/* Takes over the request. Returns NULL if there is no answer. */
static json_t *ask(struct dsp_target target, json_t *request)
{
    json_t *status;
    struct dsp_error ignored;
    return dsp_client_send(&target, request, STATUS_TIMEOUT_S, &status, &ignored) == DSP_OK ? status : NULL;
}

json_t *dsp_status_poll_run(struct dsp_status_poll *poll)
{
    struct dsp_target target = target_of(poll, false);
    json_auto_t *status = ask(target, json_pack("{ss}", "cmd", "status"));
    bool follows = poll->processes->launch->follows;
    if (follows ? dsp_job_state_is_final(dsp_job_state_of(status)) && dsp_now_s() < poll->doubt_until_s
                : pid_of(status) != poll->head_pid)
        return NULL;
    poll->doubt_until_s = 0;
    poll->head_is_reachable = status && dsp_locator_has_endpoint(&target.job);
    if (pid_of(status) != poll->head_pid)
        dsp_processes_expect_rejoin(poll->processes, DSP_PROCESS_ANY);
    poll->head_pid = pid_of(status);
    if (status)
        take_status(poll, status);
    return json_incref(status);
}

/* A signal would not do: Slurm sends its own to every process, and a second one ends a worker at once. */
void dsp_status_poll_drain_workers(const struct dsp_status_poll *poll)
{
    const struct dsp_processes *t = poll->processes;
    struct dsp_target head = target_of(poll, true);
    json_auto_t *status = ask(head, json_pack("{ss}", "cmd", "status"));
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++) {
        if (p->role != DSP_PROCESS_WORKER)
            continue;
        json_t *name = json_object_get(find_entry(p, status), "name");
        json_auto_t *reply = name ? ask(head, json_pack("{ss sO}", "cmd", "drain", "worker", name)) : NULL;
        if (!reply)
            dsp_child_signal(&p->child, SIGTERM);
    }
}
