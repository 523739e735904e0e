#include "server/head/dispatch.h"

#include "server/head/admission.h"
#include "server/head/guests.h"
#include "server/head/recovering.h"
#include "server/head/room.h"

/* A push arrives in parts: each shard says when it has its slice, and the worker when it has sent its user
 * state. The first worker's initial parameters arrive in the same way, as step 0. */
static void on_push_part(struct dsp_head_job *j, struct dsp_worker_entry *w, struct dsp_stamp stamp)
{
    w->transfer.moved_s = dsp_now_s();
    if (stamp.step > 0)
        dsp_steps_apply_to(
            &j->steps, w, (struct dsp_event){DSP_EVENT_PUSHED, .step = stamp.step, .attempt = stamp.attempt});
    else if (j->life.state == DSP_HEAD_LOADING && j->bootstrap.parts_due > 0)
        j->bootstrap.parts_due--;
}

/* Notices from shards. */

static void close_worker(const struct dsp_head_job *j, struct dsp_worker_entry *w, size_t daemon,
                         const Dsp__Reason *reason)
{
    enum dsp_status code = reason->code == DSP_ERR_LOST ? DSP_ERR_LOST : DSP_ERR_PROTOCOL;
    struct dsp_error *why = DSP_ERROR(code, "%s", reason->text);
    if (j->shards.daemon_count > 1)
        dsp_error_prefix(why, "at %s", dsp_shard_slot_name(&j->shards.slots[daemon]).text);
    dsp_conn_close(w->conn, why);
}

/* The worker is asked to join again, and is not closed here. If it has died, its own connection says so,
 * after the reports that show which samples it was running. */
static void pass_on_link_down(struct dsp_worker_entry *w, const struct dsp_shard_slot *slot,
                              const Dsp__Reason *reason)
{
    w->link_broke = true;
    const struct dsp_error *why =
        DSP_ERROR(DSP_ERR_LOST, "%s lost it: %s", dsp_shard_slot_name(slot).text, reason->text);
    dsp_worker_entry_send(w, DSP_FRAME(LINK_DOWN, link_down, DSP_REASON(why)), 0, 0);
}

/* Returns false for a notice that belongs to an incarnation. */
static bool take_daemon_notice(struct dsp_head_job *j, size_t daemon, const Dsp__Notice *notice,
                               struct dsp_stamp stamp)
{
    struct dsp_parts *parts = dsp_checkpointer_parts(&j->checkpointer);
    switch (notice->what_case) {
    case DSP__NOTICE__WHAT_PONG:
        dsp_watch_on_pong(&j->shards.slots[daemon]);
        if (notice->pong->relay_moved)
            dsp_nodes_on_progress(&j->steps.nodes, &j->shards.slots[daemon]);
        if (notice->pong->fetch_moved)
            dsp_replication_on_progress(&j->replication, daemon);
        if (notice->pong->disk_moved)
            dsp_parts_on_progress(parts, daemon);
        return true;
    case DSP__NOTICE__WHAT_RESERVED:
        dsp_room_on_reserved(&j->workers, stamp);
        return true;
    case DSP__NOTICE__WHAT_SAVED:
        dsp_parts_on_saved(parts, daemon, notice, stamp);
        return true;
    case DSP__NOTICE__WHAT_HOLDINGS:
        dsp_recovery_on_holdings(&j->recovery, daemon, notice->holdings, stamp);
        return true;
    case DSP__NOTICE__WHAT_RECALLED:
        dsp_recovery_on_recalled(&j->recovery, notice->recalled, stamp);
        return true;
    default:
        return false;
    }
}

static void on_answered(struct dsp_head_job *j, Dsp__Notice__WhatCase what)
{
    if (j->life.state == DSP_HEAD_RECOVERING) {
        dsp_recovery_on_answered(&j->recovery, what);
    } else if (what == DSP__NOTICE__WHAT_REDUCED) {
        dsp_steps_on_reduced(&j->steps);
    } else if (what == DSP__NOTICE__WHAT_LAMB_NORMS) {
        dsp_update_on_lamb_norms(&j->spec, &j->shards, j->steps.order);
    } else {
        dsp_steps_on_updated(&j->steps);
        dsp_checkpointer_after_step(&j->checkpointer);
    }
}

static enum dsp_status on_notice(struct dsp_head_job *j, size_t daemon, const Dsp__Notice *notice,
                                 struct dsp_stamp stamp, struct dsp_error *err)
{
    if (take_daemon_notice(j, daemon, notice, stamp) || !j->shards.incarnation ||
        stamp.incarnation != j->shards.incarnation)
        return DSP_OK;
    Dsp__Notice__WhatCase what = notice->what_case;
    size_t shard = dsp_shards_served_by(&j->shards, daemon, notice->copy);
    if (what == DSP__NOTICE__WHAT_ADMITTED && shard != DSP_NOT_A_SHARD)
        dsp_shards_take_address(&j->shards, shard, notice->admitted);
    if (dsp_replication_take_notice(&j->replication, daemon, notice, stamp))
        return DSP_OK;
    struct dsp_worker_entry *w;
    if (dsp_nodes_take_notice(&j->steps.nodes, daemon, notice, stamp, &w)) {
        if (w)
            on_push_part(j, w, stamp);
        return DSP_OK;
    }

    w = dsp_workers_find_credential(&j->workers, stamp.credential);
    bool complete = false;
    if (what == DSP__NOTICE__WHAT_ADMITTED && w && w->state == DSP_ENTRY_ADMITTING)
        dsp_admission_on_admitted(&j->steps, w, shard, notice->admitted);
    else if (what == DSP__NOTICE__WHAT_LOST && w)
        close_worker(j, w, daemon, notice->lost);
    else if (what == DSP__NOTICE__WHAT_LINK_DOWN && w && w->state != DSP_ENTRY_WORKING)
        close_worker(j, w, daemon, notice->link_down);
    else if (what == DSP__NOTICE__WHAT_LINK_DOWN && w)
        pass_on_link_down(w, &j->shards.slots[daemon], notice->link_down);
    else if (what == DSP__NOTICE__WHAT_PUSHED && w)
        on_push_part(j, w, stamp);
    else if (what == DSP__NOTICE__WHAT_PIECE && shard == 0)
        dsp_handover_on_piece(&j->handover, w, notice->piece, stamp);
    else if (what == DSP__NOTICE__WHAT_CHUNK)
        return dsp_transfer_on_chunk(&j->transfers, shard, notice->chunk, stamp, err);
    else
        DSP_TRY(dsp_shards_take_answer(&j->shards, shard, notice, stamp, &complete, err));
    if (complete)
        on_answered(j, what);
    return DSP_OK;
}

/* Frames. */

/* Who may send each kind of frame: a worker in one of its states, a client, or a shard server. */
#define WORKER(state) (1U << DSP_ENTRY_##state)
#define JOINED (WORKER(NEWCOMER) | WORKER(WORKING))
#define ANY_WORKER (WORKER(PREPARING) | WORKER(QUEUED) | WORKER(ADMITTING) | WORKER(PROVING) | JOINED)
#define CLIENT (1U << 8)
#define SHARD (1U << 9)

static const unsigned senders[] = {
    [DSP__FRAME__BODY_REQUEST] = CLIENT | ANY_WORKER,
    [DSP__FRAME__BODY_SHARD_JOIN] = CLIENT,
    [DSP__FRAME__BODY_NOTICE] = SHARD,
    [DSP__FRAME__BODY_DRAIN] = SHARD | JOINED,
    [DSP__FRAME__BODY_JOB_REQUEST] = CLIENT,
    [DSP__FRAME__BODY_ROOM_REQUEST] = WORKER(PREPARING),
    [DSP__FRAME__BODY_JOIN] = WORKER(PREPARING),
    [DSP__FRAME__BODY_FLOW_CONTROL] = ANY_WORKER,
    [DSP__FRAME__BODY_TRANSFER] = WORKER(PROVING) | JOINED,
    [DSP__FRAME__BODY_READY] = WORKER(PROVING),
    [DSP__FRAME__BODY_RELAYS_TAKEN] = JOINED,
    [DSP__FRAME__BODY_LENGTHS] = JOINED,
    [DSP__FRAME__BODY_CLAIM] = WORKER(WORKING),
    [DSP__FRAME__BODY_CANCEL_GUESS] = WORKER(WORKING),
    [DSP__FRAME__BODY_SUSPECTS_BEGUN] = WORKER(WORKING),
    [DSP__FRAME__BODY_REPORT] = WORKER(WORKING),
    [DSP__FRAME__BODY_USER_STATE] = SHARD | JOINED,
    [DSP__FRAME__BODY_PUSH_SENT] = WORKER(WORKING),
    [DSP__FRAME__BODY_PUSH_RETRACTED] = WORKER(WORKING),
    [DSP__FRAME__BODY_NORM] = WORKER(WORKING),
    [DSP__FRAME__BODY_STEP_DONE] = WORKER(WORKING),
    [DSP__FRAME__BODY_LAYOUT_REQUEST] = WORKER(WORKING),
    [DSP__FRAME__BODY_STATE_REQUEST] = WORKER(NEWCOMER),
    [DSP__FRAME__BODY_LOADED] = JOINED,
};

static enum dsp_status check_sender(const struct dsp_conn *c, const Dsp__Frame *frame, struct dsp_error *err)
{
    const struct dsp_worker_entry *w = c->worker;
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    size_t kind = frame->body_case;
    if (w && w->state >= DSP_ENTRY_NEWCOMER &&
        (stamp.incarnation != w->stamp.incarnation || stamp.credential != w->stamp.credential))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a frame with someone else's stamp");
    unsigned sender = w ? 1U << w->state : c->role == DSP_ROLE_SHARD ? SHARD : CLIENT;
    if (kind >= DSP_COUNT_OF(senders) || !(senders[kind] & sender) || c->is_deferred ||
        (kind == DSP__FRAME__BODY_REQUEST && c->request.wait) ||
        (kind == DSP__FRAME__BODY_JOIN && w && w->room_request))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a frame of kind %zu out of turn", kind);
    return DSP_OK;
}

static void on_drain(struct dsp_head_job *j, const struct dsp_conn *c)
{
    struct dsp_shard_slot *slot = c->slot;
    if (c->worker)
        dsp_steps_drain_worker(&j->steps, c->worker);
    if (!slot || slot->join->only_relays)
        return;
    j->shards.draining += !slot->draining;
    slot->draining = true;
    if (j->steps.ledger.state == DSP_LEDGER_RUNNING ||
        (j->steps.is_recovered && j->life.state < DSP_HEAD_TRAINING))
        dsp_checkpointer_request(&j->checkpointer);
}

static enum dsp_status on_frame(struct dsp_dispatch *d, const struct dsp_head_event *e, struct dsp_error *err)
{
    struct dsp_head_job *j = d->admin.job;
    struct dsp_conn *c = e->conn;
    struct dsp_worker_entry *w = c->worker;
    const Dsp__Frame *frame = e->frame;
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    if (c->guest.invitation)
        DSP_TRY(dsp_guest_check_frame(c, frame, err));
    DSP_TRY(check_sender(c, frame, err));
    switch (frame->body_case) {
    case DSP__FRAME__BODY_REQUEST:
        dsp_admin_on_request(&d->admin, &c->request, c, frame->request->text, strlen(frame->request->text));
        if (!w && c->request.wait > DSP_REQUEST_READY)
            dsp_channel_keep_alive(c->channel, DSP_CLIENT_SILENCE_S);
        break;
    case DSP__FRAME__BODY_SHARD_JOIN:
        return dsp_admission_on_shard_join(&j->steps, &j->life, e, err);
    case DSP__FRAME__BODY_NOTICE:
        return c->slot ? on_notice(j, c->slot->join->shard, frame->notice, stamp, err) : DSP_OK;
    case DSP__FRAME__BODY_DRAIN:
        on_drain(j, c);
        break;
    case DSP__FRAME__BODY_JOB_REQUEST:
        if (!dsp_recovering_defers_workers(j))
            return dsp_admission_on_job_request(&j->steps, &j->life, e, err);
        dsp_conn_defer(c, frame);
        break;
    case DSP__FRAME__BODY_ROOM_REQUEST:
        return dsp_room_on_request(&j->workers, w, frame->room_request, err);
    case DSP__FRAME__BODY_JOIN:
        DSP_TRY(dsp_admission_on_join(&j->steps, w, frame->join, err));
        dsp_watch_delays(&d->watch);
        break;
    case DSP__FRAME__BODY_FLOW_CONTROL:
        dsp_steps_on_flow_control(&j->steps, w, frame->flow_control);
        break;
    case DSP__FRAME__BODY_TRANSFER:
        dsp_watch_on_transfer(w, frame->transfer);
        break;
    case DSP__FRAME__BODY_READY:
        if (!dsp_lifecycle_is_ending(&j->life)) /* Otherwise it will be told how the job has ended. */
            dsp_admission_on_ready(&j->steps, w, frame->ready);
        break;
    case DSP__FRAME__BODY_RELAYS_TAKEN:
        dsp_nodes_on_relays_taken(w);
        break;
    case DSP__FRAME__BODY_LENGTHS:
        return dsp_spec_take_lengths(&j->spec, frame->lengths, err);
    case DSP__FRAME__BODY_CLAIM:
        dsp_steps_on_claim(&j->steps, w, frame->claim);
        break;
    case DSP__FRAME__BODY_CANCEL_GUESS:
        dsp_steps_apply_to(&j->steps, w, (struct dsp_event){.kind = DSP_EVENT_GUESS_CANCELLED});
        break;
    case DSP__FRAME__BODY_SUSPECTS_BEGUN:
        dsp_steps_apply_to(&j->steps, w, (struct dsp_event){.kind = DSP_EVENT_SUSPECTS_BEGUN});
        break;
    case DSP__FRAME__BODY_REPORT:
        return dsp_steps_on_report(&j->steps, w, frame->report, err);
    case DSP__FRAME__BODY_USER_STATE:
        if (!w)
            return dsp_recovery_on_item(&j->recovery, frame->user_state, stamp, err);
        w->transfer.moved_s = dsp_now_s();
        return dsp_steps_on_user_state(&j->steps, w, frame->user_state, stamp, err);
    case DSP__FRAME__BODY_PUSH_SENT:
        DSP_TRY(dsp_steps_on_push_sent(w, frame->push_sent, stamp, err));
        on_push_part(j, w, stamp);
        break;
    case DSP__FRAME__BODY_PUSH_RETRACTED:
        dsp_steps_apply_to(
            &j->steps, w,
            (struct dsp_event){DSP_EVENT_PUSH_RETRACTED, .step = stamp.step, .attempt = stamp.attempt});
        break;
    case DSP__FRAME__BODY_STEP_DONE:
        dsp_steps_on_step_done(&j->steps, w, stamp.step, frame->step_done);
        break;
    case DSP__FRAME__BODY_LAYOUT_REQUEST:
        return dsp_followers_on_layout_request(&j->steps.followers, w, j->spec.layout.count, err);
    case DSP__FRAME__BODY_STATE_REQUEST:
        w->load = w->load == DSP_LOAD_NONE ? DSP_LOAD_DUE : w->load;
        break;
    case DSP__FRAME__BODY_LOADED:
        return dsp_handover_on_loaded(&j->handover, w, frame->loaded, err);
    default:
        DSP_ASSERT(frame->body_case == DSP__FRAME__BODY_NORM);
        dsp_steps_apply_to(&j->steps, w,
                           (struct dsp_event){DSP_EVENT_NORM, .step = stamp.step, .attempt = stamp.attempt,
                                              .squared_norm = frame->norm->square});
    }
    return DSP_OK;
}

/* Events. */

static void handle(void *owner, const struct dsp_head_event *e)
{
    struct dsp_dispatch *d = owner;
    struct dsp_admin *admin = &d->admin;
    struct dsp_head_job *j = admin->job;
    struct dsp_error err;
    switch (e->kind) {
    case DSP_HEAD_CONNECTION:
        dsp_conns_accept(&j->conns);
        break;
    case DSP_HEAD_OPENED:
        if (dsp_conn_on_opened(e->conn, &err) != DSP_OK)
            dsp_conn_close(e->conn, &err);
        break;
    case DSP_HEAD_FRAME:
        if (on_frame(d, e, &err) != DSP_OK)
            dsp_conn_close(e->conn, &err);
        break;
    case DSP_HEAD_CLOSED:
        dsp_watch_on_closed(&d->watch, e->conn);
        dsp_job_on_closed(j, e->conn);
        break;
    case DSP_HEAD_REQUEST:
        dsp_admin_on_request(admin, e->request, NULL, e->text, e->number);
        break;
    case DSP_HEAD_NOTICE:
        if (on_notice(j, 0, e->notice, e->stamp, &err) != DSP_OK)
            dsp_panic(__FILE__, __LINE__, err.text);
        break;
    case DSP_HEAD_SHARD_FAILED:
        dsp_job_on_shard_failed(j, e->error);
        break;
    case DSP_HEAD_SIGNAL:
        dsp_job_on_signal(j, (int)e->number);
        break;
    case DSP_HEAD_TICK:
        dsp_steps_on_tick(&j->steps);
        break;
    case DSP_HEAD_WATCH:
        dsp_watch_on_tick(&d->watch);
        break;
    case DSP_HEAD_TIMEOUT:
        dsp_job_on_timeout(j);
        break;
    case DSP_HEAD_LEDGER_STARTED:
        dsp_job_on_ledger_started(j);
        break;
    case DSP_HEAD_LEDGER_ENDED:
        dsp_job_on_ledger_ended(j);
        break;
    case DSP_HEAD_CHECKPOINT_SAVED:
        if (e->error->code != DSP_OK) {
            dsp_admin_fail(admin, DSP_REQUEST_CHECKPOINT, e->number, e->error);
            dsp_job_on_checkpoint_failed(j, e->number, e->error);
        }
        dsp_admin_answer(admin); /* The job may be about to remove that checkpoint, or to roll back. */
        break;
    case DSP_HEAD_CHECKPOINT_FOUND:
        dsp_job_on_checkpoint_found(j, e->error);
        break;
    case DSP_HEAD_CHECKPOINT_RESTORED:
        dsp_job_on_checkpoint_restored(j, e->error);
        break;
    case DSP_HEAD_CHANGES_WRITTEN:
        if (e->error->code != DSP_OK)
            dsp_admin_fail(admin, DSP_REQUEST_CHANGES, UINT64_MAX, e->error);
        break;
    case DSP_HEAD_INVITATIONS_WRITTEN:
        if (e->error->code != DSP_OK)
            dsp_admin_fail(admin, DSP_REQUEST_INVITATIONS, e->number, e->error);
        break;
    case DSP_HEAD_MODEL_EXPORTED:
        dsp_job_on_model_exported(j, e->error);
        break;
    case DSP_HEAD_STATUS_WRITTEN:
        dsp_job_on_status_written(j, e->error);
        dsp_admin_answer(admin);
        if (dsp_lifecycle_has_ended(&j->life))
            dsp_job_release_workers(j);
        break;
    case DSP_HEAD_DISK_TICK:
        dsp_job_on_disk_tick(j);
        break;
    case DSP_HEAD_STOP_REFUSED:
        dsp_admin_fail(admin, DSP_REQUEST_SAVED_END, 0, e->error);
        break;
    case DSP_HEAD_WAKE:
        break;
    }
}

static bool advance(void *owner)
{
    struct dsp_admin *admin = &((struct dsp_dispatch *)owner)->admin;
    if (dsp_job_advance(admin->job))
        return true;
    if (!dsp_recovering_defers_workers(admin->job))
        dsp_conns_resume(&admin->job->conns);
    dsp_admin_answer(admin);
    return false;
}

struct dsp_events dsp_dispatcher(struct dsp_dispatch *d)
{
    return (struct dsp_events){handle, advance, .owner = d};
}
