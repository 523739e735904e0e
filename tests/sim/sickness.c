#include "tests/sim/sickness.h"

#include "tests/sim/coverage.h"
#include "tests/sim/world/network.h"

#define LASTS_S 80 /* Far longer than a job may go without a commit. */

static struct {
    enum sim_sickness kind;
    unsigned worker, one_in;
    double from_s, until_s;
} sick;

static struct sim_slot *sick_slot(void)
{
    return &sim_cluster.slots[sim_job.daemons + sick.worker];
}

static void fall_ill(DSP_UNUSED void *unused)
{
    static const char *const names[] = {[SIM_HALF_OPEN] = "loses its data path",
                                        [SIM_SLOW_LINK] = "has a slow link",
                                        [SIM_HANGS] = "keeps hanging",
                                        [SIM_CRASHES] = "keeps crashing",
                                        [SIM_RETURNS_NAN] = "returns NaN"};
    sim_trace("FAULT: %s %s for %d s", sick_slot()->name, names[sick.kind], LASTS_S);
    sim_coverage.disturbances++;
    sick.from_s = sim_now_s();
    sick.until_s = sick.from_s + LASTS_S;
    unsigned node = sim_job.daemons + sick.worker, directions = sim_between(1, 3);
    for (unsigned shard = 0; sick.kind == SIM_HALF_OPEN && shard < sim_job.daemons; shard++) {
        if (directions & 1)
            sim_network_cut(SIM_DATA, node, shard, sick.until_s);
        if (directions & 2)
            sim_network_cut(SIM_DATA, shard, node, sick.until_s);
    }
    if (sick.kind == SIM_HALF_OPEN)
        sim_count(SIM_SICK_HALF_OPEN);
    if (sick.kind == SIM_SLOW_LINK) {
        sim_network_slow(node, sim_job.worker_timeout_s / 10, sick.until_s);
        sim_count(SIM_SICK_SLOW_LINK);
    }
}

/* With no healthy worker at hand, a NaN rightly has its step skipped, which the oracle could not foresee. So
 * such a job has leased data, waits for all its workers, and loses none. */
bool sim_sickness_begin(void)
{
    sick = (__typeof__(sick)){.from_s = INFINITY};
    if (sim_job.workers < 2 || !sim_one_in(3))
        return false;
    bool may_return_nan = !sim_job.streamed && !sim_job.unfreezes && sim_job.quorum == sim_job.workers;
    sick.kind = may_return_nan && sim_one_in(3) ? SIM_RETURNS_NAN : sim_between(SIM_HALF_OPEN, SIM_CRASHES);
    sick.worker = sim_between(0, sim_job.workers - 1);
    sick.one_in = sim_between(1, 5);
    sim_at(sim_one_in(3) ? 0 : sim_span_s(0.05, 2), fall_ill, NULL);
    return sick.kind == SIM_RETURNS_NAN || sim_one_in(2);
}

enum sim_sickness sim_sickness_of(unsigned worker)
{
    return worker == sick.worker && sim_now_s() >= sick.from_s && sim_now_s() < sick.until_s ? sick.kind
                                                                                             : SIM_HEALTHY;
}

bool sim_only_sickness_disturbs(void)
{
    return sim_coverage.disturbances == (isfinite(sick.from_s) ? 1U : 0U);
}

bool sim_is_blameless(unsigned worker)
{
    return sim_only_sickness_disturbs() && sim_cluster.ended_runs == 0 &&
           (sim_is_undisturbed() || worker != sick.worker || sick.kind == SIM_SLOW_LINK);
}

float sim_sickness_strike(unsigned worker)
{
    enum sim_sickness kind = sim_sickness_of(worker);
    if (kind == SIM_HANGS) {
        sim_count(SIM_SICK_HANG);
        sim_sleep(sim_job.lease_timeout_s * sim_span_s(1.1, 8));
    }
    if (kind == SIM_CRASHES)
        sim_count(SIM_SICK_CRASH);
    if (kind == SIM_HANGS || kind == SIM_CRASHES) {
        sim_trace("dies");
        sim_slot_kill(sick_slot());
        sim_sleep(INFINITY);
    }
    if (kind != SIM_RETURNS_NAN || !sim_one_in(sick.one_in))
        return 0;
    sim_trace("returns NaN");
    sim_count(SIM_SICK_NAN);
    return NAN;
}
