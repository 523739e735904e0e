/* Runs the steps. This is the only caller of dsp_ledger_apply(): it turns what workers and shards say into
 * the ledger's events, and carries out the ledger's actions. It decides nothing about a step itself. steps.c
 * is in the order in which a step happens. */
#pragma once

#include "server/head/change_log.h"
#include "server/head/commit_record.h"
#include "server/head/drift.h"
#include "server/head/followers.h"
#include "server/head/main_role.h"
#include "server/head/nodes.h"
#include "server/head/rates.h"
#include "server/head/step_log.h"
#include "server/head/update.h"

#define DSP_OVERSLEPT_S 0.5 /* A timer this late means that the whole job may have been suspended. */

struct dsp_steps {
    struct dsp_events *events;
    struct dsp_spec *spec;
    struct dsp_shards *shards;
    struct dsp_workers *workers;
    const struct dsp_change_log *changes;

    /* While the job has no spec or is rolling back, it is zeroed except for `committed` and `updates`. */
    struct dsp_ledger ledger;
    uint32_t quorum;
    struct dsp_rates rates;
    struct dsp_main_role main_role;
    struct dsp_step_log log;
    struct dsp_followers followers;
    struct dsp_drift drift;
    struct dsp_nodes nodes;
    struct dsp_update_order order; /* Of the last commit. */

    /* With replicas. */
    struct dsp_commit_record record;
    bool is_unconfirmed; /* The last commit is, as replication.h has it. */
    bool is_recovered;   /* The job was last loaded from the daemons' copies. */

    uv_timer_t tick;
    double tick_s;                         /* When that is due. */
    bool buffers_requested;                /* Of some worker, in this attempt. */
    char not_finite_worker[DSP_NAME_SIZE]; /* The last whose sum was not, in this run of skipped steps. */
    struct dsp_error stream_fault;         /* The job's failure, if it ends for want of data. */
};

/* Makes a ledger for the spec, in DSP_LEDGER_LOADING and in place of any before. */
void dsp_steps_open_ledger(struct dsp_steps *s);

/* Drops the ledger and the step that was under way. Workers that it knew may then be removed at leisure. */
void dsp_steps_drop_ledger(struct dsp_steps *s);

/* Timestamps the event, applies it, and carries out the actions that follow. */
void dsp_steps_apply(struct dsp_steps *s, struct dsp_event event);

/* The same for an event about a worker. It does nothing if the ledger does not know that worker. */
void dsp_steps_apply_to(struct dsp_steps *s, const struct dsp_worker_entry *w, struct dsp_event event);
void dsp_steps_on_tick(struct dsp_steps *s);

/* Workers come and go. A new main worker is picked only if `elect` is set. */
void dsp_steps_add_worker(struct dsp_steps *s, struct dsp_worker_entry *w);
void dsp_steps_remove_worker(struct dsp_steps *s, struct dsp_worker_entry *w, bool elect);
void dsp_steps_drain_worker(struct dsp_steps *s, struct dsp_worker_entry *w);

/* Sends the worker away for good, at an operator's request. */
void dsp_steps_evict_worker(struct dsp_steps *s, struct dsp_worker_entry *w);
#define DSP_EVICTED_ON_REQUEST "it was evicted on request"

/* What workers say. After a failure, close the worker's connection. */
void dsp_steps_on_flow_control(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__FlowControl *flow);
void dsp_steps_on_claim(struct dsp_steps *s, const struct dsp_worker_entry *w, const Dsp__Claim *claim);
enum dsp_status dsp_steps_on_report(struct dsp_steps *s, struct dsp_worker_entry *w,
                                    const Dsp__Report *report, struct dsp_error *err);
void dsp_steps_on_ready(struct dsp_worker_entry *w, const Dsp__TransferTimes *times);
void dsp_steps_on_step_done(struct dsp_steps *s, struct dsp_worker_entry *w, uint64_t step,
                            const Dsp__StepDone *done);
enum dsp_status dsp_steps_on_push_sent(struct dsp_worker_entry *w, const Dsp__Metrics *metrics,
                                       struct dsp_stamp stamp, struct dsp_error *err);
enum dsp_status dsp_steps_on_user_state(struct dsp_steps *s, struct dsp_worker_entry *w,
                                        const Dsp__UserState *piece, struct dsp_stamp stamp,
                                        struct dsp_error *err);

/* Has the shards carry out a commit that was unconfirmed, and lets the workers hear of it. */
void dsp_steps_confirm(struct dsp_steps *s);

/* Call each once every shard has given that answer. */
void dsp_steps_on_reduced(struct dsp_steps *s);
void dsp_steps_on_updated(struct dsp_steps *s);

/* Once the ledger has ended: logs what the job has left undone, and returns how it went. */
struct dsp_error dsp_steps_conclude(const struct dsp_steps *s, bool stopped_on_request, bool resumed);

/* Whether the shards have a model that could be saved. After a recovery, that needs no first worker. */
static inline bool dsp_steps_have_model(const struct dsp_steps *s)
{
    return dsp_ledger_is_loaded(&s->ledger) || s->is_recovered;
}

/* The last step that anybody may be told of. */
static inline uint64_t dsp_steps_confirmed(const struct dsp_steps *s)
{
    return s->is_unconfirmed ? s->ledger.commit.plan.step - 1 : s->ledger.committed;
}
