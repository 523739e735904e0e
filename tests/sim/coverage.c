#include "tests/sim/coverage.h"

#include <inttypes.h>
#include <stdio.h>

#define FEWEST_SEEDS 200 /* Fewer could miss a kind by chance. */

struct sim_coverage sim_coverage;

/* A minimum is for 1,000 seeds, and is about a third of the usual count, or less for a rare kind. */
static const struct {
    const char *name;
    unsigned minimum;
} kinds[SIM_KINDS] = {
    [SIM_KILL] = {"kills", 200},
    [SIM_FREEZE] = {"freezes", 100},
    [SIM_STALL] = {"stalls of a process's other threads", 100},
    [SIM_CUT_OFF] = {"full partitions", 40},
    [SIM_CUT_SOME] = {"partial partitions", 90},
    [SIM_VANISH] = {"kills on a silent host", 80},
    [SIM_REPLACE] = {"shard servers replaced while frozen", 30},
    [SIM_RESET] = {"resets of connections", 40},
    [SIM_BREAK_LINKS] = {"breaks of UCX links", 80},
    [SIM_SIGTERM] = {"SIGTERMs to one process", 90},
    [SIM_SIGTERM_ALL] = {"SIGTERMs to all", 20},
    [SIM_HANG] = {"hung micro-batches", 80},
    [SIM_OUT_OF_MEMORY] = {"micro-batches out of memory", 70},
    [SIM_KILL_ON_CHANGE] = {"kills of a head as it acknowledged a change", 30},
    [SIM_COMMIT] = {"commits", 2050},
    [SIM_VOID] = {"void attempts", 250},
    [SIM_ROLLBACK] = {"rollbacks", 70},
    [SIM_REJOIN] = {"workers that joined again", 450},
    [SIM_RERUN_STOPPED] = {"stopped jobs run again", 30},
    [SIM_RERUN_STREAMS] = {"jobs run again for an absent stream", 30},
    [SIM_RECORD] = {"records", 1000},
    [SIM_AWAITED_RECORD] = {"commits that had to wait for a record", 800},
    [SIM_HANDOVER] = {"handovers to a worker that had joined", 80},
    [SIM_SLOW_MAIN] = {"handovers from a worker that was slow to join", 5},
    [SIM_INHERITED_BLOB] = {"blobs taken over from another main worker", 20},
    [SIM_HOLD] = {"holds", 200},
    [SIM_LONG_HOLD] = {"holds beyond lease_timeout_s", 10},
    [SIM_EPOCH_END] = {"ends of epochs", 90},
    [SIM_LONG_EPOCH_END] = {"ends of epochs that outlasted lease_timeout_s", 10},
    [SIM_GUESS_CONFIRMED] = {"guesses confirmed", 600},
    [SIM_GUESS_EXPIRED] = {"guesses given back on a timeout", 20},
    [SIM_GUESS_AT_END] = {"guesses given back at a stream's end", 150},
    [SIM_READY] = {"batches that were said to be ready", 800},
    [SIM_PEEKED] = {"batches that had been peeked at", 1550},
    [SIM_WORKER_STATUS] = {"status requests by workers", 100},
    [SIM_WORKER_CHECKPOINT] = {"checkpoints by workers", 40},
    [SIM_WORKER_SET] = {"rates set by workers", 200},
    [SIM_WORKER_STOP] = {"stops by workers", 10},
    [SIM_WORKER_DRAIN] = {"drains of one worker by another", 20},
    [SIM_OPERATOR_STATUS] = {"status requests by the operator", 1100},
    [SIM_OPERATOR_CHECKPOINT] = {"checkpoints by the operator", 150},
    [SIM_OPERATOR_SET] = {"rates set by the operator", 90},
    [SIM_OPERATOR_STOP] = {"stops by the operator", 20},
    [SIM_OPERATOR_DRAIN] = {"drains by the operator", 70},
    [SIM_OPERATOR_PAUSE] = {"pauses", 150},
    [SIM_OPERATOR_RESUME] = {"resumes", 150},
    [SIM_OPERATOR_WAIT] = {"waits", 20},
    [SIM_OPERATOR_UNKNOWN] = {"unknown commands", 150},
    [SIM_PIPELINED] = {"requests that were pipelined behind another", 750},
};

bool sim_coverage_report(const struct sim_coverage *total, uint32_t seeds)
{
    bool enough = true;
    for (enum sim_kind kind = 0; kind < SIM_KINDS; kind++) {
        DSP_ASSERT(kinds[kind].name);
        uint64_t minimum = seeds < FEWEST_SEEDS ? 0 : ((uint64_t)kinds[kind].minimum * seeds + 999) / 1000;
        printf("%9" PRIu64 " %s", total->counts[kind], kinds[kind].name);
        if (total->counts[kind] < minimum) {
            printf(": TOO FEW, for %u seeds must have %" PRIu64, seeds, minimum);
            enough = false;
        }
        putchar('\n');
    }
    return enough;
}
