#include "tests/sim/run.h"

#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/sim/cluster.h"
#include "tests/sim/copies.h"
#include "tests/sim/faults.h"
#include "tests/sim/full_disk.h"
#include "tests/sim/job_files.h"
#include "tests/sim/liveness.h"
#include "tests/sim/operator.h"
#include "tests/sim/oracle.h"
#include "tests/sim/rates.h"
#include "tests/sim/sessions.h"
#include "tests/sim/sickness.h"
#include "tests/sim/survivors.h"
#include "tests/sim/world/network.h"

#define PATIENCE_S 240 /* After a fault: many times what it and all the timeouts after it can last. */
#define MOST_EVENTS 5000000

static int remove_entry(const char *path, DSP_UNUSED const struct stat *found, DSP_UNUSED int kind,
                        struct FTW *place)
{
    return place->level > 0 ? remove(path) : 0;
}

void sim_scratch_clear(const char *scratch)
{
    nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static uint64_t run_to_the_end(void)
{
    uint64_t events = 0;
    double deadline_s = PATIENCE_S;
    while (!sim_cluster_is_over()) {
        unsigned faults = sim_coverage.disturbances;
        SIM_CHECK(sim_advance(), "every process waits for ever");
        if (sim_coverage.disturbances > faults)
            deadline_s = sim_now_s() + PATIENCE_S;
        SIM_CHECK(sim_now_s() < deadline_s, "%s %d s after the last fault",
                  sim_cluster_has_finished() ? "a process is still there" : "the job has not ended",
                  PATIENCE_S);
        sim_liveness_check();
        SIM_CHECK(++events < MOST_EVENTS, "the job is busy, and gets nowhere");
    }
    return events;
}

static void check_nothing_ran_twice(void)
{
    uint64_t run = 0, committed = sim_oracle_samples();
    for (unsigned i = 0; i < sim_cluster.slot_count; i++)
        run += sim_cluster.slots[i].trainer.samples_run;
    SIM_CHECK(run == committed, "with no fault, %" PRIu64 " samples were run for %" PRIu64, run, committed);
}

struct sim_outcome sim_run(uint64_t seed, const char *scratch, bool tracing, bool replicated)
{
    sim_scratch_clear(scratch);
    sim_begin(seed, tracing);
    sim_delays.network_s = sim_span_s(1e-5, 2e-3);
    sim_delays.thread_s = sim_span_s(1e-5, 1e-3);
    sim_delays.disk_s = sim_span_s(1e-4, 5e-3);
    char *config_path = dsp_format("%s/config.json", scratch);
    sim_network_begin();
    sim_job_draw(dsp_format("%s/job", scratch), config_path, replicated);
    sim_coverage = (struct sim_coverage){0};
    sim_oracle_begin();
    sim_files_begin();
    sim_copies_begin();
    sim_sessions_begin();
    sim_survivors_begin();
    sim_rates_begin();
    sim_requests_begin();
    sim_operator_begin();
    sim_cluster_begin(config_path);
    sim_full_disk_begin();
    sim_liveness_begin();
    sim_faults_begin(sim_sickness_begin());

    uint64_t events = run_to_the_end();
    if (sim_is_undisturbed() && !sim_job.overflows)
        check_nothing_ran_twice();
    closefrom(STDERR_FILENO + 1);
    return (struct sim_outcome){sim_coverage, events, sim_now_s(), sim_random()};
}
