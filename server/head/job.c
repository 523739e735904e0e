#include "server/head/job.h"

#include "common/bounds.h"
#include "common/log.h"
#include "proto/loop.h"
#include "server/exit.h"
#include "server/head/admission.h"
#include "server/head/between_steps.h"
#include "server/head/ending.h"
#include "server/head/oversize.h"
#include "server/head/placement.h"
#include "server/head/recovering.h"
#include "server/head/room.h"
#include "server/head/whole_batches.h"
#include "server/signals.h"

#define RETRY_S 1

static void on_timer(uv_timer_t *timer)
{
    dsp_events_deliver(&DSP_OWNER_OF(timer, struct dsp_head_job, timeout)->events,
                       (struct dsp_head_event){.kind = DSP_HEAD_TIMEOUT});
}

static void enter(struct dsp_head_job *j, enum dsp_head_state state)
{
    dsp_lifecycle_move(&j->life, state);
    uv_timer_stop(&j->timeout);
    if (state == DSP_HEAD_LOADING || state == DSP_HEAD_RELEASING)
        dsp_timer_start(&j->timeout, on_timer, dsp_spec_config(&j->spec)->lease_timeout_s);
    else if (state == DSP_HEAD_AWAIT_DISK)
        dsp_timer_start(&j->timeout, on_timer, RETRY_S);
    else if (state == DSP_HEAD_LINGERING) /* After a signal, peers are meant to wait for the next head. */
        dsp_timer_start(&j->timeout, on_timer,
                        j->life.outcome.code == DSP_ERR_LOST ? 0 : j->linger_until_s - dsp_now_s());
    else if (state == DSP_HEAD_EXITING)
        uv_stop(j->timeout.loop);
}

/* Ending: the final save, the export, the last status, and the release of the workers. If the disk fails
 * any of the first three, the head waits, and goes through them again for whatever is missing. */

static void begin_final_save(struct dsp_head_job *j)
{
    enter(j, DSP_HEAD_FINAL_SAVE);
    dsp_ending_save(j);
}

/* A job that fails or is interrupted still keeps what it has learnt. */
static void begin_ending(struct dsp_head_job *j, struct dsp_error outcome)
{
    if (j->life.state == DSP_HEAD_RESTORING)
        dsp_transfer_abort(&j->transfers, "the job has ended");
    if (outcome.code == DSP_DONE && !dsp_ledger_is_loaded(&j->steps.ledger) &&
        dsp_bootstrap_lacks_steps(&j->bootstrap))
        dsp_error_set(&outcome, DSP_ERR_SYSTEM,
                      "step %" PRIu64 " was not saved: no worker could give its state",
                      j->bootstrap.survivors.logged_step);
    j->status.final_workers = dsp_status_workers(&j->status);
    j->life.outcome = outcome.code == DSP_DONE ? (struct dsp_error){0} : outcome;
    j->ending = (struct dsp_ending){0};
    begin_final_save(j);
}

static bool updates_on_workers(const struct dsp_head_job *j)
{
    return j->spec.config.update_on_workers;
}

/* Returns whether it did anything. */
static bool carry_out_stop(struct dsp_head_job *j, bool at_once)
{
    const struct dsp_error *why = &j->life.stop;
    bool trains = j->life.state == DSP_HEAD_TRAINING;
    if (why->code == DSP_OK || j->life.state > DSP_HEAD_TRAINING ||
        (!(at_once && trains) && dsp_between_steps_delays_stop(j)))
        return false;
    bool is_news = !trains || j->steps.ledger.state < DSP_LEDGER_ENDING;
    if (trains)
        dsp_steps_apply(&j->steps,
                        (struct dsp_event){DSP_EVENT_STOP, .error = why->code == DSP_DONE ? NULL : why});
    else
        begin_ending(j, *why);
    return is_news;
}

void dsp_job_stop(struct dsp_head_job *j, const struct dsp_error *why)
{
    if (j->life.stop.code == DSP_OK || j->life.stop.code == DSP_DONE)
        j->life.stop = *why;
    carry_out_stop(j, j->life.stop.code == DSP_DONE);
}

/* Whoever runs a stopped job again wants it to train, so a stop ends a pause. */
static void accept_stop(struct dsp_head_job *j)
{
    j->checkpointer.holds_commits = false;
    if (!dsp_lifecycle_is_ending(&j->life)) {
        dsp_log("stopping, on request");
        j->life.stopped_on_request = true;
    }
    dsp_job_stop(j, &(struct dsp_error){.code = DSP_DONE});
    if (j->changes.paused)
        dsp_change_log_add(&j->changes,
                           &(struct dsp_change){DSP_CHANGE_PAUSE, .step = j->steps.ledger.committed + 1});
    dsp_change_log_flush(&j->changes);
}

/* A ledger that has ended cannot go on, so the step is saved first. */
void dsp_job_request_stop(struct dsp_head_job *j, bool refusable)
{
    if (refusable && j->life.state == DSP_HEAD_TRAINING && j->life.stop.code == DSP_OK) {
        j->checkpointer.holds_commits = true;
        dsp_checkpointer_request(&j->checkpointer);
    } else {
        accept_stop(j);
    }
}

static void refuse_stop(struct dsp_head_job *j, const char *result, const char *cause)
{
    dsp_error_set(&j->refusal, DSP_ERR_SYSTEM, "%s: %s", result, cause);
    dsp_events_post(&j->events, (struct dsp_head_event){DSP_HEAD_STOP_REFUSED, .error = &j->refusal});
}

/* If it was a worker that failed, another can give the training state. */
void dsp_job_on_checkpoint_failed(struct dsp_head_job *j, uint64_t step, const struct dsp_error *error)
{
    bool goes_on = j->life.state == DSP_HEAD_TRAINING && j->life.stop.code == DSP_OK;
    if (dsp_job_stop_is_pending(j) && step == j->steps.ledger.committed && goes_on &&
        error->code != DSP_ERR_LOST) {
        j->checkpointer.holds_commits = false;
        refuse_stop(j, "the job was not stopped, and goes on", error->text);
    }
}

/* A thread that is stuck on the disk cannot be joined, so then there is no orderly way out. */
static void lose_patience(struct dsp_head_job *j)
{
    if (j->life.patience == DSP_PATIENT) {
        j->life.patience = DSP_INTERRUPTED;
    } else if (dsp_disk_watch_has(&j->disk_watch, DSP_DISK_STALL)) {
        _Exit(dsp_daemon_exit_status(
            DSP_ERR_SYSTEM, DSP_ERROR(DSP_ERR_SYSTEM, "gave up on the disk, after a second SIGINT")));
    } else if (j->life.patience == DSP_INTERRUPTED && dsp_disk_watch_wait(&j->disk_watch).what) {
        dsp_warn("giving up on the disk after one more try, after a second SIGINT");
        j->life.patience = DSP_GIVEN_UP;
    } else if (j->life.patience == DSP_INTERRUPTED && dsp_between_steps_delays_stop(j)) {
        dsp_warn("giving up on saving step %" PRIu64 ", after a second SIGINT", j->steps.ledger.committed);
        j->life.patience = DSP_GIVEN_UP;
        dsp_workers_close(&j->workers, DSP_ENTRY_ADMITTING, DSP_INTERRUPTION(SIGINT));
    }
}

void dsp_job_on_signal(struct dsp_head_job *j, int number)
{
    j->life.signal = j->life.signal ? j->life.signal : number;
    if (number == SIGINT)
        lose_patience(j);
    if (dsp_job_stop_is_pending(j) && !updates_on_workers(j))
        accept_stop(j);
    if (!dsp_lifecycle_has_ended(&j->life))
        dsp_job_stop(j, DSP_INTERRUPTION(number));
    else if (j->life.state != DSP_HEAD_EXITING)
        enter(j, DSP_HEAD_EXITING);
    if (dsp_between_steps_delays_stop(j))
        dsp_log("stopping once a worker has given its training state; send SIGINT twice to give that up");
}

void dsp_job_on_ledger_ended(struct dsp_head_job *j)
{
    if (j->life.state == DSP_HEAD_TRAINING)
        begin_ending(j, dsp_steps_conclude(&j->steps, j->life.stopped_on_request, j->bootstrap.from));
}

void dsp_job_on_disk_tick(struct dsp_head_job *j)
{
    if (dsp_lifecycle_has_ended(&j->life))
        return;
    dsp_logs_retry(&j->logs);
    dsp_change_log_flush(&j->changes);
}

/* Returns false if the operator has given up. */
static bool await_disk(struct dsp_head_job *j, const struct dsp_error *cause)
{
    if (j->life.patience == DSP_GIVEN_UP)
        return false;
    if (!j->ending.has_waited)
        dsp_warn("the job cannot end until its files are written, and tries again every second; make room in "
                 "%s, or send SIGINT twice to give them up",
                 j->setup->dir->path);
    j->ending.has_waited = true;
    refuse_stop(j, "the job ends once it is saved, and the head keeps trying", cause->text);
    enter(j, DSP_HEAD_AWAIT_DISK);
    return true;
}

static void begin_writing_status(struct dsp_head_job *j)
{
    const struct dsp_error *unwritten = dsp_ending_find_unwritten(j);
    if (unwritten && await_disk(j, unwritten))
        return;
    enter(j, DSP_HEAD_WRITING_STATUS);
    dsp_ending_write_status(j);
}

static void finish_final_save(struct dsp_head_job *j)
{
    if (dsp_ending_export(j))
        enter(j, DSP_HEAD_EXPORTING);
    else
        begin_writing_status(j);
}

void dsp_job_on_model_exported(struct dsp_head_job *j, const struct dsp_error *error)
{
    dsp_ending_on_exported(j, error);
    begin_writing_status(j);
}

void dsp_job_on_status_written(struct dsp_head_job *j, const struct dsp_error *error)
{
    dsp_disk_watch_report(&j->disk_watch, DSP_DISK_STATUS, error);
    if (error->code == DSP_OK || !await_disk(j, error))
        enter(j, DSP_HEAD_RELEASING);
}

static void turn_away(const struct dsp_head_job *j, struct dsp_conn *c)
{
    struct dsp_error why;
    /* To a worker that has trained, DSP_DONE would mean that it has the final parameters. */
    if (dsp_lifecycle_end_reason(&j->life, &why) == DSP_DONE && c->worker &&
        c->worker->state == DSP_ENTRY_WORKING && dsp_ledger_is_loaded(&j->steps.ledger))
        dsp_error_set(
            &why, DSP_RELEASED,
            "the job has already ended, and a daemon went before this worker had the final parameters");
    dsp_conn_close(c, &why);
}

void dsp_job_release_workers(struct dsp_head_job *j)
{
    bool has_final_parameters =
        j->life.outcome.code == DSP_OK && j->shards.incarnation && dsp_ledger_is_loaded(&j->steps.ledger);
    DSP_EACH_WORKER(w, &j->workers) {
        if (w->state == DSP_ENTRY_WORKING && has_final_parameters) {
            dsp_workers_send_user_states(&j->workers, w);
            dsp_worker_entry_send(w, DSP_EMPTY_FRAME(FINISH, finish), j->steps.ledger.committed, 0);
        } else {
            turn_away(j, w->conn);
        }
    }
}

/* Rolling back. The head goes back to where it would be if it had just been started on the job directory.
 * Only its sockets and the other shard servers stay. */

static const struct dsp_error *lost_shard(const struct dsp_head_job *j)
{
    static const struct dsp_error alone = {DSP_ERR_LOST, "it has lost a shard, and is rolling back"},
                                  replicated = {DSP_ERR_LOST,
                                                "it has lost a daemon, and is going on without it"};
    return j->shards.has_replicas ? &replicated : &alone;
}

/* A job that had only run out of steps will run to its end again. One that had failed stays failed. */
static void begin_rollback(struct dsp_head_job *j)
{
    if (j->life.outcome.code != DSP_OK)
        j->life.stop = j->life.outcome;
    j->life.outcome = (struct dsp_error){0};
    j->life.stopped_on_request |= j->life.stop.code == DSP_DONE;
    json_decref(j->status.final_workers);
    j->status.final_workers = NULL;
    enter(j, DSP_HEAD_ROLLBACK_PENDING);
    dsp_bootstrap_remember(&j->bootstrap);
    dsp_handover_abort(&j->handover, "the job is being loaded again");
    dsp_shards_lose_model(&j->shards);
    if (j->steps.is_unconfirmed) /* What they were to hear may never come true. */
        dsp_workers_close(&j->workers, DSP_ENTRY_PREPARING, lost_shard(j));
    j->steps.is_recovered = false;
    dsp_steps_drop_ledger(&j->steps);
    dsp_disk_watch_report(&j->disk_watch, DSP_DISK_EXPORT, NULL);
    dsp_main_role_undo_records(&j->steps.main_role);
    dsp_main_role_elect(&j->steps.main_role); /* A job that was ending may have left the role empty. */
}

/* A shard that is lost after a failed save leaves nothing to try again with. Any daemon that has come in its
 * place meanwhile was given no slot, and must join again. */
static void roll_back_from_final_save(struct dsp_head_job *j)
{
    begin_rollback(j);
    dsp_workers_close(&j->workers, DSP_ENTRY_ADMITTING, lost_shard(j));
    for (struct dsp_conn *c = TAILQ_FIRST(&j->conns.list); c; c = TAILQ_NEXT(c, next))
        if (c->role == DSP_ROLE_SHARD && !c->slot)
            dsp_conn_close(c, lost_shard(j));
}

/* The job is loaded again when its layout must grow, and when the last worker with the training state has
 * left. It then loses no step if any such worker comes back. */
static void reload_job(struct dsp_head_job *j)
{
    const struct dsp_ledger *l = &j->steps.ledger;
    if (dsp_ledger_key_holders(l) == 0 && l->committed > 0)
        dsp_warn("no worker is left that has the training state of step %" PRIu64
                 "; unless one returns, the job goes back to its last checkpoint",
                 l->committed);
    const char *why = dsp_ledger_key_holders(l) > 0 ? "it is making room for a tensor that was frozen"
                                                    : "it is looking for the training state";
    begin_rollback(j);
    dsp_workers_close(&j->workers, DSP_ENTRY_ADMITTING, DSP_ERROR(DSP_ERR_LOST, "%s", why));
}

static void enter_rolling_back(struct dsp_head_job *j)
{
    static const struct dsp_error lost = {DSP_ERR_LOST, "a shard was lost before the step was saved"};
    uint64_t committed = j->steps.ledger.committed;
    dsp_commit_record_clear(&j->steps.record);
    j->replication.hurries = true;
    if (!updates_on_workers(j)) /* Otherwise the workers may yet bring that step back. */
        dsp_checkpointer_cancel(&j->checkpointer, &lost);
    if (j->life.stop.code == DSP_DONE && !updates_on_workers(j) &&
        !dsp_checkpointer_is_up_to_date(&j->checkpointer))
        dsp_error_set(&j->life.stop, DSP_ERR_SYSTEM, "a shard was lost before step %" PRIu64 " was saved",
                      committed);
    enter(j, DSP_HEAD_ROLLING_BACK);
    if (committed > 0 || j->checkpointer.saved_step != DSP_NO_VERSION)
        dsp_bootstrap_find_checkpoint(&j->bootstrap);
    else /* Nothing has been trained or saved, so the job begins as a new one. */
        dsp_job_on_checkpoint_found(j, &(struct dsp_error){0});
}

void dsp_job_on_checkpoint_found(struct dsp_head_job *j, const struct dsp_error *error)
{
    struct dsp_error err = *error;
    if (err.code != DSP_OK || dsp_bootstrap_restore_head(&j->bootstrap, &err) != DSP_OK) {
        j->bootstrap.from = NULL;
        dsp_error_set(&j->life.stop, DSP_ERR_SYSTEM, "a shard was lost, and the job cannot roll back: %s",
                      err.text);
    }
    if (j->life.stop.code != DSP_OK && !dsp_between_steps_delays_stop(j))
        begin_ending(j, j->life.stop);
    else
        enter(j, DSP_HEAD_AWAIT_SHARDS);
}

/* Recovering. With replicas, that comes before a rollback, and usually in its place. */

void dsp_job_begin_recovery(struct dsp_head_job *j)
{
    enter(j, DSP_HEAD_RECOVERING);
    dsp_main_role_undo_records(&j->steps.main_role);
    dsp_main_role_set_epoch(&j->steps.main_role, DSP_UNKNOWN_EPOCH);
    dsp_recovery_begin(&j->recovery);
    if (j->recovery.grace_until_s > 0)
        dsp_timer_start(&j->timeout, on_timer, j->recovery.grace_until_s - dsp_now_s());
}

static bool advance_recovery(struct dsp_head_job *j)
{
    bool gives_up = dsp_recovering_gives_up(j);
    enum dsp_recovery_outcome outcome = gives_up ? DSP_RECOVERY_FAILED : dsp_recovery_advance(&j->recovery);
    if (outcome == DSP_RECOVERY_FAILED) {
        dsp_recovering_fall_back(j, gives_up);
        enter_rolling_back(j);
    }
    if (outcome != DSP_RECOVERY_DONE)
        return outcome != DSP_RECOVERY_WAITS;
    dsp_recovery_end(&j->recovery);
    enter(j, DSP_HEAD_AWAIT_FIRST_WORKER);
    if (j->shards.draining > 0)
        dsp_checkpointer_request(&j->checkpointer);
    carry_out_stop(j, false);
    return true;
}

/* Losing a daemon or a worker. */

static void abort_transfers(struct dsp_head_job *j, const char *why)
{
    dsp_parts_abort(dsp_checkpointer_parts(&j->checkpointer), why);
    dsp_transfer_abort(&j->transfers, why);
}

static void on_shard_lost(struct dsp_head_job *j, size_t daemon)
{
    enum dsp_head_state state = j->life.state;
    DSP_AUTOFREE char *why = dsp_format("shard %zu was lost", daemon);
    abort_transfers(j, why);
    if (state == DSP_HEAD_TRAINING || (state < DSP_HEAD_TRAINING && j->steps.is_recovered) ||
        (state == DSP_HEAD_FINAL_SAVE && dsp_checkpointer_needs_shards(&j->checkpointer))) {
        j->bootstrap.worker = NULL;
        begin_rollback(j);
    } else if (state > DSP_HEAD_AWAIT_SHARDS && state < DSP_HEAD_TRAINING) {
        enter(j, DSP_HEAD_AWAIT_SHARDS);
        dsp_bootstrap_abandon(&j->bootstrap);
    }
    if (state == DSP_HEAD_RELEASING)
        dsp_job_release_workers(j);
    else if (!dsp_lifecycle_is_ending(&j->life))
        dsp_workers_close(&j->workers, DSP_ENTRY_ADMITTING, lost_shard(j));
}

/* One that served no shard takes only its relay and its replicas with it. */
static void remove_daemon(struct dsp_head_job *j, struct dsp_shard_slot *slot)
{
    size_t daemon = slot->join->shard;
    bool is_needed = dsp_shards_need(&j->shards, daemon);
    double absent_s = slot->silent ? j->setup->config->worker_timeout_s : 0;
    if (!is_needed) {
        dsp_nodes_on_daemon_lost(&j->steps.nodes, slot);
        dsp_replication_on_daemon_lost(&j->replication, daemon);
    }
    dsp_shards_remove(&j->shards, slot);
    slot->empty_s -= absent_s;
    if (!dsp_shards_only_relays(&j->shards, slot))
        dsp_room_on_shard_lost(&j->workers);
    if (is_needed)
        on_shard_lost(j, daemon);
    dsp_parts_on_daemon_lost(dsp_checkpointer_parts(&j->checkpointer), daemon);
}

/* The head's own shard cannot be replaced, so the head exits. A device may well work after a restart. The
 * shard's answers are ignored from now on, so the ledger must not wait for one. */
void dsp_job_on_shard_failed(struct dsp_head_job *j, const struct dsp_error *why)
{
    j->life.device_error = *why;
    dsp_shards_lose_model(&j->shards);
    abort_transfers(j, why->text);
    dsp_handover_abort(&j->handover, why->text);
    bool may_recover = why->code == DSP_ERR_DEVICE;
    dsp_job_stop(j, may_recover ? DSP_ERROR(DSP_ERR_LOST, "the job was interrupted: %s", why->text) : why);
    if (j->steps.ledger.applying)
        dsp_steps_apply(&j->steps, (struct dsp_event){.kind = DSP_EVENT_UPDATED});
}

static void log_departure(const struct dsp_head_job *j, const struct dsp_conn *c)
{
    const struct dsp_error *why = &c->why_closed;
    bool is_routine = why->code == DSP_ERR_LOST && !c->slot &&
                      (c->role == DSP_ROLE_CLIENT || j->life.state > DSP_HEAD_TRAINING);
    if (why->code == DSP_DONE || j->life.outcome.code != DSP_OK || is_routine)
        return;
    DSP_AUTOFREE char *who = c->slot                           ? dsp_strdup(dsp_shard_slot_name(c->slot).text)
                             : c->worker && c->worker->name[0] ? dsp_format("worker %s", c->worker->name)
                                                               : NULL;
    if (who && why->code == DSP_RELEASED)
        dsp_log("%s has left: %s", who, why->text);
    else if (who)
        dsp_warn("lost %s: %s", who, why->text);
    else if (c->worker)
        dsp_warn("a worker at %s did not join: %s", c->address.text, why->text);
    else
        dsp_conn_log_refusal(c);
}

void dsp_job_on_closed(struct dsp_head_job *j, struct dsp_conn *c)
{
    log_departure(j, c);
    if ((c->worker || c->slot) && !dsp_lifecycle_has_ended(&j->life))
        j->linger_until_s = dsp_now_s() + DSP_LINGER_S;
    if (j->life.state == DSP_HEAD_LOADING && c->worker == j->bootstrap.worker) {
        enter(j, DSP_HEAD_AWAIT_FIRST_WORKER);
        dsp_bootstrap_abandon(&j->bootstrap);
    }
    dsp_handover_on_closed(&j->handover, c->worker);
    if (c->worker)
        dsp_steps_remove_worker(&j->steps, c->worker, !dsp_lifecycle_is_ending(&j->life));
    else if (c->slot)
        remove_daemon(j, c->slot);
    dsp_conn_free(c);
}

/* A worker whose transfers are moving gets as long as they take. */
void dsp_job_on_timeout(struct dsp_head_job *j)
{
    if (j->life.state == DSP_HEAD_LINGERING) {
        enter(j, DSP_HEAD_EXITING);
        return;
    }
    if (j->life.state == DSP_HEAD_AWAIT_DISK) {
        begin_final_save(j);
        return;
    }
    /* It has waited long enough for survivors, or for daemons. */
    if (j->life.state == DSP_HEAD_AWAIT_FIRST_WORKER || j->life.state == DSP_HEAD_RECOVERING)
        return;
    const char *task = j->life.state == DSP_HEAD_LOADING ? "supply the model" : "take the final parameters";
    double timeout_s = dsp_spec_config(&j->spec)->lease_timeout_s;
    DSP_EACH_WORKER(w, &j->workers)
        if (w->state >= DSP_ENTRY_ADMITTING && dsp_now_s() >= w->transfer.moved_s + timeout_s)
            dsp_conn_close(w->conn,
                           DSP_ERROR(DSP_ERR_TIMEOUT, "it did not %s within dsparam.lease_timeout_s", task));
    dsp_timer_start(&j->timeout, on_timer, timeout_s);
}

/* Starting, and going on. */

void dsp_job_on_checkpoint_restored(struct dsp_head_job *j, const struct dsp_error *error)
{
    /* If a shard was lost and has come back meanwhile, this is news of an earlier transfer. */
    if (error->code == DSP_OK && j->life.state == DSP_HEAD_RESTORING && !j->transfers.active)
        enter(j, DSP_HEAD_AWAIT_FIRST_WORKER);
    else if (error->code != DSP_OK && error->code != DSP_ERR_LOST)
        dsp_job_stop(j, error);
}

void dsp_job_on_ledger_started(struct dsp_head_job *j)
{
    if (j->life.state != DSP_HEAD_TRAINING)
        return;
    struct dsp_error err;
    if (dsp_oversize_check(&j->spec, &j->steps.ledger, &err) != DSP_OK)
        dsp_job_stop(j, &err);
    else if (!j->steps.is_recovered)
        dsp_checkpointer_request(&j->checkpointer);
}

static bool admit_next_worker(struct dsp_head_job *j)
{
    bool is_first = j->life.state == DSP_HEAD_AWAIT_FIRST_WORKER, config_at_fault = false;
    double until_s = 0;
    struct dsp_worker_entry *w = is_first ? dsp_bootstrap_choose_survivor(&j->bootstrap, &until_s) : NULL;
    if (dsp_now_s() < until_s) {
        dsp_timer_start(&j->timeout, on_timer, until_s - dsp_now_s());
        return false;
    }
    /* It would give up its own training state for one that nobody has. */
    if (updates_on_workers(j) && j->steps.ledger.applying && dsp_ledger_key_holders(&j->steps.ledger) == 0)
        return false;
    if (!w && !(w = dsp_admission_next(&j->steps, is_first)))
        return false;
    struct dsp_error err;
    if ((is_first ? dsp_bootstrap_begin(&j->bootstrap, w, &config_at_fault, &err)
                  : dsp_spec_match(&j->spec, w->join, &err)) == DSP_OK &&
        (is_first || dsp_whole_batches_check_worker(&j->spec, w->join, &err) == DSP_OK)) {
        if (is_first)
            enter(j, DSP_HEAD_LOADING);
        if (dsp_admission_check_layout(&j->steps, w))
            dsp_admission_begin(&j->steps, w);
    } else if (config_at_fault) {
        dsp_job_stop(j, &err); /* The worker is told along with all the others. */
    } else {
        dsp_conn_close(w->conn, &err);
    }
    return true;
}

/* A shard server that has had a signal may go once all that has been trained is saved. If the job is ending
 * anyway, it stays until the end. */
static bool release_draining_shard(struct dsp_head_job *j)
{
    if (j->shards.draining == 0 || dsp_lifecycle_is_ending(&j->life))
        return false;
    bool trains = j->steps.is_recovered ||
                  (j->life.state == DSP_HEAD_TRAINING && j->steps.ledger.state != DSP_LEDGER_WAITING);
    bool recovers = j->life.state == DSP_HEAD_RECOVERING ||
                    (j->life.state == DSP_HEAD_ROLLBACK_PENDING && j->steps.record.items.count > 0);
    if ((recovers && !dsp_recovering_has_lasted(j)) ||
        (trains && (j->life.stop.code != DSP_OK || !dsp_checkpointer_is_up_to_date(&j->checkpointer))))
        return false;
    struct dsp_shard_slot *slot = j->shards.slots;
    while (!slot->draining)
        slot++;
    dsp_conn_close(slot->conn, &(struct dsp_error){DSP_RELEASED, "it was interrupted"});
    return true;
}

static bool advance_between_steps(struct dsp_head_job *j)
{
    if (!dsp_between_steps_needs_reload(j))
        return dsp_between_steps_advance(j);
    reload_job(j);
    return true;
}

static void advance_final_save(struct dsp_head_job *j)
{
    static const struct dsp_error unsaved = {DSP_ERR_LOST,
                                             "the step was not saved: no worker could give its state"};
    struct dsp_checkpointer *c = &j->checkpointer;
    if (c->error.code == DSP_ERR_LOST && !c->current && j->shards.incarnation &&
        (!updates_on_workers(j) || dsp_handover_source(&j->handover)))
        dsp_ending_save(j); /* It was a worker or a daemon that failed, and not the disk. */
    dsp_checkpointer_advance(c);
    if (c->current || j->changes.writing || j->handover.state != DSP_HANDOVER_IDLE)
        return;
    bool can_recover = dsp_ending_is_unsaved(j) && !j->life.device_error.code;
    if (can_recover &&
        (!dsp_shards_are_ready(&j->shards) || (j->shards.has_replicas && !j->shards.incarnation))) {
        roll_back_from_final_save(j);
    } else if (can_recover && dsp_between_steps_has_lost_state(j)) {
        reload_job(j);
    } else {
        dsp_checkpointer_cancel(c, &unsaved);
        finish_final_save(j);
    }
}

/* A job with replicas that has begun does not wait for ever for a daemon, since another can take its place.
 */
static void await_shards(struct dsp_head_job *j)
{
    struct dsp_shards *s = &j->shards;
    s->does_without = s->has_replicas && j->bootstrap.from &&
                      !dsp_placement_expects_daemon(s, j->setup->config->worker_timeout_s);
    if (!dsp_shards_are_ready(s))
        return;
    enter(j, j->bootstrap.from && !updates_on_workers(j) ? DSP_HEAD_RESTORING : DSP_HEAD_AWAIT_FIRST_WORKER);
    if (j->life.state == DSP_HEAD_RESTORING)
        dsp_bootstrap_restore_shards(&j->bootstrap);
}

bool dsp_job_advance(struct dsp_head_job *j)
{
    enum dsp_head_state before = j->life.state;
    dsp_disk_watch_arm(&j->disk_watch, j->checkpointer.retry_s > 0);
    if (dsp_job_stop_is_pending(j) &&
        (before != DSP_HEAD_TRAINING ||
         (dsp_checkpointer_is_up_to_date(&j->checkpointer) && !j->checkpointer.next))) {
        accept_stop(j);
        return true;
    }
    if (release_draining_shard(j) || (updates_on_workers(j) && carry_out_stop(j, false)))
        return true;
    dsp_handover_advance(&j->handover);
    /* Daemons that are sent away at the end keep their copies, and stay on the list. */
    if (!dsp_lifecycle_has_ended(&j->life) && dsp_replication_advance(&j->replication))
        return true;
    if (before != DSP_HEAD_RECOVERING)
        dsp_room_advance(&j->workers, &j->shards, &j->spec);
    if (!dsp_lifecycle_is_ending(&j->life))
        dsp_nodes_advance(&j->steps.nodes);
    if (before < DSP_HEAD_TRAINING && j->steps.is_recovered)
        dsp_checkpointer_advance(&j->checkpointer);
    switch (before) {
    case DSP_HEAD_AWAIT_SHARDS:
        await_shards(j);
        break;
    case DSP_HEAD_AWAIT_FIRST_WORKER:
        return admit_next_worker(j);
    case DSP_HEAD_LOADING:
        if (dsp_bootstrap_finish(&j->bootstrap))
            enter(j, DSP_HEAD_TRAINING);
        break;
    case DSP_HEAD_TRAINING:
        return dsp_checkpointer_advance(&j->checkpointer) || admit_next_worker(j) ||
               (updates_on_workers(j) && advance_between_steps(j));
    case DSP_HEAD_ROLLBACK_PENDING:
        if (!j->checkpointer.current)
            (j->steps.record.items.count > 0 ? dsp_job_begin_recovery : enter_rolling_back)(j);
        break;
    case DSP_HEAD_RECOVERING:
        return advance_recovery(j);
    case DSP_HEAD_FINAL_SAVE:
        advance_final_save(j);
        break;
    case DSP_HEAD_RELEASING:
        if (TAILQ_EMPTY(&j->workers.list))
            enter(j, DSP_HEAD_LINGERING);
        break;
    case DSP_HEAD_EXITING:
        if (!TAILQ_EMPTY(&j->conns.list))
            turn_away(j, TAILQ_FIRST(&j->conns.list));
        break;
    default: /* The other states end in an event from the disk or the timer. */
        break;
    }
    return j->life.state != before;
}
