#include "server/head/checkpointer.h"

#include "common/fsm.h"
#include "common/log.h"
#include "server/checkpoint/directory.h"
#include "server/head/snapshot.h"
#include "server/ledger/advance.h"

enum state {
    AWAIT_MAIN, /* The main worker may still change the rate or its user state at this step. */
    QUEUED,     /* The step is still being applied, or an earlier checkpoint is being written. */
    DRAFTING,   /* The draft's directory and file are being made. */
    COPYING,    /* The shards' vectors are being written to it. */
    SYNCING,    /* It is being synced, checksummed and renamed; or after a failure, removed. */
};

static const struct dsp_fsm_state states[] = {
    [AWAIT_MAIN] = {"awaiting the main worker", DSP_TO(QUEUED)},
    [QUEUED] = {"queued", DSP_TO(DRAFTING)},
    [DRAFTING] = {"drafting", DSP_TO(COPYING) | DSP_TO(SYNCING)},
    [COPYING] = {"copying", DSP_TO(SYNCING)},
    [SYNCING] = {"syncing", 0},
};

/* One checkpoint, from when it is wanted until it is on disk. */
struct dsp_save {
    struct dsp_checkpointer *owner;
    enum state state;
    const char *root;
    size_t keep;
    struct dsp_checkpoint checkpoint;
    struct dsp_range vectors[DSP_VECTOR_COUNT];
    size_t vector_count;
    bool has_file;
    struct dsp_safetensors_writer file;
    struct dsp_error error;
};

/* Writing one. Each stage names the next, so they read from the bottom up. */

static void on_synced(void *context)
{
    struct dsp_save *save = context;
    struct dsp_checkpointer *c = save->owner;
    uint64_t step = save->checkpoint.position.step;
    c->error = save->error;
    c->last_try_s = dsp_now_s();
    c->current = NULL;
    dsp_checkpoint_free(&save->checkpoint);
    free(save);
    if (c->error.code == DSP_OK) {
        c->saved_step = step;
    } else {
        dsp_error_prefix(&c->error, "step %" PRIu64 " was not saved", step);
        dsp_warn("%s", c->error.text);
    }
    dsp_events_deliver(c->steps->events, (struct dsp_head_event){DSP_HEAD_CHECKPOINT_SAVED, .number = step,
                                                                 .error = &c->error});
}

static void sync_draft(void *context)
{
    struct dsp_save *save = context;
    dsp_logs_sync(save->owner->steps->log.logs);
    if (save->has_file && save->error.code != DSP_OK)
        dsp_safetensors_discard(&save->file);
    else if (save->has_file && dsp_safetensors_publish(&save->file, &save->error) == DSP_OK)
        dsp_checkpoint_dir_commit(save->root, &save->checkpoint, save->keep, &save->error);
    dsp_checkpoint_dir_discard(save->root);
}

static void on_copied(void *context, const struct dsp_error *error)
{
    struct dsp_save *save = context;
    struct dsp_checkpointer *c = save->owner;
    save->error = *error;
    DSP_FSM_MOVE(states, save->state, SYNCING);
    dsp_work_queue_submit(c->transfers->disk, sync_draft, on_synced, save);
    dsp_events_deliver(c->steps->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void on_draft_made(void *context)
{
    struct dsp_save *save = context;
    if (!save->has_file) {
        on_copied(save, &save->error);
        return;
    }
    DSP_FSM_MOVE(states, save->state, COPYING);
    dsp_transfer_start(save->owner->transfers,
                       &(struct dsp_transfer_request){save->vectors, save->vector_count, NULL, &save->file,
                                                      on_copied, save});
}

static void make_draft(void *context)
{
    struct dsp_save *save = context;
    struct dsp_named_shape shapes[DSP_VECTOR_COUNT];
    for (size_t i = 0; i < save->vector_count; i++)
        shapes[i] = (struct dsp_named_shape){dsp_vector_names[save->vectors[i].vector],
                                             &save->vectors[i].extent.count, 1, "F32"};
    DSP_AUTOFREE char *path = NULL;
    save->has_file =
        dsp_checkpoint_dir_begin(save->root, &path, &save->error) == DSP_OK &&
        dsp_safetensors_create(&save->file, path, shapes, save->vector_count, &save->error) == DSP_OK;
}

static void start(struct dsp_checkpointer *c, struct dsp_save *save)
{
    const struct dsp_spec *spec = c->steps->spec;
    DSP_FSM_MOVE(states, save->state, DRAFTING);
    c->current = save;
    save->root = spec->setup->dir->checkpoints;
    save->keep = (size_t)spec->config.keep_checkpoints;
    save->checkpoint = dsp_snapshot_take(c->steps);
    save->vector_count = dsp_ranges_of_store(spec->shape, save->vectors);
    /* At first the moments are zero, and the average is the parameters. */
    if (save->checkpoint.position.step == 0)
        save->vector_count = 1;
    dsp_work_queue_submit(c->transfers->disk, make_draft, on_draft_made, save);
}

/* Deciding when. */

static void want(struct dsp_checkpointer *c)
{
    if (!c->next)
        c->next = dsp_duplicate(&(struct dsp_save){c, .state = AWAIT_MAIN}, sizeof *c->next);
}

void dsp_checkpointer_request(struct dsp_checkpointer *c)
{
    want(c);
    if (c->next->state == AWAIT_MAIN)
        DSP_FSM_MOVE(states, c->next->state, QUEUED);
}

void dsp_checkpointer_after_step(struct dsp_checkpointer *c)
{
    const struct dsp_config *config = &c->steps->spec->config;
    bool by_steps =
        config->checkpoint_every > 0 && c->steps->ledger.committed % (uint64_t)config->checkpoint_every == 0;
    bool by_time = config->checkpoint_every_s > 0 && !c->current &&
                   dsp_now_s() >= c->last_try_s + config->checkpoint_every_s;
    if (by_steps || by_time || c->steps->shards->draining > 0)
        want(c);
}

void dsp_checkpointer_cancel(struct dsp_checkpointer *c, const struct dsp_error *why)
{
    if (c->next)
        dsp_events_post(c->steps->events,
                        (struct dsp_head_event){DSP_HEAD_CHECKPOINT_SAVED,
                                                .number = c->steps->ledger.committed, .error = why});
    free(c->next);
    c->next = NULL;
}

bool dsp_checkpointer_needs_shards(const struct dsp_checkpointer *c)
{
    return c->next || (c->current && c->current->state != SYNCING);
}

/* Step 0 must be on disk before anything changes, or workers that outlive the head would bring later
 * parameters to a new one. And a step that is committed while a shard is draining would only be rolled back.
 */
static bool blocks_commit(const struct dsp_checkpointer *c)
{
    return dsp_checkpointer_needs_shards(c) ||
           (c->current && (c->current->checkpoint.position.step == 0 || c->steps->shards->draining > 0));
}

bool dsp_checkpointer_advance(struct dsp_checkpointer *c)
{
    const struct dsp_ledger *l = &c->steps->ledger;
    if (c->next && c->next->state == AWAIT_MAIN && !dsp_ledger_awaits_main(l))
        DSP_FSM_MOVE(states, c->next->state, QUEUED);
    if (c->next && c->next->state == QUEUED && !c->current && !l->applying) {
        if (dsp_checkpointer_is_up_to_date(c))
            free(c->next);
        else
            start(c, c->next);
        c->next = NULL;
    }
    bool has_news = l->awaits_checkpoint != blocks_commit(c);
    if (has_news)
        dsp_steps_apply(c->steps, (struct dsp_event){DSP_EVENT_CHECKPOINT, .blocks = !l->awaits_checkpoint});
    return has_news;
}
