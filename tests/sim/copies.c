#include "tests/sim/copies.h"

#include <inttypes.h>
#include <string.h>

#include "server/head/recovery.h"
#include "server/shard/daemon.h"
#include "tests/sim/heads.h"
#include "tests/sim/job.h"
#include "tests/sim/job_files.h"
#include "tests/sim/oracle.h"

struct copy {
    SLIST_ENTRY(copy) next;
    const struct sim_process *process;
    uint64_t id;
    bool is_gone;
};

static struct {
    SLIST_HEAD(, copy) copies;
    unsigned living[SIM_MAX_SHARDS]; /* Of those that are listed. */
    unsigned shards;                 /* That the list has. */
    json_t *list;

    uint64_t seen;
    bool is_lost, was_lost; /* Some shard has had no copy: since that step was first seen, and ever. */

    /* What the present head is doing, if it still has these. */
    const struct sim_process *head;
    const struct dsp_replication *replication;
    bool is_recovering;
} all;

void sim_copies_begin(void)
{
    memset(&all, 0, sizeof all);
}

static bool applies(void)
{
    return sim_job.replicas > 1 && !sim_job.update_on_workers;
}

/* Which copies live. */

__typeof__(dsp_daemon_execute) __wrap_dsp_daemon_execute, __real_dsp_daemon_execute;
enum dsp_status __wrap_dsp_daemon_execute(struct dsp_daemon *d, const Dsp__Command *command,
                                          struct dsp_stamp stamp, struct dsp_error *err)
{
    if (command->what_case == DSP__COMMAND__WHAT_INIT && command->init->id && !command->init->keeps) {
        struct copy *c = DSP_NEW(struct copy);
        *c =
            (struct copy){.process = sim_self(), .id = command->init->id, .is_gone = sim_self()->is_given_up};
        SLIST_INSERT_HEAD(&all.copies, c, next);
    }
    /* A daemon that had been replaced may wake, and take its place back from the one that has the copies. */
    for (struct copy *c = SLIST_FIRST(&all.copies); c; c = SLIST_NEXT(c, next))
        if (command->what_case == DSP__COMMAND__WHAT_SURVEY && sim_self()->is_given_up && !c->is_gone &&
            c->process->node == sim_self()->node && !sim_head_is_replaced() &&
            sim_self() != sim_heads_current())
            sim_copies_on_gone(c->process);
    return __real_dsp_daemon_execute(d, command, stamp, err);
}

/* NULL if no daemon has made it yet. */
static const struct copy *find_copy(const json_t *entry)
{
    uint64_t id = strtoull(json_string_value(json_object_get(entry, "id")), NULL, 16);
    const struct copy *c = SLIST_FIRST(&all.copies);
    while (c && c->id != id)
        c = SLIST_NEXT(c, next);
    return c;
}

static unsigned shard_of(const json_t *entry)
{
    return (unsigned)json_integer_value(json_object_get(entry, "shard"));
}

static void count_living(void)
{
    size_t i;
    json_t *entry;
    memset(all.living, 0, sizeof all.living);
    all.shards = 0;
    json_array_foreach(json_object_get(all.list, "copies"), i, entry) {
        const struct copy *c = find_copy(entry);
        all.living[shard_of(entry)] += c && !c->is_gone;
        all.shards = DSP_MAX(all.shards, shard_of(entry) + 1);
    }
    for (unsigned shard = 0; shard < all.shards; shard++)
        all.is_lost |= all.living[shard] == 0;
    all.was_lost |= all.is_lost;
}

void sim_copies_on_gone(const struct sim_process *p)
{
    struct copy *c;
    SLIST_FOREACH(c, &all.copies, next)
    c->is_gone |= c->process == p;
    count_living();
}

void sim_copies_on_renamed(const char *path)
{
    if (strcmp(strrchr(path, '/') + 1, DSP_IN_SYNC_FILE) != 0)
        return;
    json_decref(all.list);
    all.list = json_load_file(path, 0, NULL);
    SIM_CHECK(all.list, "the list of copies is not JSON");
    count_living();
    char *text = json_dumps(all.list, JSON_COMPACT);
    sim_trace("lists %s", text);
    free(text);
}

/* The head's own copies count as gone once it is replaced, so the other checks would excuse this loss. */
void sim_copies_check_take_over(const struct sim_process *head)
{
    size_t i;
    json_t *entry;
    bool is_elsewhere[SIM_MAX_SHARDS] = {false};
    json_array_foreach(json_object_get(all.list, "copies"), i, entry) {
        const struct copy *c = find_copy(entry);
        is_elsewhere[shard_of(entry)] |= !c || c->process != head;
    }
    for (unsigned shard = 0; shard < all.shards; shard++)
        SIM_CHECK(is_elsewhere[shard], "it has taken over from a head that has the only copy of shard %u",
                  shard);
}

bool sim_copies_were_ever_lost(void)
{
    return all.was_lost;
}

/* Which steps have been seen. */

void sim_copies_on_seen(uint64_t step)
{
    if (!applies() || step <= all.seen)
        return;
    /* A recovery may find a step that the last run had ended without. */
    SIM_CHECK(step <= sim_oracle_committed() || all.was_lost || all.is_recovering,
              "it has seen step %" PRIu64 ", which the job has gone on without", step);
    if (step > sim_oracle_committed())
        return;
    all.seen = step;
    all.is_lost = false;
    count_living();
    SIM_CHECK(all.shards > 0, "step %" PRIu64 " has been seen, and no copies are listed", step);
    /* A run that resumes does not wait long for a daemon that is slow to start, and a replica may be
     * moving to an extra one. */
    bool is_calm = sim_is_undisturbed() && sim_coverage.counts[SIM_RERUN_STREAMS] == 0 &&
                   sim_job.holders == DSP_MAX(sim_job.shards, 2);
    for (unsigned shard = 0; is_calm && shard < all.shards; shard++)
        SIM_CHECK(all.living[shard] == 2, "nothing is wrong, and shard %u has only one copy", shard);
}

void sim_copies_check_kept(uint64_t step)
{
    if (!applies())
        return;
    SIM_CHECK(step >= all.seen || all.is_lost,
              "step %" PRIu64
              " has been seen, and a copy of each shard lives, but it goes back to step %" PRIu64,
              all.seen, step);
    if (step < all.seen)
        sim_count(SIM_COPIES_LOST);
    else if (step > sim_files_newest_checkpoint() && all.is_recovering)
        sim_count(SIM_RECOVERY);
    if (step < sim_oracle_committed() && step >= all.seen)
        sim_count(SIM_UNSEEN_STEP_DROPPED);
    all.seen = DSP_MIN(all.seen, step);
    all.is_recovering = false;
}

/* Only a recovery or a rollback after it takes lines from the log. */
__typeof__(dsp_recovery_begin) __wrap_dsp_recovery_begin, __real_dsp_recovery_begin;
void __wrap_dsp_recovery_begin(struct dsp_recovery *r)
{
    if (!sim_head_is_replaced()) {
        sim_copies_on_seen(applies() && !all.is_lost ? sim_files_last_logged_step() : 0);
        all.is_recovering = true;
    }
    __real_dsp_recovery_begin(r);
}

/* Where faults fall. */

__typeof__(dsp_replication_start) __wrap_dsp_replication_start, __real_dsp_replication_start;
enum dsp_status __wrap_dsp_replication_start(struct dsp_replication *r, struct dsp_error *err)
{
    if (!sim_head_is_replaced()) {
        all.head = sim_self();
        all.replication = r;
    }
    return __real_dsp_replication_start(r, err);
}

__typeof__(dsp_in_sync_close) __wrap_dsp_in_sync_close, __real_dsp_in_sync_close;
void __wrap_dsp_in_sync_close(struct dsp_in_sync *list)
{
    all.head = all.head == sim_self() ? NULL : all.head;
    __real_dsp_in_sync_close(list);
}

static enum sim_point point_of(const struct dsp_steps *s)
{
    const struct dsp_ledger *l = &s->ledger;
    return all.is_recovering                 ? SIM_IN_RECOVERY
           : s->is_unconfirmed               ? SIM_UNCONFIRMED
           : l->applying                     ? SIM_IN_UPDATE
           : l->phase <= DSP_PHASE_ASSIGNING ? SIM_IN_BATCHES
           : l->phase == DSP_PHASE_PUSHING   ? SIM_IN_PUSH
           : l->phase == DSP_PHASE_REDUCED   ? SIM_IN_FETCH
                                             : SIM_IN_REDUCE;
}

bool sim_copies_job_is_at(enum sim_point point)
{
    if (!applies() || !all.head || !all.head->alive || all.seen == 0)
        return false;
    const struct dsp_steps *s = all.replication->steps;
    if (point != SIM_IN_REFILL)
        return point == point_of(s);
    bool is_filling = false;
    DSP_EACH_REPLICA(r, s->shards)
        is_filling |= r->content == DSP_REPLICA_EMPTY || r->content == DSP_REPLICA_FILLING;
    return is_filling && s->shards->incarnation && !all.replication->hurries;
}
