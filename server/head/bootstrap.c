#include "server/head/bootstrap.h"

#include "common/log.h"
#include "common/text.h"
#include "server/checkpoint/directory.h"
#include "server/head/snapshot.h"
#include "server/head/whole_batches.h"

static void open_ledger(struct dsp_bootstrap *b)
{
    dsp_change_log_apply_quotas(b->steps->changes, &b->steps->spec->config);
    dsp_steps_open_ledger(b->steps);
    if (b->from)
        dsp_ledger_resume(&b->steps->ledger, &b->from->position, b->validated, b->returning);
}

static void init_shards(const struct dsp_steps *s)
{
    Dsp__Init init = {DSP_MESSAGE(init),
                      .total = s->spec->layout.count,
                      .moments = s->spec->shape.moments,
                      .norm_block = s->spec->layout.norm_block,
                      .averaged = s->spec->shape.averaged,
                      .broadcast_type = s->spec->config.broadcast_type};
    dsp_shards_init_model(s->shards, &s->spec->layout, init, s->ledger.committed);
}

/* From a checkpoint. */

static void search(void *bootstrap)
{
    struct dsp_bootstrap *b = bootstrap;
    b->error.code = dsp_checkpoint_dir_find(b->steps->spec->setup->dir->checkpoints,
                                            b->checkpointer->transfers->disk, &b->found, &b->error);
    if (b->error.code == DSP_OK)
        b->validated =
            dsp_logs_rewind(b->steps->log.logs, b->found.position.step, b->found.spec->data->n_sets);
}

static void on_searched(void *bootstrap)
{
    struct dsp_bootstrap *b = bootstrap;
    b->from = b->error.code == DSP_OK ? &b->found : NULL;
    dsp_events_deliver(b->steps->events,
                       (struct dsp_head_event){DSP_HEAD_CHECKPOINT_FOUND, .error = &b->error});
}

void dsp_bootstrap_find_checkpoint(struct dsp_bootstrap *b)
{
    b->from = NULL;
    dsp_checkpoint_free(&b->found);
    dsp_work_queue_submit(b->checkpointer->transfers->disk, search, on_searched, b);
}

enum dsp_status dsp_bootstrap_restore_head(struct dsp_bootstrap *b, struct dsp_error *err)
{
    const struct dsp_checkpoint *from = b->from;
    DSP_TRY(dsp_snapshot_restore(b->steps, from, err));
    dsp_checkpointer_reset(b->checkpointer, from ? from->position.step : DSP_NO_VERSION);
    b->steps->quorum = from ? 1 : b->steps->spec->setup->quorum;
    if (!from)
        return DSP_OK;
    b->returning = DSP_MAX(b->returning, from->position.streams);
    open_ledger(b);
    dsp_log("resuming after step %" PRIu64, from->position.step);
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
    char *path = dsp_checkpoint_dir_vectors_path(spec->setup->dir->checkpoints, b->from->position.step);
    init_shards(b->steps);
    dsp_transfer_start(b->checkpointer->transfers,
                       &(struct dsp_transfer_request){vectors, dsp_ranges_of_store(spec->shape, vectors),
                                                      path, NULL, on_restored, b->steps->events});
}

/* From the first worker. */

enum dsp_status dsp_bootstrap_begin(struct dsp_bootstrap *b, struct dsp_worker_entry *w,
                                    bool *config_at_fault, struct dsp_error *err)
{
    struct dsp_spec *spec = b->steps->spec;
    DSP_ASSERT(!b->worker);
    if (!b->from)
        DSP_TRY(dsp_spec_build(spec, w->join, config_at_fault, err));
    else if (dsp_spec_match(spec, w->join, err) != DSP_OK)
        return dsp_wrap(err, "resuming from the checkpoint of step %" PRIu64, b->from->position.step);
    dsp_spec_adopt_export_plan(spec, w->join->manifest, &b->steps->workers->user_states);
    spec->lengths_in = spec->epoch_tokens = 0;
    open_ledger(b);
    if (!b->from)
        init_shards(b->steps);
    b->worker = w;
    b->parts_due = b->from ? 0 : b->steps->ledger.setup.push_parts;
    w->sends_lengths = true;
    w->sends_parameters = !b->from;
    return DSP_OK;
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
}

bool dsp_bootstrap_finish(struct dsp_bootstrap *b)
{
    struct dsp_steps *s = b->steps;
    if (b->worker->state != DSP_ENTRY_WORKING || b->parts_due > 0 ||
        s->spec->lengths_in < s->spec->length_count)
        return false;
    struct dsp_error err;
    if (dsp_whole_batches_begin(s->spec, b->worker->join, s->ledger.committed + 1, &err) != DSP_OK) {
        dsp_conn_close(b->worker->conn, &err);
        return false;
    }
    log_spec(s->spec, s->ledger.committed + 1);
    dsp_step_log_begin_tensorboard(&s->log, s->spec);
    dsp_user_states_move(&s->workers->user_states, &b->worker->pushed, NULL);
    b->worker = NULL;
    b->returning = 0;
    dsp_steps_apply(s, (struct dsp_event){.kind = DSP_EVENT_LOADED});
    return true;
}

void dsp_bootstrap_abandon(struct dsp_bootstrap *b)
{
    b->worker = NULL;
    dsp_steps_drop_ledger(b->steps);
    if (!b->from)
        dsp_snapshot_restore(b->steps, NULL, NULL);
}
