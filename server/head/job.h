/* The job: the head's modules put together, and the rules that take it through the states of lifecycle.h.
 * Every function is for use while an event is being handled. */
#pragma once

#include "server/head/agreed.h"
#include "server/head/recovery.h"
#include "server/head/status.h"

#define DSP_LINGER_S (2 * DSP_LONGEST_RETRY_S)

struct dsp_head_job {
    const struct dsp_head_setup *setup;
    union dsp_address address; /* Where it listens. */
    char *endpoint;            /* The same, for others. */
    struct dsp_lifecycle life;
    uv_timer_t timeout;    /* Of the present state. */
    double linger_until_s; /* Until then, some peer may be about to try to connect again. */
    struct dsp_ending {
        bool has_waited;               /* For the disk, and the log has said so. */
        bool export_is_over;           /* It has succeeded, or failed for good. */
        struct dsp_error export_error; /* Of the last try. */
        char *status;                  /* The text of status.json. */
        struct dsp_error status_error;
    } ending;
    struct dsp_error refusal; /* Of the last DSP_HEAD_STOP_REFUSED. */

    /* Each of these may use those above it. */
    struct dsp_events events;
    struct dsp_work_queue *disk; /* All of the head's disk I/O happens there. */
    struct dsp_disk_watch disk_watch;
    struct dsp_logs logs;
    struct dsp_invitations invitations;
    struct dsp_agreed agreed;
    struct dsp_conns conns;
    struct dsp_spec spec;
    struct dsp_shards shards;
    struct dsp_workers workers;
    struct dsp_change_log changes;
    struct dsp_transfers transfers;
    struct dsp_steps steps;
    struct dsp_handover handover;
    struct dsp_checkpointer checkpointer;
    struct dsp_bootstrap bootstrap;
    struct dsp_replication replication;
    struct dsp_recovery recovery;
    struct dsp_status_view status;
};

/* Has a head that is new, and has replicas and a checkpoint, begin by asking what the daemons hold. */
void dsp_job_begin_recovery(struct dsp_head_job *j);

/* Does one thing that the present state was waiting to do, as in struct dsp_events. */
bool dsp_job_advance(struct dsp_head_job *j);

/* Ends the job at its last committed step. With the update on the workers, a step that they have begun is
 * committed first, unless the job has failed. `why` is as for the `stop` of struct dsp_lifecycle. */
void dsp_job_stop(struct dsp_head_job *j, const struct dsp_error *why);

/* Takes a `stop`. If it is `refusable`, the job ends only once its last step is saved, and otherwise goes on
 * after a DSP_HEAD_STOP_REFUSED. One that is not comes from a worker. */
void dsp_job_request_stop(struct dsp_head_job *j, bool refusable);

/* Whether such a stop is waiting for its checkpoint. */
static inline bool dsp_job_stop_is_pending(const struct dsp_head_job *j)
{
    return j->checkpointer.holds_commits;
}

/* Each handles the event of that name. */
void dsp_job_on_closed(struct dsp_head_job *j, struct dsp_conn *c);
void dsp_job_on_shard_failed(struct dsp_head_job *j, const struct dsp_error *why);
void dsp_job_on_signal(struct dsp_head_job *j, int number);
void dsp_job_on_timeout(struct dsp_head_job *j);
void dsp_job_on_ledger_started(struct dsp_head_job *j);
void dsp_job_on_ledger_ended(struct dsp_head_job *j);
void dsp_job_on_disk_tick(struct dsp_head_job *j);
void dsp_job_on_checkpoint_failed(struct dsp_head_job *j, uint64_t step, const struct dsp_error *error);
void dsp_job_on_checkpoint_found(struct dsp_head_job *j, const struct dsp_error *error);
void dsp_job_on_checkpoint_restored(struct dsp_head_job *j, const struct dsp_error *error);
void dsp_job_on_model_exported(struct dsp_head_job *j, const struct dsp_error *error);

/* Call these two in turn for DSP_HEAD_STATUS_WRITTEN, the second only if the job has then ended. Between
 * them, answer the requests that await the end, since the second closes the connections of workers who may
 * have made some. */
void dsp_job_on_status_written(struct dsp_head_job *j, const struct dsp_error *error);
void dsp_job_release_workers(struct dsp_head_job *j);
