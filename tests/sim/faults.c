#include "tests/sim/faults.h"

#include <math.h>

#include "tests/sim/cluster.h"
#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/full_disk.h"
#include "tests/sim/liveness.h"
#include "tests/sim/operator.h"
#include "tests/sim/survivors.h"
#include "tests/sim/world/network.h"

#define MOST_FAULTS 24

/* A job that has got rid of a frozen process may be over long before the freeze is. So most sleepers are
 * woken once the job has moved on, when what they still have to do can do most harm. */
static struct {
    struct sim_process *process;
    uint64_t commits;
    bool ends_head; /* The head is killed as it wakes. */
} sleeper;

static void kill_head(DSP_UNUSED void *unused)
{
    if (!sim_cluster.slots[0].process)
        return;
    sim_trace("FAULT: head is killed");
    sim_count(SIM_KILL);
    sim_coverage.disturbances++;
    sim_liveness_excuse(sim_now_s() + 2 * sim_job.worker_timeout_s);
    sim_slot_kill(&sim_cluster.slots[0]);
}

static void wake_sleeper_if_due(void)
{
    if (!sleeper.process || sim_coverage.counts[SIM_COMMIT] < sleeper.commits || !sim_one_in(8))
        return;
    sim_trace("%s wakes, if it still sleeps", sleeper.process->name);
    sim_thaw(sleeper.process);
    sleeper.process = NULL;
    if (sleeper.ends_head)
        sim_at(sim_now_s(), kill_head, NULL);
}

/* Each acts on a slot that has a process. Those that last do so until `until_s`. */

static void freeze(struct sim_slot *s, double until_s)
{
    s->process->frozen_until_s = fmax(s->process->frozen_until_s, until_s);
    sleeper.process = s->process;
    sleeper.commits = sim_coverage.counts[SIM_COMMIT] + sim_between(1, 3);
    sleeper.ends_head = false;
}

/* With the update on the workers, it comes back with steps that the job has given up, and has taken again. */
static void strand(struct sim_slot *s, double until_s)
{
    until_s += 6 * sim_job.worker_timeout_s;
    freeze(s, until_s);
    sleeper.ends_head = true;
    sim_liveness_excuse(until_s);
    sim_survivors_excuse(until_s);
    for (unsigned i = sim_job.daemons; i < sim_cluster.slot_count; i++)
        if (sim_cluster.slots[i].process && &sim_cluster.slots[i] != s)
            sim_slot_kill(&sim_cluster.slots[i]);
}

static void stall(struct sim_slot *s, double until_s)
{
    s->process->has_stalled = true;
    s->process->stalled_until_s = fmax(s->process->stalled_until_s, until_s);
}

static void cut_off(struct sim_slot *s, double until_s)
{
    for (unsigned other = 0; other < SIM_NODES; other++) {
        for (enum sim_plane plane = 0; plane < SIM_PLANES; plane++) {
            sim_network_cut(plane, s->process->node, other, until_s);
            sim_network_cut(plane, other, s->process->node, until_s);
        }
    }
}

static void cut_some(struct sim_slot *s, double until_s)
{
    for (unsigned other = 0; other < SIM_NODES; other++) {
        for (enum sim_plane plane = 0; plane < SIM_PLANES; plane++) {
            if (sim_one_in(3))
                sim_network_cut(plane, s->process->node, other, until_s);
            if (sim_one_in(3))
                sim_network_cut(plane, other, s->process->node, until_s);
        }
    }
}

static void send_sigkill(struct sim_slot *s, DSP_UNUSED double until_s)
{
    sim_slot_kill(s);
}

static void send_sigterm(struct sim_slot *s, DSP_UNUSED double until_s)
{
    sim_slot_terminate(s);
}

static void terminate_all(DSP_UNUSED struct sim_slot *s, DSP_UNUSED double until_s)
{
    for (unsigned i = 0; i < sim_cluster.slot_count; i++)
        if (sim_cluster.slots[i].process)
            sim_slot_terminate(&sim_cluster.slots[i]);
}

/* Nobody is told that its connections have closed. */
static void vanish(struct sim_slot *s, double until_s)
{
    s->process->frozen_until_s = until_s + 1;
    sleeper.process = NULL;
    sim_slot_abandon(s, until_s);
}

/* It wakes to finish what it was doing, in a job that has gone on without it. */
static void replace(struct sim_slot *s, double until_s)
{
    until_s += 2 * sim_job.worker_timeout_s;
    freeze(s, until_s);
    sim_slot_abandon(s, until_s + 0.1);
}

/* It has a while after that to do harm. If it has the only copy of a shard, it goes on meanwhile. */
static void abandon_head(struct sim_slot *s, double until_s)
{
    double death_s = until_s + sim_span_s(0.1, 4);
    sim_liveness_excuse(death_s + 2 * sim_job.worker_timeout_s);
    sim_survivors_excuse(death_s);
    s->node = SIM_SPARE_NODE - s->node;
    sim_slot_abandon(s, death_s);
}

static void replace_frozen_head(struct sim_slot *s, double until_s)
{
    freeze(s, until_s);
    abandon_head(s, until_s);
}

/* It still has the job directory, and perhaps some of its peers. */
static void replace_cut_off_head(struct sim_slot *s, double until_s)
{
    (sim_one_in(2) ? cut_off : cut_some)(s, until_s);
    abandon_head(s, until_s);
}

static void crash_head(void *process)
{
    if (sim_cluster.slots[0].process == process)
        sim_tcp_reset(process);
    kill_head(NULL);
}

/* So the other daemons never get the last that it has told them, though workers may act on what they get. */
static void strand_head(struct sim_slot *s, DSP_UNUSED double until_s)
{
    double death_s = sim_now_s() + sim_span_s(1e-3, 0.1);
    for (unsigned daemon = 1; daemon < sim_job.holders; daemon++)
        sim_network_cut(SIM_CONTROL, s->node, daemon, death_s);
    sim_at(death_s, crash_head, s->process);
}

static void kill_machine(struct sim_slot *s, DSP_UNUSED double until_s)
{
    for (struct sim_slot *other = sim_cluster.slots; other < sim_cluster.slots + sim_cluster.slot_count;
         other++)
        if (other->process && other->machine == s->machine)
            sim_slot_kill(other);
}

static void reset_connections(struct sim_slot *s, DSP_UNUSED double until_s)
{
    sim_tcp_reset(s->process);
}

static void break_links(struct sim_slot *s, DSP_UNUSED double until_s)
{
    sim_transport_break(s->process);
}

static void hang(struct sim_slot *s, double until_s)
{
    s->trainer.hang_s = until_s - sim_now_s();
}

static void hang_device(struct sim_slot *s, DSP_UNUSED double until_s)
{
    s->process->device_will_hang = true;
}

static void run_out_of_memory(struct sim_slot *s, DSP_UNUSED double until_s)
{
    s->trainer.out_of_memory = true;
}

/* Requests. */

static void ask_for_checkpoint(DSP_UNUSED struct sim_slot *s, double until_s)
{
    sim_operator_run((struct sim_script){SIM_CHECKPOINT, .resume_s = until_s});
}

static void pause_job(DSP_UNUSED struct sim_slot *s, double until_s)
{
    sim_operator_run((struct sim_script){SIM_PAUSE, .resume_s = until_s});
}

static void stop_job(DSP_UNUSED struct sim_slot *s, double until_s)
{
    sim_operator_run((struct sim_script){SIM_STOP, .resume_s = until_s});
}

static void drain(struct sim_slot *s, double until_s)
{
    sim_operator_run((struct sim_script){SIM_DRAIN, s->trainer.number, .resume_s = until_s});
}

static void change_and_kill(DSP_UNUSED struct sim_slot *s, double until_s)
{
    enum sim_command command = sim_one_in(2) ? SIM_SET : SIM_PAUSE;
    sim_operator_run(
        (struct sim_script){command, .resume_s = until_s + 2 * sim_job.worker_timeout_s, .kills = true});
}

static void have_stop(struct sim_slot *s, DSP_UNUSED double until_s)
{
    s->trainer.request = (struct sim_request){.command = SIM_STOP};
}

static void have_drain(struct sim_slot *s, DSP_UNUSED double until_s)
{
    unsigned worker = sim_between(0, sim_job.workers - 1);
    s->trainer.request = (struct sim_request){SIM_DRAIN, .worker = worker,
                                              .name = sim_cluster.slots[sim_job.daemons + worker].name};
}

#define COUNTED_LATER SIM_KINDS /* When it takes effect. */

static const struct fault {
    const char *what;
    void (*inject)(struct sim_slot *s, double until_s);
    enum sim_kind kind;
    unsigned weight;
    bool lasts;
    enum { ANYONE, DAEMONS, SHARDS, WORKERS, HOLDERS, HEAD } victims; /* SHARDS leaves out the head. */
    enum sim_kind by_point; /* The first of the kinds that count it by where it finds the job, or 0. */
} faults[] = {
    {"is killed", send_sigkill, SIM_KILL, .weight = 6, .by_point = SIM_KILL_AT},
    {"is frozen", freeze, SIM_FREEZE, .weight = 4, .lasts = true, .by_point = SIM_FREEZE_AT},
    {"is frozen, and the other workers are killed", strand, SIM_STRAND, .weight = 2, .victims = WORKERS},
    {"has its other threads stalled", stall, SIM_STALL, .weight = 3, .lasts = true},
    {"is cut off", cut_off, SIM_CUT_OFF, .weight = 2, .lasts = true, .by_point = SIM_CUT_AT},
    {"loses some of its routes", cut_some, SIM_CUT_SOME, .weight = 3, .lasts = true, .by_point = SIM_CUT_AT},
    {"is killed, and its host is silent", vanish, SIM_VANISH, .weight = 2, .lasts = true},
    {"is replaced while frozen", replace, SIM_REPLACE, .weight = 3, .victims = SHARDS},
    {"sees the head's disk fill", sim_full_disk_inject, SIM_FULL_DISK, .weight = 4, .lasts = true},
    {"has its connections reset", reset_connections, SIM_RESET, .weight = 2},
    {"has its UCX links broken", break_links, SIM_BREAK_LINKS, .weight = 2},
    {"gets SIGTERM", send_sigterm, SIM_SIGTERM, .weight = 2},
    {"gets SIGTERM, as do all the others", terminate_all, SIM_SIGTERM_ALL, .weight = 1},
    {"sees the operator ask for a checkpoint", ask_for_checkpoint, COUNTED_LATER, .weight = 2},
    {"sees the operator pause the job", pause_job, COUNTED_LATER, .weight = 2, .lasts = true},
    {"sees the operator stop the job", stop_job, COUNTED_LATER, .weight = 1},
    {"sees the operator make a change that the head will not outlive", change_and_kill, COUNTED_LATER,
     .weight = 2},
    {"is drained", drain, COUNTED_LATER, .weight = 2, .victims = WORKERS},
    {"will stop the job", have_stop, COUNTED_LATER, .weight = 1, .victims = WORKERS},
    {"will drain a worker", have_drain, COUNTED_LATER, .weight = 2, .victims = WORKERS},
    {"will hang in its next micro-batch", hang, COUNTED_LATER, .weight = 2, .lasts = true,
     .victims = WORKERS},
    {"will have its device hang for good", hang_device, COUNTED_LATER, .weight = 2, .victims = DAEMONS},
    {"will run out of memory", run_out_of_memory, COUNTED_LATER, .weight = 2, .victims = WORKERS},

    /* Only a job with replicas has these. */
    {"is killed", send_sigkill, SIM_KILL, .weight = 10, .victims = HOLDERS, .by_point = SIM_KILL_AT},
    {"is frozen", freeze, SIM_FREEZE, .weight = 5, .lasts = true, .victims = HOLDERS,
     .by_point = SIM_FREEZE_AT},
    {"is cut off", cut_off, SIM_CUT_OFF, .weight = 5, .lasts = true, .victims = HOLDERS,
     .by_point = SIM_CUT_AT},
    {"is killed with all on its machine", kill_machine, SIM_KILL_MACHINE, .weight = 2, .victims = HOLDERS,
     .by_point = SIM_KILL_AT},
    {"loses its way to the daemons, and its host will crash", strand_head, COUNTED_LATER, .weight = 6,
     .victims = HEAD, .by_point = SIM_CUT_AT},
    {"is replaced, and frozen", replace_frozen_head, SIM_REPLACE_HEAD, .weight = 4, .lasts = true,
     .victims = HEAD, .by_point = SIM_FREEZE_AT},
    {"is replaced, and loses routes", replace_cut_off_head, SIM_REPLACE_HEAD, .weight = 4, .lasts = true,
     .victims = HEAD, .by_point = SIM_CUT_AT},
};

static struct {
    unsigned weights[DSP_COUNT_OF(faults)], total_weight;
    unsigned left, moments_to_go, usual_gap;

    /* Some jobs with replicas have faults only of the daemons, and each is aimed at a point of the step. */
    bool aims;
    enum sim_point aim;
} schedule;

static const struct fault *draw_fault(void)
{
    size_t i = 0;
    for (unsigned ticket = sim_between(1, schedule.total_weight); ticket > schedule.weights[i]; i++)
        ticket -= schedule.weights[i];
    return &faults[i];
}

/* Half of them are too short for any timeout to notice. */
static double draw_duration_s(void)
{
    return sim_one_in(2) ? sim_span_s(1e-3, sim_job.worker_timeout_s)
                         : sim_span_s(sim_job.worker_timeout_s, 2 * sim_job.lease_timeout_s);
}

/* Returns NULL if there is no such process. */
static struct sim_slot *draw_victim(const struct fault *f, struct sim_slot *busy)
{
    unsigned first = f->victims == WORKERS ? sim_job.daemons : f->victims == SHARDS;
    unsigned end = f->victims == HEAD                              ? 1
                   : f->victims == HOLDERS                         ? sim_job.holders
                   : f->victims == SHARDS || f->victims == DAEMONS ? sim_job.daemons
                                                                   : sim_cluster.slot_count;
    if (first == end)
        return NULL;
    bool eligible = busy >= sim_cluster.slots + first && busy < sim_cluster.slots + end;
    struct sim_slot *s = eligible && sim_one_in(2) ? busy : &sim_cluster.slots[sim_between(first, end - 1)];
    return s->process ? s : NULL;
}

static void inject(void *busy_slot)
{
    const struct fault *f = draw_fault();
    struct sim_slot *s = draw_victim(f, busy_slot);
    if (!s)
        return;
    double seconds = draw_duration_s();
    sim_trace(f->lasts ? "FAULT: %s %s for %.3f s" : "FAULT: %s %s", s->name, f->what, seconds);
    sim_coverage.disturbances++;
    if (f->kind != COUNTED_LATER)
        sim_count(f->kind);
    for (enum sim_point point = 0; f->by_point && point < SIM_POINTS; point++)
        if (s < sim_cluster.slots + sim_job.holders && sim_copies_job_is_at(point))
            sim_count(f->by_point + point);
    sim_liveness_excuse(sim_now_s() + seconds + 2 * sim_job.worker_timeout_s);
    sim_survivors_excuse(sim_now_s() + (f->lasts ? seconds : 0));
    f->inject(s, sim_now_s() + seconds);
}

/* One fault in four comes on the heels of the last, while that is being dealt with. */
static void draw_gap(void)
{
    schedule.moments_to_go = sim_between(1, sim_one_in(4) ? 12 : 2 * schedule.usual_gap);
    schedule.aim = sim_between(0, SIM_POINTS - 1);
    if (schedule.aims && !sim_one_in(8))
        schedule.moments_to_go = 20 * schedule.usual_gap;
}

static void on_moment(struct sim_process *busy)
{
    wake_sleeper_if_due();
    if (busy && sim_one_in(256))
        sim_operator_ask_status();
    if (!busy || schedule.left == 0)
        return;
    if (--schedule.moments_to_go > 0 &&
        !(schedule.aims && sim_copies_job_is_at(schedule.aim) && sim_one_in(3)))
        return;
    schedule.left--;
    draw_gap();
    sim_at(sim_now_s(), inject, sim_slot_of(busy));
}

static bool may_have(const struct fault *f)
{
    return schedule.aims ? f->by_point : f->victims < HOLDERS || sim_job.replicas > 1;
}

void sim_faults_begin(bool none)
{
    schedule.aims = sim_job.replicas > 1 && !sim_job.update_on_workers && sim_one_in(2);
    sleeper.process = NULL;
    schedule.total_weight = 0;
    while (schedule.total_weight == 0)
        for (size_t i = 0; i < DSP_COUNT_OF(faults); i++)
            schedule.total_weight += schedule.weights[i] =
                may_have(&faults[i]) ? sim_between(0, 1) * faults[i].weight : 0;
    schedule.left =
        none || sim_one_in(8) ? 0 : sim_between(1, MOST_FAULTS); /* Some checks need a job left in peace. */
    schedule.usual_gap = sim_between(4, 40) * sim_cluster.slot_count * sim_job.replicas;
    draw_gap();
    sim_on_moment = on_moment;
}
