/* Runs whole jobs under faults, in virtual time: dsparamd from its main() down and libdsparam from its API
 * down, over the fakes in world/. One seed is one job, one cluster and one schedule of faults. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/cli.h"
#include "tests/sim/planted.h"
#include "tests/sim/run.h"

#define SEEDS_PER_FORK 50
#define SEED_LIMIT_S 30 /* Of real time, for a loop that never waits. */

/* Shared with the forks, which may die at any point. */
static struct progress {
    uint32_t seed; /* The last one begun. */
    struct sim_outcome last, total;
} * progress;

__typeof__(dsp_cli_exit) __real_dsp_cli_exit;

static const char *program_path;
static bool replicated;
static char scratch[] = "/dev/shm/dsparam-sim-XXXXXX";

static void add(struct sim_outcome *total, const struct sim_outcome *o)
{
    for (enum sim_kind kind = 0; kind < SIM_KINDS; kind++)
        total->coverage.counts[kind] += o->coverage.counts[kind];
    total->events += o->events;
    total->seconds += o->seconds;
}

/* Returns whether all of them passed. */
static bool run_in_fork(uint32_t first, uint32_t count, bool tracing)
{
    fflush(stdout);
    pid_t child = fork();
    DSP_ASSERT(child >= 0);
    if (child == 0) {
        for (uint32_t i = 0; i < count; i++) {
            alarm(SEED_LIMIT_S);
            progress->seed = first + i;
            progress->last = sim_run(progress->seed, scratch, tracing, replicated);
            add(&progress->total, &progress->last);
        }
        _exit(0);
    }
    int status;
    DSP_ASSERT(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status))
        printf("The simulator died: %s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

static void name_failure(void)
{
    printf("Seed %u failed. To replay it: %s --seed %u%s\n", progress->seed, program_path, progress->seed,
           replicated ? " --replicated" : "");
}

/* A seed is no use unless it does the same alone as it did after others. */
static bool last_seed_replays(void)
{
    struct progress before = *progress;
    bool same = run_in_fork(before.seed, 1, false) && progress->last.signature == before.last.signature;
    if (!same)
        printf("Seed %u does not do the same twice.\n", before.seed);
    *progress = before;
    return same;
}

/* Returns how many failed. */
static unsigned run_many(uint32_t first, uint32_t count, bool keep_going)
{
    unsigned failures = 0;
    for (uint32_t seed = first; seed - first < count && (failures == 0 || keep_going);
         seed = progress->seed + 1) {
        if (run_in_fork(seed, DSP_MIN(SEEDS_PER_FORK, count - (seed - first)), false)) {
            failures += !last_seed_replays();
            continue;
        }
        failures++;
        if (!keep_going)
            run_in_fork(progress->seed, 1, true);
        name_failure();
    }
    return failures;
}

/* Returns whether the seeds have exercised enough. */
static bool sum_up(uint32_t count)
{
    const struct sim_outcome *t = &progress->total;
    printf("%u seeds passed, in %" PRIu64 " events and %.0f s of virtual time.\n", count, t->events,
           t->seconds);
    return sim_coverage_report(&t->coverage,
                               replicated ? 0 : count); /* The minimums are for the usual mix. */
}

/* Returns whether each was caught. */
static bool catch_planted_faults(uint32_t kinds, uint32_t first, uint32_t count)
{
    unsigned missed = 0;
    replicated = true;
    for (sim_planted = SIM_NOTHING_PLANTED + 1; sim_planted <= kinds; sim_planted++) {
        printf("Planted: %s.\n", sim_planted_names[sim_planted]);
        uint32_t done = 0;
        while (done < count && run_in_fork(first + done, SEEDS_PER_FORK, false))
            done += SEEDS_PER_FORK;
        enum sim_planted planted = sim_planted;
        sim_planted = SIM_NOTHING_PLANTED;
        bool is_caught = done < count && run_in_fork(progress->seed, 1, false);
        sim_planted = planted;
        printf(is_caught ? "Seed %u caught it, and passes without it.\n" : "MISSED, as of seed %u.\n",
               progress->seed);
        missed += !is_caught;
    }
    return missed == 0;
}

/* The linker starts the program here, which leaves the name of main() to dsparamd's. */
int __wrap_main(int argc, char **argv);
int __wrap_main(int argc, char **argv)
{
    uint32_t seed = 0, first = 1, count = 1000, planted = 0;
    bool keep_going = false;
    const struct dsp_option options[] = {
        {"seed", "N", "run this seed alone, and print its trace", .number = &seed, .min = 1,
         .max = INT32_MAX},
        {"first", "N", "the first seed (default: 1)", .number = &first, .min = 1, .max = INT32_MAX},
        {"count", "N", "how many seeds to run (default: 1000)", .number = &count, .min = 1, .max = INT32_MAX},
        {"keep-going", NULL, "name every seed that fails, with no trace", .flag = &keep_going},
        {"replicated", NULL, "give every job replicas, and not half of them", .flag = &replicated},
        {"planted", "N", "plant so many faults in the protocol, in turn, and expect a seed to catch each",
         .number = &planted, .min = 1, .max = SIM_PLANTED_KINDS - 1},
    };
    const struct dsp_program program = {
        .name = "simulate",
        .usage = "Usage: simulate [OPTION]...\n\nRuns whole jobs under faults, in virtual time.",
        .options = options,
        .option_count = DSP_COUNT_OF(options),
    };
    struct dsp_error err;
    enum dsp_status status = dsp_cli_parse(&program, argc, argv, &err);
    if (status == DSP_OK && !mkdtemp(scratch))
        status = dsp_fail(&err, DSP_ERR_SYSTEM, "cannot make %s: %m", scratch);
    if (status != DSP_OK)
        return __real_dsp_cli_exit(program.name, status, &err);
    program_path = argv[0];
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    DSP_ASSERT(progress != MAP_FAILED);

    bool passed = planted ? catch_planted_faults(planted, first, count)
                  : seed  ? run_in_fork(seed, 1, true)
                          : run_many(first, count, keep_going) == 0 && sum_up(count);
    sim_scratch_clear(scratch);
    rmdir(scratch);
    return !passed;
}
