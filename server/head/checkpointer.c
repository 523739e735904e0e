#include "server/head/checkpointer.h"

#include "common/fsm.h"
#include "common/log.h"
#include "server/checkpoint/directory.h"
#include "server/head/snapshot.h"
#include "server/ledger/advance.h"
#include "server/ledger/following.h"

/* Unless the config gives a period, checkpoints take at most this share of the time, within these bounds. */
#define SHARE_OF_TIME 0.01
#define SHORTEST_PERIOD_S 30
#define LONGEST_PERIOD_S 600

/* The same for tries that fail. */
#define RETRY_SHARE_OF_TIME 0.05
#define SHORTEST_RETRY_S 1

enum state {
    AWAIT_MAIN, /* The main worker may still change the rate or its user state at this step. */
    QUEUED,     /* The step is still being applied, or an earlier checkpoint is being written. */
    DRAFTING,   /* The draft's directory and file are being made. */
    COPYING,    /* The shards' vectors are being written to it, and daemons sync their parts. */
    ABANDONED,  /* The disk has stalled before the copy was done, and training goes on without it. */
    SYNCING,    /* It is being synced, checksummed and renamed; or after a failure, removed. */
};

static const struct dsp_fsm_state states[] = {
    [AWAIT_MAIN] = {"awaiting the main worker", DSP_TO(QUEUED)},
    [QUEUED] = {"queued", DSP_TO(DRAFTING)},
    [DRAFTING] = {"drafting", DSP_TO(COPYING) | DSP_TO(ABANDONED) | DSP_TO(SYNCING)},
    [COPYING] = {"copying", DSP_TO(ABANDONED) | DSP_TO(SYNCING)},
    [ABANDONED] = {"abandoned", DSP_TO(SYNCING)},
    [SYNCING] = {"syncing", 0},
};

/* One checkpoint, from when it is wanted until it is on disk. */
struct dsp_save {
    struct dsp_checkpointer *owner;
    enum state state;
    const char *root;
    size_t keep;
    struct dsp_checkpoint checkpoint;
    struct dsp_parts *parts; /* Or else it is a training state, in `file`. */
    bool has_file;
    struct dsp_safetensors_writer file;
    struct dsp_error error;
};

/* The cost. */

/* Call it whenever a step may have begun or ceased to wait for a save. */
static void count_held_time(struct dsp_checkpointer *c, bool is_held)
{
    if (c->held_since_s == 0 && !is_held)
        return;
    double now_s = dsp_now_s();
    c->held_s += c->held_since_s > 0 ? now_s - c->held_since_s : 0;
    c->held_since_s = is_held ? now_s : 0;
}

static double period_for(double cost_s, double share, double shortest_s)
{
    return fmin(fmax(cost_s / share, shortest_s), LONGEST_PERIOD_S);
}

double dsp_checkpointer_period_s(const struct dsp_checkpointer *c)
{
    const struct dsp_config *config = dsp_spec_config(c->steps->spec);
    return isnan(config->checkpoint_every_s) ? period_for(c->cost_s, SHARE_OF_TIME, SHORTEST_PERIOD_S)
                                             : config->checkpoint_every_s;
}

/* Writing one. Each stage names the next, so they read from the bottom up. */

/* Another try costs nothing before the first checkpoint, for which steps wait anyway, and the time that a
 * stall has taken says nothing of the next try. */
static void note_outcome(struct dsp_checkpointer *c, uint64_t step, const struct dsp_error *outcome)
{
    count_held_time(c, false);
    c->error = *outcome;
    c->last_try_s = dsp_now_s();
    if (outcome->code == DSP_OK) {
        c->saved_step = step;
        c->cost_s = c->held_s;
    } else {
        bool is_free = c->saved_step == DSP_NO_VERSION || outcome->code == DSP_ERR_TIMEOUT;
        c->retry_s =
            c->last_try_s + period_for(is_free ? 0 : c->held_s, RETRY_SHARE_OF_TIME, SHORTEST_RETRY_S);
        dsp_error_prefix(&c->error, "step %" PRIu64 " was not saved", step);
    }
    c->held_s = 0;
    if (outcome->code == DSP_ERR_LOST)
        dsp_warn("%s", c->error.text);
    else if (outcome->code != DSP_ERR_TIMEOUT) /* The watch has spoken of a stall already. */
        dsp_disk_watch_report(c->watch, DSP_DISK_CHECKPOINT, &c->error);
}

static void on_synced(void *context)
{
    struct dsp_save *save = context;
    struct dsp_checkpointer *c = save->owner;
    uint64_t step = save->checkpoint.position.step;
    bool is_news = save->error.code != DSP_ERR_TIMEOUT;
    if (is_news)
        note_outcome(c, step, &save->error);
    if (save->error.code == DSP_OK)
        dsp_followers_on_saved(&c->steps->followers, &save->checkpoint);
    c->current = NULL;
    dsp_checkpoint_free(&save->checkpoint);
    free(save->parts);
    free(save);
    dsp_events_deliver(c->steps->events,
                       (struct dsp_head_event){is_news ? DSP_HEAD_CHECKPOINT_SAVED : DSP_HEAD_WAKE,
                                               .number = step, .error = &c->error});
}

/* A job that resumes never writes the lines before its checkpoint again, so they must be on disk first. If
 * there is no room, the checkpoint that this one would have displaced makes way for the next try; but the
 * newest never does. */
static void sync_draft(void *context)
{
    struct dsp_save *save = context;
    struct dsp_error *err = &save->error;
    struct dsp_work_queue *disk = save->owner->transfers->disk;
    if (err->code == DSP_OK)
        dsp_logs_sync(save->owner->steps->log.logs, err);
    DSP_AUTOFREE char *checksums = save->parts ? dsp_parts_end(save->parts, err) : NULL;
    if (save->has_file && err->code == DSP_OK)
        dsp_checkpoint_dir_seal(&save->file, disk, &checksums, err);
    else if (save->has_file)
        dsp_safetensors_discard(&save->file);
    if (err->code == DSP_OK)
        dsp_checkpoint_dir_commit(save->root, &save->checkpoint, checksums, disk, err);
    dsp_checkpoint_dir_discard(save->root);
    if (err->code == DSP_OK)
        dsp_checkpoint_dir_prune(save->root, save->keep);
    else if (dsp_error_is_no_room(err))
        dsp_checkpoint_dir_prune(save->root, DSP_MAX(save->keep - 1, 1));
}

static void on_copied(void *context, const struct dsp_error *error)
{
    struct dsp_save *save = context;
    struct dsp_checkpointer *c = save->owner;
    save->error = save->state == ABANDONED ? (struct dsp_error){.code = DSP_ERR_TIMEOUT} : *error;
    DSP_FSM_MOVE(states, save->state, SYNCING);
    dsp_work_queue_submit(c->transfers->disk, sync_draft, on_synced, save);
    dsp_events_deliver(c->steps->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void on_draft_made(void *context)
{
    struct dsp_save *save = context;
    if (save->error.code != DSP_OK || save->state == ABANDONED) {
        on_copied(save, &save->error);
        return;
    }
    DSP_FSM_MOVE(states, save->state, COPYING);
    if (save->parts)
        dsp_parts_begin(save->parts);
    else
        dsp_handover_save(save->owner->handover, &save->file.draft, on_copied, save);
    dsp_events_deliver(save->owner->steps->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void make_draft(void *context)
{
    struct dsp_save *save = context;
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_DRAFT_DIR "/" DSP_VECTORS_FILE, save->root);
    if (dsp_checkpoint_dir_begin(save->root, &save->error) != DSP_OK)
        return;
    if (save->parts)
        dsp_parts_prepare(save->parts, &save->error);
    else
        save->has_file = dsp_draft_open(&save->file.draft, path, 0666, &save->error) == DSP_OK;
}

static void start(struct dsp_checkpointer *c, struct dsp_save *save)
{
    const struct dsp_spec *spec = c->steps->spec;
    DSP_FSM_MOVE(states, save->state, DRAFTING);
    c->current = save;
    c->retry_s = 0;
    save->root = spec->setup->dir->checkpoints;
    save->keep = (size_t)spec->config.keep_checkpoints;
    save->checkpoint = dsp_snapshot_take(c->steps);

    /* At first the moments are zero, and the average is the parameters. */
    struct dsp_store_shape shape =
        save->checkpoint.position.step > 0 ? spec->shape : (struct dsp_store_shape){0};
    if (!spec->config.update_on_workers)
        save->parts = dsp_parts_new(&(struct dsp_parts_request){
            c->transfers, save->root, save->checkpoint.cut, shape, on_copied, save});
    dsp_work_queue_submit(c->transfers->disk, make_draft, on_draft_made, save);
}

/* Deciding when. */

void dsp_checkpointer_reset(struct dsp_checkpointer *c, uint64_t saved_step)
{
    c->saved_step = saved_step;
    c->error.code = DSP_OK;
    c->retry_s = c->held_since_s = c->held_s = 0;
    dsp_disk_watch_report(c->watch, DSP_DISK_CHECKPOINT, NULL);
}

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
    double period_s = dsp_checkpointer_period_s(c);
    bool by_time = period_s > 0 && !c->current && dsp_now_s() >= c->last_try_s + period_s;
    if (by_steps || by_time || c->steps->shards->draining > 0)
        want(c);
}

void dsp_checkpointer_cancel(struct dsp_checkpointer *c, const struct dsp_error *why)
{
    if (!c->next)
        return;
    c->error = *why;
    dsp_events_post(c->steps->events,
                    (struct dsp_head_event){DSP_HEAD_CHECKPOINT_SAVED, .number = c->steps->ledger.committed,
                                            .error = why});
    free(c->next);
    c->next = NULL;
}

bool dsp_checkpointer_is_copying(const struct dsp_checkpointer *c)
{
    const struct dsp_save *save = c->current;
    return save && save->state <= COPYING && (!save->parts || dsp_parts_need_shards(save->parts));
}

struct dsp_parts *dsp_checkpointer_parts(const struct dsp_checkpointer *c)
{
    return c->current && c->current->state != SYNCING ? c->current->parts : NULL;
}

bool dsp_checkpointer_needs_shards(const struct dsp_checkpointer *c)
{
    return c->next || dsp_checkpointer_is_copying(c);
}

/* Fails the checkpoints that need the parameters to stay as they are. One that is syncing may yet succeed. */
static void give_way_to_training(struct dsp_checkpointer *c)
{
    uint64_t step = c->steps->ledger.committed;
    if (dsp_checkpointer_is_copying(c)) {
        DSP_FSM_MOVE(states, c->current->state, ABANDONED);
        dsp_parts_abort(c->current->parts, "the disk has stalled");
        dsp_handover_give_up_save(c->handover, "the disk has stalled");
    }
    free(c->next);
    c->next = NULL;
    note_outcome(c, step, &c->watch->troubles[DSP_DISK_STALL]);
    dsp_events_post(c->steps->events,
                    (struct dsp_head_event){DSP_HEAD_CHECKPOINT_SAVED, .number = step, .error = &c->error});
}

/* Step 0 must be on disk before anything changes, or workers that outlive the head would bring later
 * parameters to a new one. And a step that is committed while a shard is draining would only be rolled back.
 */
bool dsp_checkpointer_holds_job(const struct dsp_checkpointer *c)
{
    bool is_draining = c->steps->shards->draining > 0 && !dsp_disk_watch_has(c->watch, DSP_DISK_STALL);
    return dsp_checkpointer_needs_shards(c) || c->holds_commits || c->saved_step == DSP_NO_VERSION ||
           (c->current && is_draining);
}

static void start_next(struct dsp_checkpointer *c)
{
    const struct dsp_ledger *l = &c->steps->ledger;
    if (c->next->state == AWAIT_MAIN && !dsp_ledger_awaits_main(l))
        DSP_FSM_MOVE(states, c->next->state, QUEUED);
    if (c->next->state != QUEUED || c->current || l->applying || !dsp_steps_have_model(c->steps))
        return;
    bool needs_source = dsp_ledger_key_holders(l) > 0 || !dsp_checkpointer_is_up_to_date(c);
    if (c->steps->spec->config.update_on_workers && needs_source &&
        (c->handover->state != DSP_HANDOVER_IDLE || !dsp_handover_source(c->handover)))
        return;
    if (dsp_checkpointer_is_up_to_date(c)) {
        free(c->next);
        dsp_checkpointer_reset(c, c->saved_step);
    } else {
        start(c, c->next);
    }
    c->next = NULL;
}

/* The last workers cannot leave until their state is saved. A try costs nothing while the job waits for that,
 * or for a stop. */
static bool is_due_again(const struct dsp_checkpointer *c)
{
    const struct dsp_ledger *l = &c->steps->ledger;
    bool keeps_workers = !l->state_saved && dsp_following_all_leave(l);
    if (c->retry_s == 0)
        return keeps_workers;
    return dsp_now_s() >= (keeps_workers || c->holds_commits ? c->last_try_s + SHORTEST_RETRY_S : c->retry_s);
}

bool dsp_checkpointer_advance(struct dsp_checkpointer *c)
{
    const struct dsp_ledger *l = &c->steps->ledger;
    bool trains = dsp_steps_have_model(c->steps) && l->state < DSP_LEDGER_ENDING;
    bool has_stalled = dsp_disk_watch_has(c->watch, DSP_DISK_STALL);
    if (trains && has_stalled && dsp_checkpointer_needs_shards(c))
        give_way_to_training(c);
    else if (trains && !has_stalled && !c->current && is_due_again(c))
        want(c);
    if (c->next)
        start_next(c);
    if (!trains || !dsp_ledger_is_loaded(l))
        return false;

    bool on_workers = l->config->update_on_workers;
    bool for_save = on_workers ? dsp_checkpointer_is_copying(c) : dsp_checkpointer_holds_job(c);
    bool blocks = for_save || dsp_logs_are_backlogged(c->steps->log.logs) ||
                  (on_workers && (c->handover->state != DSP_HANDOVER_IDLE ||
                                  dsp_followers_are_returning(&c->steps->followers)));
    count_held_time(c, for_save && (on_workers || l->phase == DSP_PHASE_REDUCED));
    bool has_news = l->awaits_checkpoint != blocks;
    if (has_news)
        dsp_steps_apply(c->steps, (struct dsp_event){DSP_EVENT_CHECKPOINT, .blocks = blocks});
    return has_news;
}
