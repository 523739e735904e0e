#include "tests/sim/survivors.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tests/sim/coverage.h"
#include "tests/sim/job_files.h"
#include "tests/sim/oracle.h"
#include "tests/sim/sickness.h"
#include "tests/sim/world/network.h"

#define JOIN_S 0.3 /* From opening a connection to being queued, when nothing is wrong. */

static struct {
    struct survivor {
        const struct sim_process *process; /* NULL if it has no state. */
        struct sim_replica_tag tag;
    } workers[SIM_MAX_WORKERS];
    double since_s, excused_s;
    uint64_t known_step; /* The last that the head can know of: its own, or that of steps.jsonl. */
    bool is_new_head, was_impatient;
    bool has_warned; /* Of lost steps, since it began to look. */
} all;

static void on_warning(const char *text)
{
    all.has_warned |= strstr(text, "no worker has that state") != NULL;
    if (strstr(text, "lacks lines"))
        sim_files_excuse_gap(text);
}

void sim_survivors_begin(void)
{
    sim_on_warning = on_warning;
    memset(&all, 0, sizeof all);
}

void sim_survivors_note(unsigned worker, const struct sim_replica *r)
{
    all.workers[worker] = r ? (struct survivor){sim_self(), r->tag} : (struct survivor){0};
}

void sim_survivors_on_head_started(void)
{
    all.since_s = sim_now_s();
    all.known_step = sim_job.update_on_workers ? sim_files_last_logged_step() : 0;
    all.is_new_head = true;
    all.has_warned = false;
}

void sim_survivors_on_ledger_event(uint64_t ended_step)
{
    all.since_s = sim_now_s();
    all.known_step = ended_step;
    all.is_new_head = all.has_warned = false;
}

void sim_survivors_excuse(double until_s)
{
    all.excused_s = fmax(all.excused_s, until_s);
}

void sim_survivors_on_second_sigterm(void)
{
    all.was_impatient = true;
}

bool sim_survivors_may_be_lost(void)
{
    for (enum sim_kind kind = SIM_KILL; kind <= SIM_SICK_NAN; kind++)
        if (kind != SIM_SIGTERM && kind != SIM_SIGTERM_ALL && sim_coverage.counts[kind] > 0)
            return true;
    return all.was_impatient;
}

static void check_was_late(unsigned worker, uint64_t step)
{
    const struct survivor *s = &all.workers[worker];
    double until_s = all.since_s + sim_job.worker_timeout_s;
    SIM_CHECK(sim_now_s() >= until_s || all.known_step <= step,
              "it goes on after step %" PRIu64 ", and has not waited for worker%u, which has step %" PRIu64,
              step, worker, s->tag.step);
    SIM_CHECK(sim_tcp_server(s->process->connection) != sim_self() ||
                  sim_sickness_of(worker) != SIM_HEALTHY ||
                  s->process->connected_s < fmax(all.since_s, all.excused_s) ||
                  s->process->connected_s + JOIN_S > fmin(until_s, sim_now_s() - JOIN_S),
              "it goes on after step %" PRIu64 ", though worker%u is back with step %" PRIu64, step, worker,
              s->tag.step);
}

void sim_survivors_on_loaded(uint64_t step)
{
    if (!sim_job.update_on_workers)
        return;
    SIM_CHECK(step >= sim_oracle_committed() || sim_survivors_may_be_lost(),
              "it goes on after step %" PRIu64 ", though all had the time to keep step %" PRIu64, step,
              sim_oracle_committed());
    for (unsigned worker = 0; worker < sim_job.workers; worker++) {
        const struct survivor *s = &all.workers[worker];
        if (!sim_job.has_large_blob && s->process && s->process->alive && s->tag.step > step &&
            sim_oracle_is_current(s->tag.step, s->tag.version))
            check_was_late(worker, step);
        all.workers[worker].process = NULL; /* Until it shows that it is in the job again. */
    }
    if (step < all.known_step) {
        SIM_CHECK(all.has_warned, "it goes back from step %" PRIu64 " to step %" PRIu64 " without a word",
                  all.known_step, step);
        sim_count(SIM_STATE_LOST);
    }
    if (step > sim_files_newest_checkpoint() && step >= sim_oracle_committed())
        sim_count(sim_job.has_large_blob ? SIM_SURVIVED_WITH_LARGE_BLOB
                  : all.is_new_head      ? SIM_SURVIVED_HEAD
                                         : SIM_SURVIVED_RELOAD);
}
