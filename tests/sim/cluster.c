#include "tests/sim/cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

#include "common/cli.h"
#include "proto/locator.h"
#include "server/io/term.h"
#include "server/ledger/ledger.h"
#include "server/shard/node_pull.h"
#include "server/shard/node_sum.h"
#include "tests/sim/commits.h"
#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/heads.h"
#include "tests/sim/job_files.h"
#include "tests/sim/liveness.h"
#include "tests/sim/oracle.h"
#include "tests/sim/sessions.h"
#include "tests/sim/sickness.h"
#include "tests/sim/survivors.h"
#include "tests/sim/world/disk.h"

struct sim_cluster sim_cluster;

static const char *config;
static bool fixed_port;
static double old_head_until_s; /* A head that has been abandoned may be alive until then. */

static void start(void *slot);

static void kill_process(void *process)
{
    sim_kill(process);
    sim_copies_on_gone(process);
}

static void schedule_restart(struct sim_slot *s)
{
    s->process = NULL;
    sim_at(sim_now_s() + sim_span_s(1e-3, 2 * sim_job.worker_timeout_s), start, s);
}

void sim_slot_kill(struct sim_slot *s)
{
    kill_process(s->process);
    schedule_restart(s);
}

void sim_slot_abandon(struct sim_slot *s, double death_s)
{
    s->process->is_given_up = true;
    sim_copies_on_gone(s->process);
    sim_at(death_s, kill_process, s->process);
    if (s == sim_cluster.slots)
        old_head_until_s = fmax(old_head_until_s, death_s);
    schedule_restart(s);
}

void sim_slot_terminate(struct sim_slot *s)
{
    if (s->terminated && s != sim_cluster.slots && s < sim_cluster.slots + sim_job.holders)
        sim_survivors_on_second_sigterm();
    s->terminated = true;
    if (s->process->on_sigterm)
        s->process->on_sigterm(s->process->sigterm_context);
    else
        sim_slot_kill(s);
}

/* What status.json says. */
struct last_run {
    bool finished, failed, stopped;
    uint64_t step;
};

static struct last_run read_last_run(void)
{
    json_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = sim_job.directory});
    const char *state = last ? json_string_value(json_object_get(last, "state")) : "";
    struct last_run run = {strcmp(state, "finished") == 0, strcmp(state, "failed") == 0,
                           json_is_true(json_object_get(last, "stopped")),
                           (uint64_t)json_integer_value(json_object_get(last, "step"))};
    json_decref(last);
    return run;
}

static bool job_is_complete(void)
{
    struct last_run run = read_last_run();
    return run.finished && !run.stopped && sim_reference_has_ended(sim_oracle_reference(run.step));
}

/* Whether a process may have been told that a run is over. */
static bool a_run_has_ended(void)
{
    struct last_run run = read_last_run();
    return sim_cluster.has_ended || run.finished || run.failed; /* A failure is judged as the head exits. */
}

#define NOTHING_LEFT "its streams had nothing left"

/* A job is right to give up when faults keep hitting whoever runs one sample, when it loses a shard or its
 * training state as it stops, and when it is back at step 0 and every stream that it has is leaving. It is
 * then run again. */
static bool is_fair_failure(const struct dsp_error *why)
{
    unsigned faults = sim_only_sickness_disturbs() ? 0 : sim_coverage.disturbances;
    bool fair =
        (faults * sim_job.workers >= DSP_CRASHES_TO_FAIL && strstr(why->text, "has brought down a worker")) ||
        (sim_survivors_may_be_lost() && strstr(why->text, "no worker could give its state")) ||
        (faults > 0 && (strstr(why->text, "a shard was lost before step") ||
                        strstr(why->text, "were out of reach") || strstr(why->text, NOTHING_LEFT)));
    sim_cluster.has_ended |= fair;
    return fair;
}

/* Workers. */

static void run_worker(void *slot)
{
    struct sim_slot *s = slot;
    struct dsp_error err;
    enum dsp_status status = sim_trainer_run(&s->trainer, &err);
    sim_trace("exits: %s", err.text);
    bool may_be_late = !sim_is_undisturbed() || sim_job.quorum < sim_job.workers ||
                       sim_coverage.counts[SIM_LONG_HOLD] + sim_coverage.counts[SIM_LONG_EPOCH_END] > 0;
    bool excused = s->terminated || sim_worker_may_be_drained(s->trainer.number, s->started_s) ||
                   (may_be_late && a_run_has_ended());
    bool gave_up = status == DSP_ERR_LOST && sim_sickness_of(s->trainer.number) == SIM_HALF_OPEN;
    gave_up |= !sim_is_undisturbed() && strstr(err.text, "has none to give");
    SIM_CHECK(status == DSP_DONE || (status == DSP_RELEASED && excused) || gave_up || is_fair_failure(&err),
              "it should have carried on: %s", err.text);
    s->retired = status == DSP_DONE && job_is_complete();
    sim_slot_kill(s);
}

/* Daemons, from dsparamd's own main(). */

int __real_main(int argc, char **argv);

static bool may_seem_hung(const struct sim_process *p)
{
    return p->device_will_hang || p->has_stalled;
}

/* A head may export a model that a full disk has left without a checkpoint, and be killed. The next is right
 * to refuse to overwrite that, and the operator then removes it. */
static bool clear_unsaved_export(const struct dsp_error *why)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_MODEL_DIR "/model.safetensors", sim_job.directory);
    return sim_disk.full_until_s > 0 && strstr(why->text, "an earlier job that has no checkpoint") &&
           remove(path) == 0;
}

/* Of two heads, either may be the one that has to give way, and it finds that out by any of its files. */
static bool has_met_other_head(const struct dsp_error *why)
{
    if (sim_job.replicas == 1 || sim_slot_of(sim_self()) != sim_cluster.slots || old_head_until_s < 0)
        return false;
    if (strstr(why->text, "cannot be taken over"))
        sim_count(SIM_TAKE_OVER_REFUSED);
    return sim_heads_current() != sim_self() || dsp_term_latest(sim_job.directory) > sim_heads_current_term();
}

__typeof__(dsp_cli_exit) __wrap_dsp_cli_exit;
int __wrap_dsp_cli_exit(DSP_UNUSED const char *program, enum dsp_status status, const struct dsp_error *err)
{
    if (status == DSP_OK || status == DSP_DONE)
        return EXIT_SUCCESS;
    SIM_CHECK((status == DSP_ERR_DEVICE && may_seem_hung(sim_self())) || is_fair_failure(err) ||
                  clear_unsaved_export(err) || has_met_other_head(err),
              "it has failed: %s", err->text);
    sim_trace("error: %s", err->text);
    if (strstr(err->text, NOTHING_LEFT) && sim_self() == sim_heads_current())
        sim_commits_check_end();
    return EXIT_FAILURE;
}

static void hang_if_due(void)
{
    if (sim_self()->device_will_hang) {
        sim_trace("has its device hang");
        sim_count(SIM_DEVICE_HANG);
        sim_coverage.disturbances++;
        sim_liveness_excuse(sim_now_s() + sim_job.lease_timeout_s + 3 * sim_job.worker_timeout_s);
        sim_sleep(INFINITY);
    }
}

__typeof__(dsp_store_add) __wrap_dsp_store_add, __real_dsp_store_add;
void __wrap_dsp_store_add(struct dsp_store *s, struct dsp_stretch at, bool accumulate,
                          const struct dsp_part *parts, size_t part_count, double *squared_norms)
{
    hang_if_due();
    __real_dsp_store_add(s, at, accumulate, parts, part_count, squared_norms);
}

__typeof__(dsp_node_sum_begin) __wrap_dsp_node_sum_begin, __real_dsp_node_sum_begin;
void __wrap_dsp_node_sum_begin(struct dsp_upstream *u, struct dsp_stamp attempt,
                               struct dsp_peer *const *members, size_t member_count)
{
    if (member_count > 1)
        sim_count(u->relay->core->slice.count > 0 ? SIM_NODE_SUM : SIM_NODE_SUM_WITHOUT_SHARD);
    if (member_count > 1 && attempt.attempt > 0)
        sim_count(SIM_NODE_SUM_AGAIN);
    __real_dsp_node_sum_begin(u, attempt, members, member_count);
}

__typeof__(dsp_node_pull_on_values) __wrap_dsp_node_pull_on_values, __real_dsp_node_pull_on_values;
enum dsp_status __wrap_dsp_node_pull_on_values(struct dsp_upstream *u, const struct dsp_packet *packet,
                                               struct dsp_payload payload, struct dsp_error *err)
{
    enum dsp_status status = __real_dsp_node_pull_on_values(u, packet, payload, err);
    unsigned recipients = 0;
    DSP_EACH_CLIENT(client, u)
        recipients += client->is_recipient;
    if (packet->chunk == 0 && recipients > 1)
        sim_count(SIM_SHARED_PULL);
    return status;
}

static void check_finished_run(void)
{
    struct last_run run = read_last_run();
    SIM_CHECK(run.finished, "it exits with 0, but the job has not finished");
    SIM_CHECK(!run.stopped || sim_head_may_be_stopped(), "nobody asked it to stop");
    sim_heads_on_loaded();
    sim_copies_check_kept(run.step);
    sim_oracle_end_run(run.step);
    if (!run.stopped)
        sim_commits_check_end();
    sim_files_check_run();
    if (job_is_complete()) {
        sim_files_check_scores();
    } else {
        sim_count(run.stopped ? SIM_RERUN_STOPPED : SIM_RERUN_STREAMS);
        sim_cluster.ended_runs++;
    }
}

static void on_daemon_exit(int code)
{
    struct sim_process *self = sim_self();
    struct sim_slot *s = sim_slot_of(self);
    sim_trace("exits with %d", code);
    if (code == EXIT_SUCCESS && self == sim_heads_current())
        check_finished_run();
    if (self->is_given_up) {
        kill_process(self);
        return;
    }
    SIM_CHECK(code != EX_TEMPFAIL || s->terminated || may_seem_hung(self) ||
                  has_met_other_head(&(struct dsp_error){0}),
              "nobody asked it to exit");
    SIM_CHECK(code != EXIT_SUCCESS || a_run_has_ended(), "it exits with 0, but the job has not finished");
    s->retired = code == EXIT_SUCCESS && job_is_complete();
    sim_slot_kill(s);
}

__typeof__(_Exit) __wrap__Exit;
void __wrap__Exit(int status)
{
    on_daemon_exit(status);
    sim_sleep(INFINITY);
    abort();
}

static void run_daemon(void *slot)
{
    struct sim_slot *s = slot;
    bool is_head = s == sim_cluster.slots;
    char *workers = dsp_format("--workers=%u", sim_job.quorum);
    char *shards = dsp_format("--shards=%u", sim_job.shards);
    char *shard = dsp_format("--shard=%u", (unsigned)(s - sim_cluster.slots));
    char *words[16] = {"dsparamd", "--device=cpu", "--threads=1", "--job-dir", (char *)sim_job.directory};
    int count = 5;
    if (is_head) {
        words[count++] = dsp_format("--config=%s", config);
        bool takes_over = sim_job.replicas > 1 && sim_now_s() <= old_head_until_s;
        words[count++] = fixed_port && !takes_over ? "--listen=127.0.0.1:7000" : "--listen=127.0.0.1:0";
        words[count++] = dsp_format("--replicas=%u", sim_job.replicas);
        if (takes_over)
            words[count++] = "--take-over";
        words[count++] = workers;
        words[count++] = shards;
        if (sim_job.streamed) /* A job that has finished goes on only under new limits. Streams ignore this
                                 one. */
            words[count++] = dsp_format("--set=dsparam.epochs=%u", 1 + sim_cluster.ended_runs);
    } else {
        words[count++] = sim_slot_only_relays(s) ? "--relay" : shard;
    }

    on_daemon_exit(__real_main(count, words));
}

/* The supervisor. */

static void on_new_head(void)
{
    sim_cluster.has_ended |= read_last_run().finished; /* The new head will remove the file. */
    sim_sessions_on_head_started(sim_self());
    sim_survivors_on_head_started();
    sim_requests_on_head_started(sim_files_have_checkpoint());

    /* The last head may have died after the job's end, and this one may need the others to get there again.
     */
    for (struct sim_slot *s = sim_cluster.slots; s < sim_cluster.slots + sim_cluster.slot_count; s++) {
        if (s->retired)
            schedule_restart(s);
        s->retired = false;
    }
}

static void start(void *slot)
{
    struct sim_slot *s = slot;
    if (s->process || s->retired || sim_cluster_has_finished())
        return;
    sim_trace("%s starts on machine %u", s->name, s->machine);
    s->started_s = sim_now_s();
    s->terminated = false;
    s->process = DSP_NEW(struct sim_process);
    *s->process =
        (struct sim_process){.name = s->name, .node = s->node, .machine = s->machine, .alive = true};
    sim_thread_start(s->process, sim_slot_is_worker(s) ? run_worker : run_daemon, s);
}

void sim_cluster_begin(const char *config_path)
{
    sim_cluster = (struct sim_cluster){.slot_count = sim_job.daemons + sim_job.workers};
    config = config_path;
    old_head_until_s = -1;
    sim_heads_begin(on_new_head);
    fixed_port = sim_one_in(2);
    unsigned machines = 1U << sim_between(0, 3), crowded = sim_one_in(2) ? sim_between(1, machines) : 0;
    for (unsigned i = 0; i < sim_cluster.slot_count; i++) {
        struct sim_slot *s = &sim_cluster.slots[i];
        s->node = i;
        s->machine = crowded && i >= sim_job.holders && !sim_one_in(6) ? crowded : sim_between(1, machines);
        if (sim_slot_is_worker(s)) {
            snprintf(s->name, sizeof s->name, "worker%u", i - sim_job.daemons);
            sim_trainer_draw(&s->trainer, i - sim_job.daemons);
        } else {
            snprintf(s->name, sizeof s->name,
                     i == 0                    ? "head"
                     : sim_slot_only_relays(s) ? "relay%u"
                                               : "shard%u",
                     i);
        }
        sim_at(sim_span_s(1e-3, 0.1), start, s);
    }
}

bool sim_cluster_is_over(void)
{
    for (unsigned i = 0; i < sim_cluster.slot_count; i++)
        if (sim_cluster.slots[i].process)
            return false;
    return sim_cluster_has_finished();
}
