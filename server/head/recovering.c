#include "server/head/recovering.h"

#include <inttypes.h>

#include "common/log.h"

bool dsp_recovering_has_lasted(const struct dsp_head_job *j)
{
    return dsp_now_s() >= j->life.since_s + j->setup->config->worker_timeout_s;
}

bool dsp_recovering_defers_workers(const struct dsp_head_job *j)
{
    return j->life.state == DSP_HEAD_RECOVERING && !dsp_recovering_has_lasted(j);
}

/* A job that is to end waits a while for the copies, so that it can save them. After a signal, the daemons
 * keep theirs for the next head. */
bool dsp_recovering_gives_up(const struct dsp_head_job *j)
{
    enum dsp_recovery_state state = j->recovery.state;
    if (j->life.stop.code == DSP_OK || state == DSP_RECOVERY_MENDING)
        return false;
    bool is_saved = j->life.stop.code == DSP_DONE ? !j->recovery.may_lack_steps
                                                  : j->bootstrap.reached_step <= j->checkpointer.saved_step;
    return j->life.device_error.code || j->life.patience == DSP_GIVEN_UP ||
           (state < DSP_RECOVERY_SECURING && (is_saved || dsp_recovering_has_lasted(j)));
}

/* Copies that were only out of reach may serve the next head, so a job that gives up on them keeps its logs.
 */
void dsp_recovering_fall_back(struct dsp_head_job *j, bool gives_up)
{
    uint64_t reached = j->bootstrap.reached_step;
    bool costs_steps = reached > j->checkpointer.saved_step && !j->spec.config.update_on_workers;
    if (costs_steps && !gives_up && j->recovery.missing_shard != DSP_NOT_A_SHARD)
        dsp_warn("no daemon has shard %zu as of step %" PRIu64, j->recovery.missing_shard, reached);
    if (costs_steps && j->life.stop.code == DSP_DONE)
        dsp_error_set(&j->life.stop, DSP_ERR_SYSTEM, "a shard was lost before step %" PRIu64 " was saved",
                      reached);
    else if (gives_up && j->life.stop.code == DSP_DONE && j->recovery.may_lack_steps &&
             !j->spec.config.update_on_workers)
        dsp_error_set(&j->life.stop, DSP_ERR_SYSTEM,
                      "the daemons were out of reach, so no step after step %" PRIu64 " was saved", reached);
    dsp_recovery_end(&j->recovery);
    dsp_shards_lose_model(&j->shards);
    j->bootstrap.keeps_logs = gives_up && j->recovery.may_lack_steps && !j->spec.config.update_on_workers;
    if (j->setup->resume_is_checked && j->bootstrap.from == j->setup->resume && j->recovery.grace_until_s > 0)
        j->bootstrap.checked = j->setup->resume;
}
