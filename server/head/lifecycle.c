#include "server/head/lifecycle.h"

#include "common/fsm.h"

#define TO(state) DSP_TO(DSP_HEAD_##state)

static const struct dsp_fsm_state states[] = {
    [DSP_HEAD_AWAIT_SHARDS] = {"awaiting shards",
                               TO(RESTORING) | TO(AWAIT_FIRST_WORKER) | TO(RECOVERING) | TO(FINAL_SAVE)},
    [DSP_HEAD_RESTORING] = {"restoring", TO(AWAIT_FIRST_WORKER) | TO(AWAIT_SHARDS) | TO(FINAL_SAVE)},
    [DSP_HEAD_AWAIT_FIRST_WORKER] = {"awaiting a worker",
                                     TO(LOADING) | TO(AWAIT_SHARDS) | TO(ROLLBACK_PENDING) | TO(FINAL_SAVE)},
    [DSP_HEAD_LOADING] = {"loading", TO(TRAINING) | TO(AWAIT_FIRST_WORKER) | TO(AWAIT_SHARDS) |
                                         TO(ROLLBACK_PENDING) | TO(FINAL_SAVE)},
    [DSP_HEAD_TRAINING] = {"training", TO(FINAL_SAVE) | TO(ROLLBACK_PENDING)},
    [DSP_HEAD_ROLLBACK_PENDING] = {"about to roll back", TO(RECOVERING) | TO(ROLLING_BACK)},
    [DSP_HEAD_RECOVERING] = {"recovering", TO(AWAIT_FIRST_WORKER) | TO(ROLLING_BACK)},
    [DSP_HEAD_ROLLING_BACK] = {"rolling back", TO(AWAIT_SHARDS) | TO(FINAL_SAVE)},
    [DSP_HEAD_FINAL_SAVE] = {"saving",
                             TO(EXPORTING) | TO(WRITING_STATUS) | TO(AWAIT_DISK) | TO(ROLLBACK_PENDING)},
    [DSP_HEAD_EXPORTING] = {"exporting", TO(WRITING_STATUS) | TO(AWAIT_DISK)},
    [DSP_HEAD_WRITING_STATUS] = {"writing its status", TO(RELEASING) | TO(AWAIT_DISK)},
    [DSP_HEAD_AWAIT_DISK] = {"awaiting the disk", TO(FINAL_SAVE)},
    [DSP_HEAD_RELEASING] = {"releasing workers", TO(LINGERING) | TO(EXITING)},
    [DSP_HEAD_LINGERING] = {"lingering", TO(EXITING)},
    [DSP_HEAD_EXITING] = {"exiting", 0},
};

void dsp_lifecycle_move(struct dsp_lifecycle *life, enum dsp_head_state state)
{
    DSP_FSM_MOVE(states, life->state, state);
    life->since_s = dsp_now_s();
}

enum dsp_status dsp_lifecycle_end_reason(const struct dsp_lifecycle *life, struct dsp_error *why)
{
    if (life->outcome.code == DSP_OK)
        return dsp_fail(why, DSP_DONE, "the job has already ended");
    if (life->outcome.code == DSP_ERR_LOST) /* The peer should wait for the next head. */
        return dsp_fail(why, DSP_ERR_LOST, "%s", life->outcome.text);
    return dsp_fail(why, DSP_ERR_TRAINING, "the job has failed: %s", life->outcome.text);
}
