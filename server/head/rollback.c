/* When a shard is lost, the head goes back to where it would be if it had just been started on the job
 * directory. Workers join again as they would then. Only the sockets and the other shards' daemons stay. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/log.h"
#include "server/head/internal.h"

enum dsp_status dsp_head_resume(struct dsp_head *h, struct dsp_error *err)
{
    const struct dsp_checkpoint *from = h->setup.resume;
    const struct dsp_position *p = &from->position;
    DSP_TRY(dsp_founding_lay(h, from->spec, err));
    DSP_TRY(dsp_checkpoint_match(from, &h->foundation.config, err));
    for (size_t i = 0; i < h->foundation.layout.tensor_count; i++)
        h->foundation.segments[i].steps = from->tensor_steps[i];
    bool positions_saved = false;
    dsp_user_states_share(&h->states, &from->states);
    for (size_t i = 0; i < from->states.count; i++)
        positions_saved |= from->states.items[i]->own;

    json_decref(h->rates);
    h->rates = json_deep_copy(from->rates);
    dsp_watch_resume(h, from);
    h->setup.quorum = 1;
    h->saving.step = p->step;
    h->saving.error.code = DSP_OK;
    h->returning = DSP_MAX(h->returning, p->streams);
    h->progress = (struct dsp_progress){.loss = NAN,
                                        .lr = NAN,
                                        .grad_norm = NAN,
                                        .seconds = NAN,
                                        .losses = from->losses,
                                        .step = p->step,
                                        .tokens = from->tokens,
                                        .samples = from->samples,
                                        .epoch = p->cursor.epoch,
                                        .samples_in_epoch = p->cursor.position - p->cursor.window_left};
    dsp_log("resuming after step %" PRIu64, p->step);
    if (from->spec->data->stream && !positions_saved)
        dsp_warn("streams cannot be rewound unless they save their state, so whatever they gave after that "
                 "step is lost");
    return DSP_OK;
}

struct reload {
    struct dsp_head *head;
    struct dsp_checkpoint checkpoint;
    bool scored;
    struct dsp_error error;
};

static void read_checkpoint(void *reload)
{
    struct reload *r = reload;
    struct dsp_checkpoint *c = &r->checkpoint;
    if (dsp_checkpoint_dir_find(r->head->setup.dir->checkpoints, c, &r->error) != DSP_OK)
        return;
    r->error.code = DSP_OK;
    r->scored = dsp_journal_rewind(&r->head->journal, c->position.step, c->spec->data->n_sets);
}

static void start_over(void *reload)
{
    struct reload *r = reload;
    struct dsp_head *h = r->head;
    if (h->founded)
        dsp_ledger_free(&h->ledger);
    h->ledger = (struct dsp_ledger){0};
    h->founded = false;
    h->state = DSP_HEAD_LIVE;
    if (r->checkpoint.spec) {
        dsp_checkpoint_free(&h->reloaded);
        h->reloaded = r->checkpoint;
        h->setup.resume = &h->reloaded;
        h->resumed_scored = r->scored;
        dsp_head_resume(h, &r->error);
    }

    if (r->error.code != DSP_OK) {
        h->setup.resume = NULL;
        dsp_error_set(&h->wish, DSP_ERR_SYSTEM, "a shard was lost, and the job cannot roll back: %s",
                      r->error.text);
    }
    if (h->stopping || r->error.code != DSP_OK)
        dsp_head_conclude(h, &h->wish);
    dsp_admission_go_on(h);
    free(r);
}

static void do_nothing(DSP_UNUSED void *reload)
{
}

void dsp_rollback_on_last_save(struct dsp_head *h)
{
    struct reload *r = DSP_NEW(struct reload);
    r->head = h;
    bool has_past = h->founded && (h->ledger.committed > 0 || h->saving.step != DSP_NO_VERSION);
    dsp_head_release_clients(h, DSP_THE_END - 1,
                             &(struct dsp_error){DSP_ERR_LOST, "a shard was lost before the step was saved"});
    dsp_journal_run(&h->journal, has_past ? read_checkpoint : do_nothing, start_over, r);
}

/* A job that had only run out of steps runs there again. One that was stopped, or failed, stays so. */
static void put_off_the_end(struct dsp_head *h)
{
    if (h->failure.code != DSP_OK) {
        h->stopping = true;
        h->wish = h->failure;
    }
    h->failure.code = DSP_OK;
    if (h->stopping && h->wish.code == DSP_OK && h->founded && h->saving.step != h->ledger.committed)
        dsp_error_set(&h->wish, DSP_ERR_SYSTEM, "a shard was lost before step %" PRIu64 " was saved",
                      h->ledger.committed);
}

void dsp_rollback_begin(struct dsp_head *h)
{
    put_off_the_end(h);
    h->returning = DSP_MAX(h->returning, (uint32_t)h->ledger.live_count);
    h->state = DSP_HEAD_ROLLING_BACK;
    uv_timer_stop(&h->deadline);
    json_array_clear(h->watch.unseen);
    for (struct dsp_member *m; (m = dsp_member_at_least(h, DSP_STAGE_ADMITTING));)
        dsp_member_dismiss(m, &(struct dsp_error){DSP_ERR_LOST, "it has lost a shard, and is rolling back"});

    h->incarnation = dsp_secret_number(); /* Nothing that the shards still have to say counts. */
    dsp_crew_await(&h->crew, DSP__NOTICE__WHAT__NOT_SET, (struct dsp_stamp){0});
    h->saving.due = h->saving.wanted = false;
    dsp_message_free(h->scheduled);
    h->scheduled = NULL;
    h->saving.held.step = 0;
    json_decref(h->record);
    json_decref(h->last_workers);
    h->record = h->last_workers = NULL;
    if (!h->saving.save)
        dsp_rollback_on_last_save(h);
    dsp_crew_let_go(h);
}
