#include "tests/sim/commits.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "server/head/bootstrap.h"
#include "server/ledger/ledger.h"
#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/full_disk.h"
#include "tests/sim/heads.h"
#include "tests/sim/liveness.h"
#include "tests/sim/oracle.h"
#include "tests/sim/rates.h"
#include "tests/sim/requests.h"
#include "tests/sim/sessions.h"
#include "tests/sim/survivors.h"

/* At the ledger's last end: a worker that was in the job, and whose stream was not all committed. */
static const struct sim_session *unfinished;

static enum { GOES_ON, ENDED, CUT_SHORT } ending;

static uint64_t samples_of(const struct dsp_commit *c)
{
    uint64_t set = sim_job.streamed ? (uint64_t)llround(c->loss * c->weight) : 0;
    for (size_t i = 0; i < c->plan.samples.count; i++)
        set += UINT64_C(1) << c->plan.samples.items[i].id;
    return set;
}

static void on_commit(uint64_t step, uint64_t samples)
{
    sim_trace("commits step %" PRIu64, step);
    SIM_CHECK(step <= sim_job.max_steps, "the job should have ended");
    if (sim_head_is_replaced())
        sim_requests_on_commit_by_old_head(step);
    else
        SIM_CHECK(!sim_job_must_be_paused(step), "the job is paused");
    sim_liveness_excuse(sim_now_s());
    sim_full_disk_on_commit();
    uint64_t last_rate = sim_sessions_on_commit(step, sim_oracle_reference(step - 1)->epoch);
    sim_oracle_commit(step, samples, sim_rates_on_commit(step, last_rate));
}

static void on_end(uint64_t step)
{
    sim_oracle_end_run(step);
    sim_liveness_excuse(sim_now_s());
    sim_full_disk_on_end();
    unfinished = NULL;
    for (unsigned stream = 0; sim_job.streamed && !unfinished && stream < sim_job.workers; stream++)
        if (!sim_reference_has_used_stream(sim_oracle_reference(step), stream))
            unfinished = sim_sessions_find_stream(stream);
}

/* Before max_steps, a job of streams ends only when all that are in it have ended. It may leave out a stream
 * whose worker is not there, and the supervisor then runs it again. */
void sim_commits_check_end(void)
{
    uint64_t step = sim_oracle_committed();
    if (sim_reference_has_ended(sim_oracle_reference(step)))
        return;
    SIM_CHECK(sim_job.streamed, "the job ended too soon, after step %" PRIu64, step);
    SIM_CHECK(!unfinished, "the job ended too soon, after step %" PRIu64 ": stream %u had more", step,
              unfinished->stream);
}

bool sim_commits_have_ended(void)
{
    return ending != GOES_ON;
}

bool sim_commits_were_cut_short(void)
{
    return ending == CUT_SHORT;
}

/* The first worker may be given a record before the ledger is loaded. */
__typeof__(dsp_bootstrap_begin) __wrap_dsp_bootstrap_begin, __real_dsp_bootstrap_begin;
enum dsp_status __wrap_dsp_bootstrap_begin(struct dsp_bootstrap *b, struct dsp_worker_entry *w,
                                           bool *config_at_fault, struct dsp_error *err)
{
    sim_heads_on_loaded();
    sim_oracle_on_first_worker();
    DSP_TRY(__real_dsp_bootstrap_begin(b, w, config_at_fault, err));
    if (sim_job.update_on_workers)
        sim_sessions_on_state_adopted(b->steps->ledger.committed);
    return DSP_OK;
}

__typeof__(dsp_ledger_apply) __wrap_dsp_ledger_apply, __real_dsp_ledger_apply;
void __wrap_dsp_ledger_apply(struct dsp_ledger *l, const struct dsp_event *e)
{
    if (sim_head_is_superseded(sim_self())) {
        __real_dsp_ledger_apply(l, e);
        return;
    }
    if (e->kind == DSP_EVENT_LOADED) {
        sim_copies_check_kept(l->committed);
        if (!sim_head_is_replaced())
            sim_survivors_on_loaded(l->committed);
        sim_oracle_load(l->committed);
        ending = GOES_ON;
    }
    __real_dsp_ledger_apply(l, e);
    if (dsp_ledger_is_loaded(l) && !sim_head_is_replaced())
        sim_survivors_on_ledger_event(l->committed - l->applying);
    bool has_failed = l->failure.code != DSP_OK && (l->failure.code != DSP_ERR_LOST ||
                                                    sim_self()->device_will_hang || sim_self()->has_stalled);
    if (l->state >= DSP_LEDGER_ENDING)
        ending = has_failed || sim_head_may_be_stopped_by_worker() ? CUT_SHORT : ENDED;
}

/* The job is better off without a follower that is slow, or blocked on its stream, though that has no fault.
 */
static void on_eviction(const char *why)
{
    if (!strstr(why, "fallen behind"))
        return;
    sim_count(SIM_LAGGARD);
    sim_coverage.disturbances++;
}

__typeof__(dsp_ledger_next_action) __wrap_dsp_ledger_next_action, __real_dsp_ledger_next_action;
const struct dsp_action *__wrap_dsp_ledger_next_action(struct dsp_ledger *l)
{
    const struct dsp_action *a = __real_dsp_ledger_next_action(l);
    bool commits = a && a->kind == DSP_ACTION_COMMIT;
    if (commits && !sim_head_is_superseded(sim_self()))
        on_commit(l->commit.plan.step, samples_of(&l->commit));
    if (commits)
        sim_heads_on_commit();
    if (sim_head_is_superseded(sim_self()))
        return a;
    sim_liveness_note_quorum(l->state == DSP_LEDGER_WAITING);
    if (a && a->kind == DSP_ACTION_EVICT)
        on_eviction(a->why);
    /* The crashes of a sick worker with no other beside it are rightly taken for a sample's fault. */
    if (a && a->kind == DSP_ACTION_END && l->failure.code == DSP_ERR_TRAINING && l->live_count == 0 &&
        sim_coverage.counts[SIM_SICK_CRASH] + sim_coverage.counts[SIM_SICK_HANG] >= DSP_CRASHES_TO_FAIL)
        sim_coverage.disturbances += DSP_CRASHES_TO_FAIL;
    if (a && a->kind == DSP_ACTION_END)
        on_end(l->committed);
    if (a && a->kind == DSP_ACTION_BEGIN_ATTEMPT && a->attempt > 0)
        sim_count(SIM_VOID);
    if (a && (a->kind == DSP_ACTION_DROP_SUM || a->kind == DSP_ACTION_CONVICT))
        sim_count(a->kind == DSP_ACTION_DROP_SUM ? SIM_REDO : SIM_CONVICTION);
    return a;
}
