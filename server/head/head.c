/* The head's process. It puts the job's modules together, and runs the event loop with its signals, its
 * control socket and its reports to systemd. */
#include "server/head/head.h"

#include "common/bounds.h"
#include "common/log.h"
#include "server/exit.h"
#include "server/head/dispatch.h"
#include "server/io/control_socket.h"
#include "server/monitor/watchdog.h"
#include "server/signals.h"

static void on_disk_tick(void *events)
{
    dsp_events_deliver(events, (struct dsp_head_event){.kind = DSP_HEAD_DISK_TICK});
}

/* Close the job whatever this returns. It must stay at its address until the loop has run after that. */
static enum dsp_status open_job(struct dsp_head_job *j, const struct dsp_head_setup *setup, uv_loop_t *loop,
                                struct dsp_events events, struct dsp_error *err)
{
    *j = (struct dsp_head_job){
        .setup = setup,
        .address = setup->listen,
        .events = events,
        .disk_watch = {setup->dir->path, setup->config->worker_timeout_s, on_disk_tick, .owner = &j->events},
        .invitations = {setup->dir, .events = &j->events},
        .agreed = {setup->dir, .events = &j->events},
        .conns = {&j->events, &setup->dir->key, &j->invitations,
                  .list = TAILQ_HEAD_INITIALIZER(j->conns.list)},
        .spec.setup = setup,
        .shards.events = &j->events,
        .workers = {TAILQ_HEAD_INITIALIZER(j->workers.list),
                    .by_number = dsp_alloc(DSP_MAX_WORKERS, sizeof(struct dsp_worker_entry *))},
        .changes = {&j->events, &j->disk_watch,
                    .file = {dsp_job_dir_file(setup->dir, DSP_CHANGES_FILE), .fd = -1}},
        .transfers.shards = &j->shards,
        .steps = {&j->events, &j->spec, &j->shards, &j->workers, &j->changes, .record.shards = &j->shards,
                  .main_role.workers = &j->workers, .log.logs = &j->logs,
                  .nodes = {&j->shards, &j->workers, .timeout_s = setup->config->worker_timeout_s},
                  .drift = {&j->workers, .ledger = &j->steps.ledger},
                  .followers = {&j->workers, &j->steps.ledger, &j->steps.log,
                                .main_role = &j->steps.main_role}},
        .handover.steps = &j->steps,
        .checkpointer = {&j->steps, &j->transfers, &j->handover, &j->disk_watch, .last_try_s = dsp_now_s()},
        .bootstrap = {&j->steps, &j->checkpointer, .from = setup->resume},
        .replication = {&j->steps, {setup->dir, &j->events, .watch = &j->disk_watch}, .hurries = true},
        .recovery = {&j->replication, .bootstrap = &j->bootstrap},
        .status = {&j->life, &j->steps, &j->checkpointer, .recovery = &j->recovery,
                   .invitations = &j->invitations},
    };
    uv_timer_init(loop, &j->timeout);
    uv_timer_init(loop, &j->steps.tick);
    uv_timer_init(loop, &j->replication.timer);
    uv_timer_init(loop, &j->disk_watch.timer);
    uv_tcp_init(loop, &j->conns.listener);
    DSP_TRY(dsp_logs_open(&j->logs, setup->dir, err));
    DSP_TRY(dsp_work_queue_open(loop, &j->disk, err));
    j->logs.disk = j->transfers.disk = j->handover.disk = j->agreed.disk = j->disk;
    DSP_TRY(
        dsp_work_queue_open(loop, &j->changes.disk, err)); /* A reply must not wait behind a checkpoint. */
    j->logs.watch = &j->disk_watch;
    j->disk_watch.queues[0].queue = j->disk;
    j->disk_watch.queues[1].queue = j->replication.in_sync.disk = j->invitations.disk = j->changes.disk;
    DSP_TRY(dsp_invitations_read(&j->invitations, err));
    dsp_invitations_keep_port(&j->invitations, &j->address);
    if (dsp_address_port(&j->address)) /* Peers may have been trying it since before we listened. */
        j->linger_until_s = dsp_now_s() + DSP_LINGER_S;
    DSP_TRY(dsp_conns_listen(&j->conns, &j->address, err));
    j->invitations.port = dsp_address_port(&j->address);
    bool has_replicas = setup->config->replicas > 1; /* Its daemon may then save another's shard. */
    DSP_TRY(
        dsp_shards_open(&j->shards, setup->shards, (size_t)setup->config->replicas,
                        (struct dsp_daemon_setup){loop, setup->device, has_replicas ? setup->dir->root : NULL,
                                                  j->address, .machine = setup->machine},
                        err));

    const struct dsp_checkpoint *from = setup->resume;
    j->bootstrap.keeps_logs = from && j->shards.has_replicas;
    DSP_TRY(dsp_bootstrap_restore_head(&j->bootstrap, err));
    DSP_TRY(dsp_change_log_read(&j->changes, from ? j->spec.manifest->n_groups : 0, err));
    if (from) {
        dsp_change_log_apply_quotas(&j->changes, &j->spec.config);
        dsp_bootstrap_rewind_logs(&j->bootstrap, from);
        dsp_job_dir_keep_later_model(setup->dir, from->position.step);
        j->bootstrap.reached_step = DSP_MAX(j->bootstrap.survivors.logged_step, from->position.step);
    }
    DSP_TRY(dsp_replication_start(&j->replication, err));
    if (j->bootstrap.keeps_logs)
        dsp_job_begin_recovery(j);
    j->bootstrap.keeps_logs = false;
    return DSP_OK;
}

static void close_job(struct dsp_head_job *j)
{
    DSP_ASSERT(TAILQ_EMPTY(&j->conns.list) && !j->checkpointer.current && !j->checkpointer.next);
    if (j->disk)
        dsp_work_queue_close(j->disk);
    if (j->changes.disk)
        dsp_work_queue_close(j->changes.disk);
    dsp_logs_close(&j->logs);
    dsp_nodes_free(&j->steps.nodes);
    if (j->recovery.state != DSP_RECOVERY_IDLE)
        dsp_recovery_end(&j->recovery);
    dsp_in_sync_close(&j->replication.in_sync);
    dsp_commit_record_clear(&j->steps.record);
    dsp_shards_close(&j->shards);
    dsp_steps_drop_ledger(&j->steps);
    dsp_rates_restore(&j->steps.rates, NULL, NULL);
    dsp_step_log_reset(&j->steps.log, NULL);
    json_decref(j->steps.main_role.unacked);
    json_decref(j->steps.main_role.rates_before);
    json_decref(j->status.final_workers);
    dsp_checkpoint_free(&j->bootstrap.found);
    dsp_message_free(j->bootstrap.survivors.last);
    dsp_user_states_clear(&j->steps.followers.saved_states);
    dsp_change_log_close(&j->changes);
    dsp_user_states_clear(&j->workers.user_states);
    dsp_faults_free(&j->workers.faults);
    dsp_spec_clear(&j->spec);
    free(j->workers.by_number);
    free(j->invitations.items);
    json_decref(j->agreed.values);
    free(j->endpoint);
    free(j->events.queue);
    uv_close((uv_handle_t *)&j->disk_watch.timer, NULL);
    uv_close((uv_handle_t *)&j->timeout, NULL);
    uv_close((uv_handle_t *)&j->steps.tick, NULL);
    uv_close((uv_handle_t *)&j->replication.timer, NULL);
    uv_close((uv_handle_t *)&j->conns.listener, NULL);
}

static void on_signal(uv_signal_t *handle, int number)
{
    dsp_events_deliver(handle->data, (struct dsp_head_event){DSP_HEAD_SIGNAL, .number = (uint64_t)number});
}

static void on_request(void *events, struct dsp_request *r, const char *text, size_t size)
{
    dsp_events_deliver(events,
                       (struct dsp_head_event){DSP_HEAD_REQUEST, .request = r, .text = text, .number = size});
}

static enum dsp_status serve(struct dsp_head_job *j, uv_loop_t *loop, struct dsp_error *err)
{
    j->endpoint = dsp_address_for_others(&j->address);
    DSP_TRY(dsp_job_dir_advertise(j->setup->dir, j->endpoint, err));
    dsp_log("listening on %s; the first step waits for %u worker%s", dsp_address_text(&j->address).text,
            j->steps.quorum, j->steps.quorum == 1 ? "" : "s");
    if (!dsp_address_is_loopback(&j->address))
        dsp_log("to let a machine join from anywhere: dsctl --job-dir %s invite NAME", j->setup->dir->path);
    struct dsp_watchdog *watchdog = dsp_watchdog_open(loop, dsp_status_line, &j->status);
    dsp_events_deliver(&j->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
    uv_run(loop, UV_RUN_DEFAULT);
    dsp_watchdog_close(watchdog);
    *err = j->life.outcome;
    return err->code;
}

enum dsp_status dsp_head_run(const struct dsp_head_setup *setup, struct dsp_error *err)
{
    uv_loop_t loop;
    DSP_TRY(dsp_loop_open(&loop, err));
    struct dsp_head_job job;
    struct dsp_dispatch dispatch = {.admin.job = &job, .watch.job = &job};
    uv_timer_init(&loop, &dispatch.watch.timer);
    uv_timer_init(&loop, &dispatch.watch.delay_timer);
    struct dsp_control *control = NULL;
    enum dsp_status status = open_job(&job, setup, &loop, dsp_dispatcher(&dispatch), err);
    if (status == DSP_OK)
        status = dsp_control_open(&loop, setup->control_path, setup->dir->has_taken_over, on_request,
                                  &job.events, &control, err);
    uv_signal_t signals[2];
    dsp_signals_watch(signals, &loop, on_signal, &job.events);
    if (status == DSP_OK) {
        dsp_watch_start(&dispatch.watch);
        status = serve(&job, &loop, err);
    }

    uv_close((uv_handle_t *)&dispatch.watch.timer, NULL);
    uv_close((uv_handle_t *)&dispatch.watch.delay_timer, NULL);
    for (size_t i = 0; i < DSP_COUNT_OF(signals); i++)
        uv_close((uv_handle_t *)&signals[i], NULL);
    if (control)
        dsp_control_close(control);
    if (job.shards.own && dsp_daemon_is_stuck(job.shards.own))
        dsp_daemon_exit_at_once(status, err);
    close_job(&job);
    dsp_loop_close(&loop);
    dsp_gateway_close(job.conns.gateway);
    return status;
}
