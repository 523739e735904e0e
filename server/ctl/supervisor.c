/* The life of one run of dsrun. Three kinds of event move it: a status from the head, a signal, and the exit
 * of a process. An exit means nothing by itself, since a worker exits both when it crashes and when the job
 * finishes, so every exit is judged against a status that was asked for after it. */
#include "server/ctl/supervisor.h"

#include <sysexits.h>

#include "common/bounds.h"
#include "common/file.h"
#include "common/fsm.h"
#include "common/log.h"
#include "common/text.h"
#include "proto/region.h"
#include "server/ctl/awake.h"

#define STALL_S 2
#define EXIT_BAD_INPUT 2

#define TO_AN_END (DSP_TO(DSP_RUN_INTERRUPTED) | DSP_TO(DSP_RUN_ENDED) | DSP_TO(DSP_RUN_FAILED))
static const struct dsp_fsm_state moves[] = {
    [DSP_RUN_AWAITING_HEAD] = {"awaiting the head", DSP_TO(DSP_RUN_STARTING) | TO_AN_END},
    [DSP_RUN_STARTING] = {"starting", DSP_TO(DSP_RUN_TRAINING) | TO_AN_END},
    [DSP_RUN_TRAINING] = {"training", TO_AN_END},
    [DSP_RUN_INTERRUPTED] = {"interrupted", DSP_TO(DSP_RUN_ENDED) | DSP_TO(DSP_RUN_FAILED)},
    /* A follower's processes may outlast the job, and join its next run. */
    [DSP_RUN_ENDED] = {"ended", DSP_TO(DSP_RUN_TRAINING) | DSP_TO(DSP_RUN_FAILED)},
    [DSP_RUN_FAILED] = {"failed", 0},
};

static bool is_follower(const struct dsp_supervisor *s)
{
    return s->processes.launch->follows;
}

static bool runs_head(const struct dsp_supervisor *s)
{
    return dsp_processes_running(&s->processes, DSP_PROCESS_HEAD) > 0;
}

static bool is_ending(const struct dsp_supervisor *s)
{
    return DSP_TO(s->state) & TO_AN_END;
}

/* The job's end changes nothing once the run has failed. */
static void end(struct dsp_supervisor *s)
{
    if (s->state != DSP_RUN_ENDED && s->state != DSP_RUN_FAILED)
        DSP_FSM_MOVE(moves, s->state, DSP_RUN_ENDED);
}

/* The first failure decides the exit status. */
static void fail(struct dsp_supervisor *s, int exit_status)
{
    if (s->state == DSP_RUN_FAILED)
        return;
    DSP_FSM_MOVE(moves, s->state, DSP_RUN_FAILED);
    s->exit_status = exit_status;
}

/* A head gets the time to save the job, and the others are ended when it exits. */
static void stop_everything(struct dsp_supervisor *s, int exit_status)
{
    s->muted = s->state == DSP_RUN_AWAITING_HEAD || s->state == DSP_RUN_STARTING;
    fail(s, exit_status);
    dsp_processes_signal(&s->processes, DSP_PROCESS_HEAD, SIGTERM);
    if (!runs_head(s))
        dsp_processes_terminate(&s->processes);
}

static void give_up(struct dsp_supervisor *s, int exit_status, const char *why)
{
    dsp_progress_bar_clear(&s->bar);
    dsp_log("giving up: %s", why);
    stop_everything(s, exit_status);
}

static void say_how_to_resume(struct dsp_supervisor *s)
{
    dsp_progress_bar_clear(&s->bar);
    dsp_log("to resume this job, run the same command with --job-dir %s", s->processes.launch->job_dir);
}

static void start(struct dsp_supervisor *s, struct dsp_process *p)
{
    struct dsp_error err;
    s->moving_s = dsp_awake_s();
    if (p->role == DSP_PROCESS_HEAD)
        dsp_succession_on_head_starting(&s->succession);
    if (dsp_processes_start(&s->processes, p, &err) != DSP_OK)
        give_up(s, 1, err.text);
    else if (p->role == DSP_PROCESS_HEAD)
        dsp_status_poll_expect_head(&s->poll, p->child.pid);
}

static void start_all(struct dsp_supervisor *s, unsigned roles)
{
    for (size_t i = 0; i < s->processes.count && !is_ending(s); i++)
        if (s->processes.items[i].role & roles)
            start(s, &s->processes.items[i]);
}

void dsp_supervisor_open(struct dsp_supervisor *s, struct dsp_launch *launch)
{
    *s = (struct dsp_supervisor){.processes = dsp_processes_make(launch),
                                 .succession = dsp_succession_open(launch)};
    s->poll = dsp_status_poll_make(&s->processes);
    s->bar.is_the_scripts = launch->runs_script;
    if (!is_follower(s))
        start_all(s, DSP_PROCESS_HEAD);
}

void dsp_supervisor_close(struct dsp_supervisor *s)
{
    dsp_progress_bar_clear(&s->bar);
    const struct dsp_launch *launch = s->processes.launch;
    if (s->poll.contact != DSP_CONTACT_NONE_YET && !launch->follows && launch->nodes == 1 &&
        !dsp_succession_is_replaced(&s->succession)) {
        DSP_AUTOFREE char *store = dsp_format("%s/" DSP_RUN_STORE_DIR, launch->job_dir);
        dsp_directory_remove(store);
    }
    if (launch->has_new_job_dir && s->has_idle_script && s->exit_status == 0)
        dsp_directory_remove(launch->job_dir);
    if (s->exit_status == EX_TEMPFAIL && (launch->has_new_job_dir || launch->runs_script))
        say_how_to_resume(s);
    if (s->failure && s->exit_status != 0 && s->signal_count == 0)
        fputs(s->failure, stderr);
    free(s->failure);
    json_decref(s->poll.earlier_status);
    dsp_processes_free(&s->processes);
}

bool dsp_supervisor_is_done(const struct dsp_supervisor *s)
{
    if (s->state == DSP_RUN_TRAINING &&
        dsp_processes_awaiting_restart(&s->processes, DSP_PROCESS_ANY & ~DSP_PROCESS_RELAY) > 0)
        return false;
    return s->state != DSP_RUN_AWAITING_HEAD && dsp_processes_running(&s->processes, DSP_PROCESS_ANY) == 0;
}

/* Statuses. */

/* A job is stalled when it waits for a worker that nobody is going to start. Other nodes may yet restart
 * theirs. */
static void give_up_if_stalled(struct dsp_supervisor *s, const json_t *status)
{
    double patience_s = s->processes.launch->nodes > 1 ? DSP_CONNECT_TIMEOUT_S : STALL_S;
    if (dsp_job_state_of(status) != DSP_JOB_WAITING || s->poll.contact != DSP_CONTACT_ANSWERS ||
        s->poll.device_failed || s->poll.join_is_pending ||
        json_array_size(json_object_get(status, "waiting_for")) > 0)
        s->moving_s = dsp_awake_s();
    else if (dsp_awake_s() > s->moving_s + patience_s)
        give_up(s, 1, dsp_field_text(status, "detail"));
}

/* Nothing is restarted while this node's head is away. A worker's pause is for the sake of the others, so it
 * ends early if the job is waiting. */
static void restart_due(struct dsp_supervisor *s, enum dsp_job_state job)
{
    if (!is_follower(s) && s->poll.contact != DSP_CONTACT_ANSWERS)
        return;
    for (size_t i = 0; i < s->processes.count && s->state == DSP_RUN_TRAINING; i++) {
        struct dsp_process *p = &s->processes.items[i];
        if (p->restart_s > 0 && (dsp_awake_s() >= p->restart_s || job == DSP_JOB_WAITING))
            start(s, p);
    }
}

static void kill_head_if_frozen(struct dsp_supervisor *s)
{
    if (!dsp_head_watch_finds_frozen(&s->watch, &s->poll, is_ending(s)))
        return;
    dsp_progress_bar_clear(&s->bar);
    dsp_warn("dsparamd has not answered for %s, and is being killed; dsparam.worker_timeout_s is %g",
             dsp_text_duration(dsp_awake_s() - s->poll.answered_s).text, s->poll.worker_timeout_s);
    dsp_processes_signal(&s->processes, DSP_PROCESS_HEAD, SIGKILL);
}

static uint32_t count_shards_here(const json_t *status)
{
    struct dsp_machine machine;
    dsp_machine_identify(&machine, "auto", &(struct dsp_error){0});
    uint32_t count = 0;
    size_t i;
    json_t *daemon;
    json_array_foreach(json_object_get(status, "daemons"), i, daemon)
        count += strcmp(dsp_field_text(daemon, "machine"), machine.id) == 0;
    return count;
}

/* Nodes may differ in their GPUs, so it is the head's number of shards that counts. */
static void start_daemons_for(struct dsp_supervisor *s, const json_t *status)
{
    struct dsp_processes *t = &s->processes;
    size_t first = t->count;
    if (s->poll.shards < 1 || s->poll.shards > DSP_MAX_SHARDS)
        return;
    if (!t->has_daemons)
        dsp_processes_add_daemons(t, s->poll.shards, s->poll.replicas,
                                  t->launch->joins ? count_shards_here(status) : 0);
    dsp_processes_add_for_replicas(t, s->poll.shards, s->poll.replicas);
    for (size_t i = first; i < t->count && !is_ending(s); i++)
        start(s, &t->items[i]);
}

static void take_over_if_due(struct dsp_supervisor *s)
{
    if (s->state != DSP_RUN_TRAINING || !dsp_succession_is_due(&s->succession, &s->poll))
        return;
    dsp_progress_bar_clear(&s->bar);
    dsp_succession_lead(&s->succession, &s->poll);
    start_all(s, DSP_PROCESS_HEAD);
}

static void on_final_status(struct dsp_supervisor *s, const json_t *status)
{
    if (is_follower(s) && dsp_job_state_of(status) == DSP_JOB_FAILED && s->state != DSP_RUN_FAILED)
        give_up(s, 1, dsp_field_text(status, "detail"));
    else if (is_follower(s) && s->state == DSP_RUN_AWAITING_HEAD)
        dsp_log("the job has already ended");
    end(s);
}

/* Between two polls, a job may begin to train and lose its workers. It is then waiting again. */
static bool is_training(const struct dsp_supervisor *s, const json_t *status)
{
    enum dsp_job_state job = dsp_job_state_of(status);
    return job == DSP_JOB_RUNNING || job == DSP_JOB_PAUSED ||
           (s->poll.contact == DSP_CONTACT_ANSWERS &&
            json_is_number(json_object_get(status, "seconds_since_step")));
}

void dsp_supervisor_poll(struct dsp_supervisor *s)
{
    json_auto_t *status = dsp_status_poll_run(&s->poll);
    enum dsp_job_state job = dsp_job_state_of(status);
    bool has_ended = dsp_job_state_is_final(job), trains = is_training(s, status);

    /* A follower's processes can wait for a head by themselves, but would believe an earlier run's end. */
    bool may_start = is_follower(s) ? s->poll.doubt_until_s == 0 : status && runs_head(s);
    if (s->state == DSP_RUN_AWAITING_HEAD && may_start && !has_ended) {
        DSP_FSM_MOVE(moves, s->state, DSP_RUN_STARTING);
        start_all(s, DSP_PROCESS_BUT_HEAD);
    }
    if (status && (s->state == DSP_RUN_STARTING || s->state == DSP_RUN_TRAINING) && !has_ended)
        start_daemons_for(s, status);
    if (trains && s->state == DSP_RUN_STARTING && s->processes.launch->has_new_job_dir)
        say_how_to_resume(s);
    if (trains && s->state == DSP_RUN_STARTING && s->processes.launch->joins &&
        s->processes.launch->runs_script)
        dsp_log("has found the job, and is adding its workers; only the job's main worker prints, and dsctl "
                "status shows them all");
    if (trains && (s->state == DSP_RUN_STARTING || (s->state == DSP_RUN_ENDED && s->signal_count == 0)))
        DSP_FSM_MOVE(moves, s->state, DSP_RUN_TRAINING);
    if (s->state == DSP_RUN_TRAINING && runs_head(s))
        give_up_if_stalled(s, status);
    if (s->state == DSP_RUN_STARTING && s->has_idle_script &&
        json_array_size(json_object_get(status, "workers")) > 0)
        give_up(s, 1, "the script trains in some workers, and has ended without training in another");

    bool has_begun = s->state == DSP_RUN_TRAINING || is_ending(s) || has_ended;
    if (status && has_begun && !s->muted && (s->processes.launch->joins || !is_follower(s)))
        dsp_progress_bar_update(&s->bar, status);
    if (has_ended)
        on_final_status(s, status);
    restart_due(s, job);
    kill_head_if_frozen(s);
    take_over_if_due(s);
}

/* Signals. */

/* The job goes on without a follower's workers, but has to be saved before a shard leaves. Slurm sends its
 * SIGTERM to every process, and the same signal again would cut that save short, so shards get SIGINT. */
static void leave_job(struct dsp_supervisor *s)
{
    dsp_status_poll_drain_workers(&s->poll);
    dsp_processes_signal(&s->processes, DSP_PROCESS_SHARD, SIGINT);
}

/* The first signal lets the head save the job. The second is for when that hangs. But daemons that wait for
 * the disk have the only copy of the model, so it takes a person's SIGINT to give that up. */
void dsp_supervisor_on_signal(struct dsp_supervisor *s, int number)
{
    bool awaits_disk = dsp_processes_running(&s->processes, DSP_PROCESS_HEAD | DSP_PROCESS_SHARD) > 0 &&
                       s->poll.contact == DSP_CONTACT_ANSWERS && s->poll.waits_for_disk;
    if (s->signal_count++ > 0 && (number == SIGINT || !awaits_disk))
        dsp_processes_signal(&s->processes, DSP_PROCESS_ANY, SIGKILL);
    dsp_processes_signal(&s->processes, DSP_PROCESS_HEAD, number == SIGINT ? SIGINT : SIGTERM);
    if (!is_ending(s)) {
        DSP_FSM_MOVE(moves, s->state, DSP_RUN_INTERRUPTED);
        if (is_follower(s))
            leave_job(s);
    } else if (s->state == DSP_RUN_ENDED || !(runs_head(s) || awaits_disk)) {
        dsp_processes_terminate(&s->processes);
    }
}

/* Exits. */

struct exit_text {
    char text[128];
};

static bool lost_its_device(const struct dsp_supervisor *s, const struct dsp_process *p)
{
    return p->role == DSP_PROCESS_HEAD && p->child.status == EX_TEMPFAIL && s->poll.device_failed;
}

static struct exit_text describe_exit(const struct dsp_supervisor *s, const struct dsp_process *p,
                                      const char *suffix)
{
    struct exit_text out;
    if (lost_its_device(s, p))
        snprintf(out.text, sizeof out.text, "the device of %s has failed%s", p->name, suffix);
    else
        snprintf(out.text, sizeof out.text, "%s %s %d%s", p->name,
                 p->child.status < 0 ? "was killed by signal" : "exited with status", abs(p->child.status),
                 suffix);
    return out;
}

static void give_up_on(struct dsp_supervisor *s, const struct dsp_process *p, const char *suffix)
{
    give_up(s, p->child.status == EXIT_BAD_INPUT ? EXIT_BAD_INPUT : 1, describe_exit(s, p, suffix).text);
}

/* Such a process has waited for the head for as long as the config allows. */
static bool lost_its_head(const struct dsp_supervisor *s, const struct dsp_process *p)
{
    return p->role != DSP_PROCESS_HEAD && s->poll.contact != DSP_CONTACT_ANSWERS && p->child.status == 1;
}

static size_t count_workers(const struct dsp_supervisor *s)
{
    return dsp_processes_running(&s->processes, DSP_PROCESS_WORKER) +
           dsp_processes_awaiting_restart(&s->processes, DSP_PROCESS_WORKER);
}

static bool restart_may_help(const struct dsp_supervisor *s, const struct dsp_process *p)
{
    int status = p->child.status;
    /* A head that exits by itself has ended the job, unless its device made it. One that is killed before
     * training begins, and not for being frozen, has most likely run out of memory. */
    if (p->role == DSP_PROCESS_HEAD) {
        bool has_failed = lost_its_device(s, p) || (status < 0 && s->watch.frozen_pid == s->poll.head_pid);
        return has_failed ? !is_ending(s) : status < 0 && s->state == DSP_RUN_TRAINING;
    }
    if (s->state != DSP_RUN_TRAINING || status == 0 || p->was_evicted ||
        (is_follower(s) && lost_its_head(s, p)))
        return false;
    if (p->failure && p->last_failure && strcmp(p->failure, p->last_failure) == 0)
        return false; /* It is the same traceback in the same step. */
    if (p->role == DSP_PROCESS_RELAY)
        return count_workers(s) > 0;
    /* Bad input would only be bad again, and a stream that does not rewind would start over. */
    return p->role == DSP_PROCESS_SHARD ||
           (status != EXIT_BAD_INPUT && (!s->poll.streams || s->poll.streams_rewind));
}

/* Returns false if the process has had all its restarts. One that only missed its head spends none. */
static bool schedule_restart(struct dsp_supervisor *s, struct dsp_process *p)
{
    uint32_t limit = s->processes.launch->restarts;
    double now_s = dsp_awake_s(), pause_s = 0;
    if (lost_its_head(s, p)) {
        dsp_warn("%s while dsparamd was away, and starts again when that is back",
                 describe_exit(s, p, "").text);
    } else if (dsp_restarts_take(&p->restarts, limit, s->poll.progress)) {
        if (p->role == DSP_PROCESS_WORKER)
            pause_s = dsp_restarts_back_off(&p->restarts, now_s - p->started_s);
        dsp_warn("%s; restart %u of %u%s%s", describe_exit(s, p, "").text, p->restarts.count, limit,
                 pause_s > 0 ? ", within " : "", pause_s > 0 ? dsp_text_duration(pause_s).text : "");
    } else {
        return false;
    }
    p->restart_s = now_s + pause_s;
    return true;
}

static void on_head_gone(struct dsp_supervisor *s, const struct dsp_process *head)
{
    int status = head->child.status;
    if (status == 0) /* It answers nobody if the job had already finished. */
        dsp_status_poll_announce_run(&s->poll);
    if (status < 0)
        dsp_warn("%s", describe_exit(s, head, "").text);
    else if (lost_its_device(s, head) && !is_ending(s))
        give_up_on(s, head, "");
    if (status != 0) {
        fail(s, status < 0 ? 1 : status);
        s->muted = true; /* Every worker would only repeat the head's error. */
        dsp_processes_terminate(&s->processes);
    }
    end(s);
    for (size_t i = 0; i < s->processes.count; i++)
        if (s->processes.items[i].dropped_s > 0)
            dsp_child_signal(&s->processes.items[i].child, SIGKILL);
    s->reminder_s = dsp_awake_s() + DSP_GRACE_S;
}

static void on_shard_gone(struct dsp_supervisor *s, const struct dsp_process *p)
{
    if (p->child.status != 0 && is_follower(s) && s->signal_count > 0)
        fail(s, EX_TEMPFAIL);
    else if (p->child.status != 0 && s->state == DSP_RUN_TRAINING && s->poll.replicas > 1 &&
             s->signal_count == 0)
        dsp_warn("%s, and is left out; the other daemons go on", describe_exit(s, p, "").text);
    else if (p->child.status != 0 && !is_ending(s))
        give_up_on(s, p, "");
}

/* Whether it was dropped from the job, or has crashed and not come back. */
static bool is_left_out(const struct dsp_process *p)
{
    return p->dropped_s > 0 || (p->restarts.count > 0 && !p->joined_pid);
}

/* A script may only evaluate, or print its help. Its launcher has made sure that it has trained nothing. */
static void on_script_without_training(struct dsp_supervisor *s)
{
    s->has_idle_script = true;
    if (dsp_processes_running(&s->processes, DSP_PROCESS_WORKER) == 0)
        stop_everything(s, 0);
}

static void fail_after_the_end(struct dsp_supervisor *s, const struct dsp_process *p)
{
    s->exit_status = 1;
    if (s->processes.launch->runs_script && s->processes.launch->job_dir && s->signal_count == 0)
        dsp_warn("%s; to run the rest of its script, give the same command --job-dir %s",
                 describe_exit(s, p, " after the training").text, s->processes.launch->job_dir);
}

/* A script that is given as a COMMAND trains alone, and never joins. */
static const char *describe_early_exit(const struct dsp_launch *launch, const struct dsp_process *p)
{
    bool has_script = false;
    for (size_t i = 1; i < launch->command.count; i++)
        has_script |= strstr(launch->command.items[i], ".py") != NULL;
    return has_script && p->child.status == 0
               ? ", without joining; to run a script unchanged, leave out the python"
               : ", before training began";
}

static void on_worker_gone(struct dsp_supervisor *s, const struct dsp_process *p)
{
    /* A command that fails after the job's end fails the run, but the other commands may finish. */
    if (s->state == DSP_RUN_ENDED && p->child.status != 0 && !is_left_out(p))
        fail_after_the_end(s, p);
    /* A follower's worker exits 0 when it is drained, or sees an end that the file system does not show yet.
     */
    if (is_ending(s) || (p->child.status == 0 && is_follower(s)))
        return;

    size_t others = count_workers(s);
    bool job_has_more = s->processes.launch->nodes > 1 || (runs_head(s) && s->poll.other_workers > 0);
    if (s->state == DSP_RUN_STARTING && s->processes.launch->runs_script && p->child.status == 0)
        on_script_without_training(s);
    else if (s->state != DSP_RUN_TRAINING)
        give_up_on(s, p, describe_early_exit(s->processes.launch, p));
    else if (others > 0)
        dsp_warn("%s, and is left out; the other %zu go on", describe_exit(s, p, "").text, others);
    else if (job_has_more && !(is_follower(s) && lost_its_head(s, p)))
        dsp_warn("%s, and none is left on this node; the other nodes go on", describe_exit(s, p, "").text);
    else
        give_up_on(s, p, ", and none is left");
}

/* A traceback is shown once, however many workers have it. If the run is over, it waits until the end. */
static void take_failure(struct dsp_supervisor *s, struct dsp_process *p)
{
    if (!is_ending(s) && !(s->failure && strcmp(s->failure, p->failure) == 0))
        fputs(p->failure, stderr);
    free(s->failure);
    s->failure = dsp_strdup(p->failure);
}

void dsp_supervisor_on_exit(struct dsp_supervisor *s, struct dsp_process *p)
{
    dsp_supervisor_poll(s);
    bool is_aftermath = s->state == DSP_RUN_FAILED && s->failure;
    dsp_progress_bar_clear(&s->bar);
    if (p->role == DSP_PROCESS_SHARD) /* The job may be loaded again, which disconnects every worker. */
        dsp_processes_expect_rejoin(&s->processes, DSP_PROCESS_WORKER);

    bool has_crashed = p->child.status < 0 && p->child.status != -SIGKILL && p->child.status != -SIGTERM;
    if (has_crashed && p->role == DSP_PROCESS_WORKER && s->processes.launch->runs_script &&
        s->processes.launch->job_dir)
        dsp_log("unless %s was the main one, its last words are in %s/worker-logs", p->name,
                s->processes.launch->job_dir);

    if (p->role == DSP_PROCESS_HEAD && s->state == DSP_RUN_TRAINING &&
        dsp_succession_has_lost_job(&s->succession, &s->poll, p->child.status)) {
        dsp_warn("%s", describe_exit(s, p, "; this node goes on under another's head").text);
        dsp_succession_follow(&s->succession);
    } else if (restart_may_help(s, p) && schedule_restart(s, p)) {
        if (p->role == DSP_PROCESS_HEAD)
            start(s, p);
        else
            restart_due(s, DSP_JOB_UNKNOWN);
    } else if (p->role == DSP_PROCESS_HEAD) {
        on_head_gone(s, p);
    } else if (p->role == DSP_PROCESS_SHARD) {
        on_shard_gone(s, p);
    } else if (p->role == DSP_PROCESS_WORKER) {
        on_worker_gone(s, p);
    } else if (p->child.status != 0 && !is_ending(s) && count_workers(s) > 0) {
        dsp_warn("%s; the workers go on without it", describe_exit(s, p, "").text);
    }
    if (p->failure && !is_aftermath)
        take_failure(s, p);
    free(p->last_failure);
    p->last_failure = p->failure;
    p->failure = NULL;
}

void dsp_supervisor_check_deadlines(struct dsp_supervisor *s)
{
    if (s->reminder_s > 0 && dsp_awake_s() >= s->reminder_s && !s->processes.next_signal) {
        size_t workers = dsp_processes_running(&s->processes, DSP_PROCESS_WORKER);
        dsp_processes_signal(&s->processes, DSP_PROCESS_SHARD, SIGKILL);
        if (workers > 0)
            dsp_log("the job has ended; waiting for %zu of the workers' commands to exit", workers);
        s->reminder_s = 0;
    }
    bool restarts = s->state == DSP_RUN_TRAINING;
    if ((restarts ? count_workers(s) : dsp_processes_running(&s->processes, DSP_PROCESS_WORKER)) == 0)
        dsp_processes_signal(&s->processes, DSP_PROCESS_RELAY, SIGKILL); /* It has nothing to save. */
    dsp_processes_send_due_signals(&s->processes);
}
