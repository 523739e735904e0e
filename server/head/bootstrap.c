#include "server/head/bootstrap.h"

#include "common/log.h"
#include "common/text.h"
#include "proto/data.h"
#include "server/checkpoint/directory.h"
#include "server/head/decision.h"
#include "server/head/placement.h"
#include "server/head/snapshot.h"
#include "server/head/whole_batches.h"

static void open_ledger(struct dsp_bootstrap *b, const struct dsp_checkpoint *at)
{
    dsp_change_log_apply_quotas(b->steps->changes, &b->steps->spec->config);
    dsp_steps_open_ledger(b->steps);
    if (at)
        dsp_ledger_resume(&b->steps->ledger, &at->position, b->validated, b->returning);
}

Dsp__Init dsp_bootstrap_describe_model(const struct dsp_steps *s)
{
    Dsp__Init init = dsp_shards_describe_model(s->shards, &s->spec->layout, s->spec->shape);
    init.push_type = s->spec->config.push_type;
    init.broadcast_type = s->spec->config.broadcast_type;
    return init;
}

static void init_shards(const struct dsp_steps *s)
{
    dsp_placement_begin_model(s->shards, dsp_bootstrap_describe_model(s), s->ledger.committed);
}

/* From a checkpoint. */

void dsp_bootstrap_remember(struct dsp_bootstrap *b)
{
    const struct dsp_ledger *l = &b->steps->ledger;
    bool has_position = b->steps->spec->config.update_on_workers && dsp_ledger_is_loaded(l) && !l->applying;
    b->reloads++;
    b->reached_step = dsp_steps_confirmed(b->steps);
    b->survivors.expected = (uint32_t)dsp_ledger_key_holders(l);
    b->returning = DSP_MAX(b->returning, b->survivors.expected);
    dsp_message_free(b->survivors.last);
    b->survivors.last = has_position ? dsp_followers_position(&b->steps->followers, SIZE_MAX) : NULL;
}

/* With the update on the workers, it is the first worker that decides where they end. */
void dsp_bootstrap_rewind_logs(struct dsp_bootstrap *b, const struct dsp_checkpoint *to)
{
    struct dsp_logs *logs = b->steps->log.logs;
    if (to->spec->manifest->update_on_workers || b->keeps_logs)
        dsp_record_file_rewind(&logs->steps, DSP_MAX_STEPS);
    else
        b->validated = dsp_logs_rewind(logs, to->position.step, to->spec->data->n_sets);
    b->survivors.logged_step = dsp_logs_last_kept(&logs->steps, "step");
    b->survivors.resumed_at_ms = dsp_logs_last_kept(&logs->steps, "resumed_at_ms");
}

static void search(void *bootstrap)
{
    struct dsp_bootstrap *b = bootstrap;
    const char *root = b->steps->spec->setup->dir->checkpoints;
    b->error.code =
        b->checked ? DSP_OK
                   : dsp_checkpoint_dir_find(root, b->checkpointer->transfers->disk, &b->found, &b->error);
    if (b->error.code == DSP_OK)
        dsp_bootstrap_rewind_logs(b, b->checked ? b->checked : &b->found);
}

static void on_searched(void *bootstrap)
{
    struct dsp_bootstrap *b = bootstrap;
    b->from = b->checked ? b->checked : b->error.code == DSP_OK ? &b->found : NULL;
    b->checked = NULL;
    dsp_events_deliver(b->steps->events,
                       (struct dsp_head_event){DSP_HEAD_CHECKPOINT_FOUND, .error = &b->error});
}

void dsp_bootstrap_find_checkpoint(struct dsp_bootstrap *b)
{
    b->from = NULL;
    dsp_checkpoint_free(&b->found);
    dsp_work_queue_submit(b->checkpointer->transfers->disk, search, on_searched, b);
}

static enum dsp_status restore_head(struct dsp_bootstrap *b, struct dsp_error *err)
{
    const struct dsp_checkpoint *from = b->from;
    DSP_TRY(dsp_snapshot_restore(b->steps, from, err));
    b->steps->quorum = from ? 1 : b->steps->spec->setup->quorum;
    if (!from)
        return DSP_OK;
    b->returning = DSP_MAX(b->returning, from->position.streams);
    open_ledger(b, from);
    b->survivors.since_s = dsp_now_s();
    return DSP_OK;
}

enum dsp_status dsp_bootstrap_recover(struct dsp_bootstrap *b, struct dsp_checkpoint *state, bool validated,
                                      struct dsp_error *err)
{
    dsp_checkpoint_free(&b->found);
    b->found = *state;
    *state = (struct dsp_checkpoint){0};
    b->from = &b->found;
    b->validated = validated;
    b->survivors.logged_step = b->from->position.step;
    dsp_main_role_undo_records(&b->steps->main_role);
    DSP_TRY(restore_head(b, err));
    b->steps->is_recovered = true;
    return DSP_OK;
}

enum dsp_status dsp_bootstrap_restore_head(struct dsp_bootstrap *b, struct dsp_error *err)
{
    const struct dsp_checkpoint *from = b->from;
    DSP_TRY(restore_head(b, err));
    dsp_checkpointer_reset(b->checkpointer, from ? from->position.step : DSP_NO_VERSION);
    if (!from || from->spec->manifest->update_on_workers || b->keeps_logs)
        return DSP_OK;
    uint64_t step = from->position.step, lost = DSP_MAX(b->reached_step, step) - step;
    dsp_log("resuming after step %" PRIu64, step);
    if (lost > 0)
        dsp_warn("going back to the checkpoint has cost %" PRIu64 " step%s: the job had got to step %" PRIu64,
                 lost, lost == 1 ? "" : "s", b->reached_step);
    b->steps_lost += lost;
    b->reached_step = step;
    if (from->spec->data->stream && !dsp_workers_have_own_state(b->steps->workers))
        dsp_warn("streams cannot be rewound unless they save their state, so whatever they gave after that "
                 "step is lost");
    return DSP_OK;
}

static void on_restored(void *events, const struct dsp_error *error)
{
    dsp_events_deliver(events, (struct dsp_head_event){DSP_HEAD_CHECKPOINT_RESTORED, .error = error});
}

void dsp_bootstrap_restore_shards(struct dsp_bootstrap *b)
{
    const struct dsp_spec *spec = b->steps->spec;
    struct dsp_range vectors[DSP_VECTOR_COUNT];
    char *path = dsp_checkpoint_dir_path(spec->setup->dir->checkpoints, b->from->position.step);
    init_shards(b->steps);
    dsp_transfer_start(b->checkpointer->transfers,
                       &(struct dsp_transfer_request){vectors, dsp_ranges_of_store(spec->shape, vectors),
                                                      path, NULL, on_restored, b->steps->events});
}

/* From the first worker. */

struct dsp_worker_entry *dsp_bootstrap_choose_survivor(const struct dsp_bootstrap *b, double *until_s)
{
    const struct dsp_config *config = &b->steps->spec->config;
    *until_s = 0;
    if (!b->from || !config->update_on_workers)
        return NULL;
    return dsp_survivors_choose(&b->survivors, b->steps->workers, b->from->position.step,
                                config->worker_timeout_s, until_s);
}

static const Dsp__Position *adopted_position(const struct dsp_bootstrap *b, const struct dsp_worker_entry *w)
{
    return b->from ? dsp_survivors_position(&b->survivors, w, b->from->position.step) : NULL;
}

static void adopt_position(struct dsp_steps *s, const Dsp__Position *p, const struct dsp_checkpoint *at,
                           uint64_t checkpoint)
{
    /* The main worker's blobs may have been too large for the position, and the checkpoint have older ones.
     */
    bool has_checkpoints_blobs = p->n_blobs == 0 && p->step == checkpoint && at->unacked;
    json_auto_t *unacked = has_checkpoints_blobs ? json_incref(at->unacked) : json_loads(p->unacked, 0, NULL);
    dsp_step_log_reset(&s->log, at);
    for (size_t i = 0; i < p->n_blobs; i++)
        dsp_user_states_put(&s->workers->user_states, p->blobs[i]);
    dsp_main_role_undo_records(&s->main_role);
    dsp_main_role_set_epoch(&s->main_role, at->position.epoch);
    dsp_main_role_resume(&s->main_role, p->step, unacked, NULL);
}

static enum dsp_status begin_new_job(struct dsp_bootstrap *b, const struct dsp_worker_entry *w,
                                     bool *config_at_fault, struct dsp_error *err)
{
    DSP_TRY(dsp_spec_build(b->steps->spec, w->join, config_at_fault, err));
    open_ledger(b, NULL);
    return DSP_OK;
}

static enum dsp_status begin_resumed_job(struct dsp_bootstrap *b, const struct dsp_worker_entry *w,
                                         struct dsp_error *err)
{
    struct dsp_steps *s = b->steps;
    const Dsp__Position *adopted = adopted_position(b, w);
    struct dsp_checkpoint at = *b->from;
    DSP_TRY(dsp_spec_match(s->spec, w->join, err));
    if (adopted && dsp_checkpoint_decode_position(&at, adopted, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the worker's position does not fit the job");
    if (!dsp_worker_entry_is_guest(w))
        DSP_TRY(dsp_spec_renew(s->spec, w->join, err));
    b->returning = DSP_MAX(b->returning, at.position.streams);
    open_ledger(b, &at);
    if (!adopted)
        return DSP_OK;
    adopt_position(s, adopted, &at, b->from->position.step);
    dsp_survivors_expect(s->workers, w);
    return DSP_OK;
}

enum dsp_status dsp_bootstrap_begin(struct dsp_bootstrap *b, struct dsp_worker_entry *w,
                                    bool *config_at_fault, struct dsp_error *err)
{
    struct dsp_steps *s = b->steps;
    DSP_ASSERT(!b->worker);
    if (!b->from)
        DSP_TRY(begin_new_job(b, w, config_at_fault, err));
    else if (begin_resumed_job(b, w, err) != DSP_OK)
        return dsp_wrap(
            err, "resuming from the checkpoint of step %" PRIu64 " (a new job needs another --job-dir)",
            b->from->position.step);
    if (!dsp_worker_entry_is_guest(w))
        dsp_spec_adopt_export_plan(s->spec, w->join->manifest, &s->workers->user_states);
    bool on_workers = s->spec->config.update_on_workers;
    s->spec->lengths_in = s->spec->epoch_tokens = 0;
    if (!b->from || on_workers)
        init_shards(s);
    const Dsp__Position *adopted = adopted_position(b, w);
    s->followers.origin = adopted ? adopted->origin : s->shards->incarnation;
    s->followers.resumed_at_ms =
        b->from && on_workers ? dsp_survivors_resumed_at_ms(&b->survivors, s->workers, adopted) : 0;
    s->followers.adopted_step = adopted ? adopted->step : 0;
    b->worker = w;
    b->parts_due = b->from ? 0 : on_workers ? 1 : s->ledger.setup.push_parts;
    w->sends_lengths = true;
    w->sends_parameters = !b->from;
    return DSP_OK;
}

/* A head that was killed may not have written the lines of its last steps, which its workers have kept. */
static void continue_logs(struct dsp_bootstrap *b)
{
    struct dsp_step_log *log = &b->steps->log;
    bool adopted = adopted_position(b, b->worker);
    json_t *records = dsp_checkpoint_decode_records(b->worker->join, b->from->position.step, log->step),
           *record;
    size_t i;
    json_array_foreach(records, i, record) {
        const json_t *loss = json_object_get(record, "loss");
        uint64_t step = (uint64_t)json_integer_value(json_object_get(record, "step"));
        if (json_is_number(loss))
            dsp_curve_add(&log->losses, step, step, json_number_value(loss));
    }
    uint64_t every = (uint64_t)b->steps->spec->config.eval_every;
    uint64_t scored_step = every > 0 && log->step > 0 ? (log->step - 1) / every * every : 0;
    dsp_logs_continue(log->logs, log->step, scored_step >= b->from->position.step ? scored_step : 0, records);
    b->steps_lost += DSP_MAX(b->survivors.logged_step, log->step) - log->step;
    if (b->survivors.logged_step > log->step)
        dsp_warn("resuming after step %" PRIu64 ": the job had got to step %" PRIu64
                 ", but no worker has that state",
                 log->step, b->survivors.logged_step);
    else if (adopted)
        dsp_log("going on after step %" PRIu64 ", whose training state worker %s has", log->step,
                b->worker->name);
    else
        dsp_log("resuming after step %" PRIu64, log->step);
}

static void log_spec(const struct dsp_spec *spec, uint64_t step)
{
    const struct dsp_layout *layout = &spec->layout;
    char data[48] = "a stream on each worker";
    if (!spec->data->stream)
        snprintf(data, sizeof data, "%" PRIu64 " samples", spec->data->sample_count);
    dsp_log("the job has %s parameters in %zu tensor%s, and %s; a step is %" PRId64 " %s%s",
            dsp_text_count((double)layout->parameter_count).text, layout->tensor_count,
            layout->tensor_count == 1 ? "" : "s", data, dsp_config_quota(&spec->config, step),
            dsp_boundary_names[spec->config.boundary],
            spec->config.boundary == DSP_BOUNDARY_MICRO_STEPS ? " of each worker" : "");
    if (spec->config.local.steps > 0)
        dsp_log("each worker takes %" PRId64
                " local steps between updates, whose changes travel as %s values; "
                "so the result is not exactly that of one process",
                spec->config.local.steps, dsp_dtype_name(spec->config.push_type));
}

static enum dsp_status check_lengths(const struct dsp_spec *spec, const struct dsp_worker_entry *w,
                                     struct dsp_error *err)
{
    if (dsp_worker_entry_is_guest(w) && dsp_data_hash_lengths(spec->lengths, spec->data->sample_count,
                                                              spec->length_count) != spec->data->lengths_hash)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the lengths that it sent are not those of the job's samples");
    return DSP_OK;
}

bool dsp_bootstrap_finish(struct dsp_bootstrap *b)
{
    struct dsp_steps *s = b->steps;
    if (b->worker->state < DSP_ENTRY_NEWCOMER || b->parts_due > 0 ||
        s->spec->lengths_in < s->spec->length_count)
        return false;
    struct dsp_error err;
    if (check_lengths(s->spec, b->worker, &err) != DSP_OK ||
        dsp_whole_batches_begin(s->spec, b->worker->join, s->ledger.committed + 1, &err) != DSP_OK) {
        dsp_conn_close(b->worker->conn, &err);
        return false;
    }
    if (b->from && s->spec->config.update_on_workers)
        continue_logs(b);
    dsp_message_free(b->survivors.last);
    b->survivors.last = NULL;
    log_spec(s->spec, s->ledger.committed + 1);
    dsp_step_log_begin_tensorboard(&s->log, s->spec);
    dsp_user_states_move(&s->workers->user_states, &b->worker->pushed, NULL);
    if (dsp_decision_is_recorded(s)) {
        DSP_SCOPED(dsp_checkpoint_free) struct dsp_checkpoint job = dsp_snapshot_take(s);
        dsp_commit_record_stage_job(&s->record, &job);
    }
    b->worker = NULL;
    b->returning = 0;
    dsp_steps_apply(s, (struct dsp_event){.kind = DSP_EVENT_LOADED});
    return true;
}

void dsp_bootstrap_abandon(struct dsp_bootstrap *b)
{
    b->worker = NULL;
    dsp_steps_drop_ledger(b->steps);
    if (!b->from) {
        dsp_snapshot_restore(b->steps, NULL, NULL);
    } else if (b->steps->is_recovered) { /* A checkpoint may need the position. */
        open_ledger(b, b->from);
    } else if (b->steps->spec->config.update_on_workers) { /* It may have brought a position. */
        dsp_main_role_undo_records(&b->steps->main_role);
        enum dsp_status status = dsp_bootstrap_restore_head(b, &(struct dsp_error){0});
        DSP_ASSERT(status == DSP_OK);
    }
}
