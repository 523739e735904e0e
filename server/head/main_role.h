/* The main worker's role, which is that of rank 0 elsewhere.
 *
 * The main worker is sent the record of every step, and the ledger makes the next commit wait until it has
 * acknowledged that record. So whatever it does about a step, such as validating, setting the rate or
 * stopping, happens at that very step. If it is lost, its successor is sent the shared blobs and every record
 * that it had not acknowledged. */
#pragma once

#include "server/head/workers.h"

/* A head that is recovering knows only its checkpoint's epoch, which workers would take for a rollback. */
#define DSP_UNKNOWN_EPOCH UINT64_MAX

struct dsp_main_role {
    struct dsp_workers *workers;
    struct dsp_worker_entry *worker; /* NULL while no worker can be the main one. */
    json_t *unacked;                 /* Records, oldest first. NULL until the job has had a main worker. */
    json_t *rates_before;   /* The rates set by hand, as they were before the last record was sent. */
    uint64_t last_step;     /* Of the last record. */
    uint64_t finished_step; /* A worker has asked for a checkpoint or a stop at this step, and so is done with
                               it. */
    uint64_t epoch;         /* Of the open step. */
};

/* The next two return the worker that they have made the main one, or NULL. The ledger must then be told. */

/* Picks a main worker unless there is one. */
struct dsp_worker_entry *dsp_main_role_elect(struct dsp_main_role *m);

/* Sends a step's record to the main worker. `rates` are those that are set by hand, or NULL. */
struct dsp_worker_entry *dsp_main_role_publish(struct dsp_main_role *m, const json_t *record, json_t *rates);

/* Withdraws the records that have not been acknowledged, since a rollback undoes their steps. */
void dsp_main_role_undo_records(struct dsp_main_role *m);

void dsp_main_role_take_flow_control(struct dsp_main_role *m, struct dsp_worker_entry *w,
                                     const Dsp__FlowControl *flow);

/* What the ledger is to know of the worker. */
struct dsp_flow_control dsp_main_role_flow_of(const struct dsp_main_role *m,
                                              const struct dsp_worker_entry *w);

void dsp_main_role_set_epoch(struct dsp_main_role *m, uint64_t epoch);
void dsp_main_role_send_epoch(const struct dsp_main_role *m, struct dsp_worker_entry *w);

/* The last step's record if the main worker has yet to deal with it, or NULL. */
const json_t *dsp_main_role_last_unacked(const struct dsp_main_role *m);

/* The job goes on after `step`. `unacked` is what the function above gave then, and is sent again. */
void dsp_main_role_resume(struct dsp_main_role *m, uint64_t step, const json_t *unacked, json_t *rates);

/* Whether the worker has yet to enter the job's epoch. */
static inline bool dsp_main_role_is_at_epoch_end(const struct dsp_main_role *m,
                                                 const struct dsp_worker_entry *w)
{
    return w->flow.epoch_limit > 0 && w->flow.epoch_limit <= m->epoch;
}
