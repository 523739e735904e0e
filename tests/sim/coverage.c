#include "tests/sim/coverage.h"

#include <inttypes.h>
#include <stdio.h>

#define FEWEST_SEEDS 200 /* Fewer could miss a kind by chance. */

struct sim_coverage sim_coverage;

#define AT_EVERY_POINT(first, faults, least)                                                             \
    [(first) + SIM_IN_BATCHES] = {faults " of a daemon during micro-batches", least},                    \
               [(first) + SIM_IN_PUSH] = {faults " of a daemon during pushes", least},                   \
               [(first) + SIM_IN_REDUCE] = {faults " of a daemon as a sum was reduced", least},          \
               [(first) + SIM_IN_FETCH] = {faults " of a daemon as replicas fetched a sum", least},      \
               [(first) + SIM_UNCONFIRMED] = {faults " of a daemon before a step was confirmed", least}, \
               [(first) + SIM_IN_UPDATE] = {faults " of a daemon during an update", least},              \
               [(first) + SIM_IN_RECOVERY] = {faults " of a daemon during a recovery", least},           \
               [(first) + SIM_IN_REFILL] = {faults " of a daemon during a refill", least}

/* A minimum is for 1,000 seeds, and is about a third of the usual count, or less for a rare kind. */
static const struct {
    const char *name;
    unsigned minimum;
} kinds[SIM_KINDS] = {
    [SIM_KILL] = {"kills", 250},
    [SIM_FREEZE] = {"freezes", 200},
    [SIM_STRAND] = {"workers frozen as all the others were killed", 80},
    [SIM_STALL] = {"stalls of a process's other threads", 150},
    [SIM_CUT_OFF] = {"full partitions", 100},
    [SIM_CUT_SOME] = {"partial partitions", 150},
    [SIM_VANISH] = {"kills on a silent host", 100},
    [SIM_REPLACE] = {"shard servers replaced while frozen", 100},
    [SIM_REPLACE_HEAD] = {"heads replaced while frozen or cut off", 70},
    [SIM_KILL_MACHINE] = {"kills of a whole machine", 20},
    [SIM_RESET] = {"resets of connections", 100},
    [SIM_BREAK_LINKS] = {"breaks of UCX links", 100},
    [SIM_SIGTERM] = {"SIGTERMs to one process", 100},
    [SIM_SIGTERM_ALL] = {"SIGTERMs to all", 30},
    [SIM_HANG] = {"hung micro-batches", 90},
    [SIM_OUT_OF_MEMORY] = {"micro-batches out of memory", 80},
    [SIM_KILL_ON_CHANGE] = {"kills of a head as it acknowledged a change", 80},
    [SIM_DEVICE_HANG] = {"daemons' devices that hung for good", 50},
    [SIM_SICK_HALF_OPEN] = {"workers with half-open links", 20},
    [SIM_SICK_SLOW_LINK] = {"workers with slow links", 15},
    [SIM_SICK_HANG] = {"hangs of a worker that keeps hanging", 40},
    [SIM_SICK_CRASH] = {"crashes of a worker that keeps crashing", 300},
    [SIM_SICK_NAN] = {"NaNs that were a worker's own", 10},
    [SIM_FULL_DISK] = {"full disks", 180},
    [SIM_FULL_DISK_AT_END] = {"disks that filled as a job ended", 70},
    [SIM_LOST_WRITE] = {"writes that a full disk took and then lost", 600},
    [SIM_COMMIT] = {"commits", 2200},
    [SIM_VOID] = {"void attempts", 300},
    [SIM_NODE_SUM] = {"sums of a node's workers by a shard", 200},
    [SIM_NODE_SUM_WITHOUT_SHARD] = {"sums of a node's workers by a daemon that only relays", 200},
    [SIM_NODE_SUM_AGAIN] = {"such sums after a void attempt", 80},
    [SIM_SHARED_PULL] = {"pulls that a relay wrote to several workers", 350},
    [SIM_REDO] = {"sums dropped and redone", 70},
    [SIM_CONVICTION] = {"workers evicted for a wrong sum", 5},
    [SIM_ROLLBACK] = {"rollbacks", 100},
    [SIM_REJOIN] = {"workers that joined again", 750},
    [SIM_COMMIT_ON_FULL_DISK] = {"commits while the disk was full", 130},
    [SIM_REFUSED_STOP] = {"stops that were refused for the disk", 15},
    [SIM_UNWRITTEN_CHANGE] = {"changes that could not be written at once", 25},
    [SIM_RERUN_STOPPED] = {"stopped jobs run again", 90},
    [SIM_RERUN_STREAMS] = {"jobs run again for an absent stream", 20},
    AT_EVERY_POINT(SIM_KILL_AT, "kills", 4),
    AT_EVERY_POINT(SIM_FREEZE_AT, "freezes", 4),
    AT_EVERY_POINT(SIM_CUT_AT, "partitions", 4),
    [SIM_RECOVERY] = {"recoveries of steps that no checkpoint had", 70},
    [SIM_UNSEEN_STEP_DROPPED] = {"commits that nobody had seen, and that were dropped", 2},
    [SIM_COPIES_LOST] = {"rollbacks for want of a copy", 10},
    [SIM_TAKE_OVER] = {"heads that took over from one that was alive", 50},
    [SIM_TAKE_OVER_REFUSED] = {"heads that could not take over", 60},
    [SIM_COMMIT_BY_OLD_HEAD] = {"commits by a head that had been replaced", 15},

    [SIM_RECORD] = {"records", 1450},
    [SIM_LATE_RECORD] = {"records that had queued", 20},
    [SIM_AWAITED_RECORD] = {"commits that had to wait for a record", 900},
    [SIM_HANDOVER] = {"handovers to a worker that had joined", 100},
    [SIM_SLOW_MAIN] = {"handovers from a worker that was slow to join", 8},
    [SIM_INHERITED_BLOB] = {"blobs taken over from another main worker", 30},
    [SIM_HOLD] = {"holds", 250},
    [SIM_LONG_HOLD] = {"holds beyond lease_timeout_s", 20},
    [SIM_EPOCH_END] = {"ends of epochs", 100},
    [SIM_LONG_EPOCH_END] = {"ends of epochs that outlasted lease_timeout_s", 20},
    [SIM_GUESS_CONFIRMED] = {"guesses confirmed", 550},
    [SIM_GUESS_EXPIRED] = {"guesses given back on a timeout", 20},
    [SIM_GUESS_AT_END] = {"guesses given back at a stream's end", 100},
    [SIM_READY] = {"batches that were said to be ready", 950},
    [SIM_PEEKED] = {"batches that had been peeked at", 1750},
    [SIM_EARLY_PUSH] = {"gradients released during a micro-batch", 1100},
    [SIM_WRONG_EARLY_PUSH] = {"gradients released too soon, and retracted", 200},
    [SIM_STEP_END] = {"ends of steps on followers", 1700},
    [SIM_STEP_LEFT] = {"steps that a follower left without a record", 180},
    [SIM_LAGGARD] = {"followers evicted for falling behind", 5},
    [SIM_WORKER_UPDATE] = {"updates by workers", 1300},
    [SIM_UNFREEZE] = {"tensors unfrozen", 60},
    [SIM_NEW_LAYOUT] = {"moves of a worker's buffers", 70},
    [SIM_SAVE] = {"training states given between steps", 900},
    [SIM_SAVE_IN_STEP] = {"training states given inside a step", 30},
    [SIM_WHOLE_PIECES] = {"training states that filled their last piece", 250},
    [SIM_LOAD] = {"training states loaded by newcomers", 600},
    [SIM_HANDOVER_BROKEN_OFF] = {"saves and loads that broke off", 70},
    [SIM_DRIFT_MENDED] = {"workers that had drifted, and reloaded", 45},
    [SIM_SURVIVED_HEAD] = {"new heads that went on from a survivor", 10},
    [SIM_SURVIVED_RELOAD] = {"heads that loaded again and went on from a survivor", 25},
    [SIM_SURVIVED_WITH_LARGE_BLOB] = {"heads that kept a large blob as they loaded again", 2},
    [SIM_STATE_LOST] = {"jobs that went back for want of a survivor", 10},
    [SIM_RATE_REFUSED] = {"rates refused, as the script's to set", 40},
    [SIM_WORKER_STATUS] = {"status requests by workers", 100},
    [SIM_WORKER_CHECKPOINT] = {"checkpoints by workers", 70},
    [SIM_WORKER_SET] = {"rates set by workers", 300},
    [SIM_WORKER_STOP] = {"stops by workers", 30},
    [SIM_WORKER_DRAIN] = {"drains of one worker by another", 20},
    [SIM_WORKER_DRAIN_SELF] = {"drains of a worker by itself", 30},
    [SIM_OPERATOR_STATUS] = {"status requests by the operator", 1500},
    [SIM_OPERATOR_CHECKPOINT] = {"checkpoints by the operator", 250},
    [SIM_OPERATOR_SET] = {"rates set by the operator", 80},
    [SIM_OPERATOR_STOP] = {"stops by the operator", 30},
    [SIM_OPERATOR_DRAIN] = {"drains by the operator", 70},
    [SIM_OPERATOR_PAUSE] = {"pauses", 200},
    [SIM_OPERATOR_RESUME] = {"resumes", 200},
    [SIM_OPERATOR_WAIT] = {"waits", 20},
    [SIM_OPERATOR_UNKNOWN] = {"unknown commands", 200},
    [SIM_PIPELINED] = {"requests that were pipelined behind another", 1100},
    [SIM_RESTART_PAUSED] = {"restarts of a paused head", 30},
    [SIM_RESTART_WITH_RATE] = {"restarts of a head with an operator's rate", 40},
};

bool sim_coverage_report(const struct sim_coverage *total, uint32_t seeds)
{
    bool enough = true;
    for (enum sim_kind kind = 0; kind < SIM_KINDS; kind++) {
        DSP_ASSERT(kinds[kind].name);
        uint64_t minimum = seeds < FEWEST_SEEDS ? 0 : (uint64_t)kinds[kind].minimum * seeds / 1000;
        printf("%9" PRIu64 " %s", total->counts[kind], kinds[kind].name);
        if (total->counts[kind] < minimum) {
            printf(": TOO FEW, for %u seeds must have %" PRIu64, seeds, minimum);
            enough = false;
        }
        putchar('\n');
    }
    return enough;
}
