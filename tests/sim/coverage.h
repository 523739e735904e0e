/* Counts what the seeds have exercised. A check proves nothing if its case never comes up, so each kind has a
 * minimum, below which the whole run fails. */
#pragma once

#include "common/base.h"

/* Where a fault may find a job with replicas. A refill goes on beside the others. */
enum sim_point {
    SIM_IN_BATCHES,
    SIM_IN_PUSH,
    SIM_IN_REDUCE,
    SIM_IN_FETCH,
    SIM_UNCONFIRMED,
    SIM_IN_UPDATE,
    SIM_IN_RECOVERY,
    SIM_IN_REFILL,
    SIM_POINTS
};

enum sim_kind {
    /* Faults, as they are injected. */
    SIM_KILL,
    SIM_FREEZE,
    SIM_STRAND,
    SIM_STALL,
    SIM_CUT_OFF,
    SIM_CUT_SOME,
    SIM_VANISH,
    SIM_REPLACE,
    SIM_REPLACE_HEAD,
    SIM_KILL_MACHINE,
    SIM_RESET,
    SIM_BREAK_LINKS,
    SIM_SIGTERM,
    SIM_SIGTERM_ALL,
    SIM_HANG,
    SIM_OUT_OF_MEMORY,
    SIM_KILL_ON_CHANGE,
    SIM_DEVICE_HANG,
    SIM_SICK_HALF_OPEN,
    SIM_SICK_SLOW_LINK,
    SIM_SICK_HANG,
    SIM_SICK_CRASH,
    SIM_SICK_NAN,
    SIM_FULL_DISK,
    SIM_FULL_DISK_AT_END,
    SIM_LOST_WRITE,

    /* What the job does. */
    SIM_COMMIT,
    SIM_VOID,
    SIM_NODE_SUM,
    SIM_NODE_SUM_WITHOUT_SHARD,
    SIM_NODE_SUM_AGAIN,
    SIM_SHARED_PULL,
    SIM_REDO,
    SIM_CONVICTION,
    SIM_ROLLBACK,
    SIM_REJOIN,
    SIM_COMMIT_ON_FULL_DISK,
    SIM_REFUSED_STOP,
    SIM_UNWRITTEN_CHANGE,
    SIM_RERUN_STOPPED,
    SIM_RERUN_STREAMS,

    /* A job with replicas. The first three are each followed by a kind for every other point. */
    SIM_KILL_AT,
    SIM_FREEZE_AT = SIM_KILL_AT + SIM_POINTS,
    SIM_CUT_AT = SIM_FREEZE_AT + SIM_POINTS,
    SIM_RECOVERY = SIM_CUT_AT + SIM_POINTS,
    SIM_UNSEEN_STEP_DROPPED,
    SIM_COPIES_LOST,
    SIM_TAKE_OVER,
    SIM_TAKE_OVER_REFUSED,
    SIM_COMMIT_BY_OLD_HEAD,

    /* What workers do. */
    SIM_RECORD,
    SIM_LATE_RECORD,
    SIM_AWAITED_RECORD,
    SIM_HANDOVER,
    SIM_SLOW_MAIN,
    SIM_INHERITED_BLOB,
    SIM_HOLD,
    SIM_LONG_HOLD,
    SIM_EPOCH_END,
    SIM_LONG_EPOCH_END,
    SIM_GUESS_CONFIRMED,
    SIM_GUESS_EXPIRED,
    SIM_GUESS_AT_END,
    SIM_READY,
    SIM_PEEKED,
    SIM_EARLY_PUSH,
    SIM_WRONG_EARLY_PUSH,

    /* What followers do, and a job whose update is on the workers. */
    SIM_STEP_END,
    SIM_STEP_LEFT,
    SIM_LAGGARD,
    SIM_WORKER_UPDATE,
    SIM_UNFREEZE,
    SIM_NEW_LAYOUT,
    SIM_SAVE,
    SIM_SAVE_IN_STEP,
    SIM_WHOLE_PIECES,
    SIM_LOAD,
    SIM_HANDOVER_BROKEN_OFF,
    SIM_DRIFT_MENDED,
    SIM_SURVIVED_HEAD,
    SIM_SURVIVED_RELOAD,
    SIM_SURVIVED_WITH_LARGE_BLOB,
    SIM_STATE_LOST,
    SIM_RATE_REFUSED,

    /* Requests that were carried out. */
    SIM_WORKER_STATUS,
    SIM_WORKER_CHECKPOINT,
    SIM_WORKER_SET,
    SIM_WORKER_STOP,
    SIM_WORKER_DRAIN,
    SIM_WORKER_DRAIN_SELF,
    SIM_OPERATOR_STATUS,
    SIM_OPERATOR_CHECKPOINT,
    SIM_OPERATOR_SET,
    SIM_OPERATOR_STOP,
    SIM_OPERATOR_DRAIN,
    SIM_OPERATOR_PAUSE,
    SIM_OPERATOR_RESUME,
    SIM_OPERATOR_WAIT,
    SIM_OPERATOR_UNKNOWN,
    SIM_PIPELINED,
    SIM_RESTART_PAUSED,
    SIM_RESTART_WITH_RATE,

    SIM_KINDS
};

/* Of the seed that is running. */
extern struct sim_coverage {
    uint64_t counts[SIM_KINDS];
    unsigned disturbances; /* Faults, and requests that may cost the job some work. */
} sim_coverage;

static inline void sim_count(enum sim_kind kind)
{
    sim_coverage.counts[kind]++;
}

/* While this holds, no connection may be lost and no work done twice. */
static inline bool sim_is_undisturbed(void)
{
    return sim_coverage.disturbances == 0;
}

/* Prints the totals of so many seeds. Returns false if any is below its minimum. */
bool sim_coverage_report(const struct sim_coverage *total, uint32_t seeds);
