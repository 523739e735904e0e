/* Taking checkpoints. The shards' vectors are written while workers compute the next step, whose commit waits
 * for that. Syncing and checksums then go on behind the job's back, on the journal's lane, after the lines of
 * the steps saved. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/log.h"
#include "server/head/internal.h"

struct dsp_save {
    struct dsp_head *head;
    struct dsp_checkpoint checkpoint;
    size_t keep;
    struct dsp_stretch vectors[DSP_VECTOR_COUNT];
    size_t vector_count;
    bool begun;
    struct dsp_safetensors_writer file;
    struct dsp_error error;
};

/* Step 0 must be on disk before anything changes: workers that outlive the daemon would bring later
 * parameters. And a step that is committed while a shard is leaving would only be rolled back. */
static bool holds_commit(const struct dsp_head *h)
{
    const struct dsp_saving *s = &h->saving;
    return s->due || s->wanted || s->reading ||
           (s->save && (s->save->checkpoint.position.step == 0 || dsp_crew_is_leaving(&h->crew)));
}

static void release_commit(struct dsp_head *h)
{
    struct dsp_saving *s = &h->saving;
    if (s->held.step == 0 || holds_commit(h))
        return;
    struct dsp_event event = s->held;
    s->held.step = 0;
    dsp_head_tell(h, event);
}

void dsp_saving_gate_commit(struct dsp_head *h, struct dsp_event measured)
{
    h->saving.held = measured;
    release_commit(h);
}

/* A save's stages, last first. */

static void on_committed(void *context)
{
    struct dsp_save *save = context;
    struct dsp_head *h = save->head;
    struct dsp_saving *s = &h->saving;
    uint64_t step = save->checkpoint.position.step;
    s->error = save->error;
    s->last_s = dsp_now_s();
    s->save = NULL;
    dsp_checkpoint_free(&save->checkpoint);
    free(save);
    if (s->error.code == DSP_OK) {
        s->step = step;
    } else {
        dsp_error_prefix(&s->error, "step %" PRIu64 " was not saved", step);
        dsp_warn("%s", s->error.text);
    }

    dsp_head_release_clients(h, step + 1, s->error.code != DSP_OK ? &s->error : NULL);
    dsp_saving_start_if_wanted(h);
    if (h->state == DSP_HEAD_LIVE) {
        dsp_crew_let_go(h);
        release_commit(h);
    } else if (h->state == DSP_HEAD_ROLLING_BACK) {
        dsp_rollback_on_last_save(h);
    } else if (!s->save) {
        dsp_head_on_last_save(h);
    }
}

static void commit_draft(void *context)
{
    struct dsp_save *save = context;
    const char *root = save->head->setup.dir->checkpoints;
    dsp_journal_sync(&save->head->journal);
    if (save->begun && save->error.code != DSP_OK)
        dsp_safetensors_discard(&save->file);
    else if (save->begun && dsp_safetensors_publish(&save->file, &save->error) == DSP_OK)
        dsp_checkpoint_dir_commit(root, &save->checkpoint, save->keep, &save->error);
    dsp_checkpoint_dir_discard(root);
}

static void on_hauled(void *context, const struct dsp_error *failure)
{
    struct dsp_save *save = context;
    struct dsp_head *h = save->head;
    if (failure)
        save->error = *failure;
    dsp_journal_run(&h->journal, commit_draft, on_committed, save);
    h->saving.reading = false;
    release_commit(h);
}

static void on_draft_made(void *context)
{
    struct dsp_save *save = context;
    if (save->begun)
        dsp_haul_start(save->head, &(struct dsp_haul_request){save->vectors, save->vector_count, NULL,
                                                              &save->file, on_hauled, save});
    else
        on_hauled(save, NULL);
}

static void make_draft(void *context)
{
    struct dsp_save *save = context;
    const char *root = save->head->setup.dir->checkpoints;
    struct dsp_named_shape shapes[DSP_VECTOR_COUNT];
    for (size_t i = 0; i < save->vector_count; i++)
        shapes[i] = (struct dsp_named_shape){dsp_vector_names[save->vectors[i].vector],
                                             &save->vectors[i].extent.count, 1};
    char *path = dsp_checkpoint_dir_draft_vectors_path(root);
    save->begun =
        dsp_checkpoint_dir_begin(root, &save->error) == DSP_OK &&
        dsp_safetensors_create(&save->file, path, shapes, save->vector_count, &save->error) == DSP_OK;
    free(path);
}

static struct dsp_checkpoint describe_job(const struct dsp_head *h)
{
    const struct dsp_foundation *f = &h->foundation;
    struct dsp_checkpoint c = {
        .position = dsp_ledger_position(&h->ledger),
        .tokens = h->progress.tokens,
        .samples = h->progress.samples,
        .losses = h->progress.losses,
        .workers = h->setup.workers,
        .spec = dsp_foundation_summary(f),
        .settings = dsp_checkpoint_settings(&f->config),
        .tensor_steps = dsp_alloc(f->layout.tensor_count, sizeof *c.tensor_steps),
    };
    dsp_watch_save(h, &c);
    for (size_t i = 0; i < f->layout.tensor_count; i++)
        c.tensor_steps[i] = f->segments[i].steps;
    dsp_user_states_share(&c.states, &h->states);
    return c;
}

void dsp_saving_start_if_wanted(struct dsp_head *h)
{
    struct dsp_saving *s = &h->saving;
    if (s->due && !dsp_ledger_awaits_main(&h->ledger)) {
        s->due = false;
        s->wanted = true;
    }
    if (!s->wanted || s->save || h->ledger.applying)
        return;
    s->wanted = false;
    if (s->step == h->ledger.committed)
        return;
    s->reading = true;
    struct dsp_save *save = s->save = DSP_NEW(struct dsp_save);
    save->head = h;
    save->keep = (size_t)h->foundation.config.keep_checkpoints;
    save->checkpoint = describe_job(h);
    save->vector_count = dsp_haul_list_vectors(h, save->vectors);
    if (h->ledger.committed == 0) /* The others are still zero, or the same. */
        save->vector_count = 1;
    dsp_journal_run(&h->journal, make_draft, on_draft_made, save);
}

void dsp_saving_request(struct dsp_head *h)
{
    h->saving.wanted = true;
    dsp_saving_start_if_wanted(h);
}

void dsp_saving_after_step(struct dsp_head *h)
{
    const struct dsp_config *config = &h->foundation.config;
    bool by_steps =
        config->checkpoint_every > 0 && h->ledger.committed % (uint64_t)config->checkpoint_every == 0;
    bool by_time = config->checkpoint_every_s > 0 && !h->saving.save &&
                   dsp_now_s() >= h->saving.last_s + config->checkpoint_every_s;
    h->saving.due = by_steps || by_time || dsp_crew_is_leaving(&h->crew);
}
