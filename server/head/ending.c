/* A job ends in this order, so that whoever sees it end finds everything in place: save a checkpoint, export
 * the model, write the last status, tell waiting clients and workers, wait for the workers to take the final
 * parameters, exit. */
#include <inttypes.h>
#include <signal.h>

#include "common/log.h"
#include "common/text.h"
#include "server/head/internal.h"

void dsp_head_exit_if_alone(struct dsp_head *h)
{
    if (h->state == DSP_HEAD_ENDED && !dsp_member_at_least(h, DSP_STAGE_WORKING))
        uv_stop(&h->loop);
}

static void on_workers_late(uv_timer_t *timer)
{
    static const struct dsp_error why = {
        DSP_ERR_TIMEOUT, "it did not take the final parameters within dsparam.lease_timeout_s"};
    for (struct dsp_member *m; (m = dsp_member_at_least(timer->data, DSP_STAGE_WORKING));)
        dsp_member_dismiss(m, &why);
}

struct dsp_error dsp_head_farewell(const struct dsp_member *m)
{
    const struct dsp_error *failure = &m->head->failure;
    struct dsp_error why = {DSP_DONE, "the job has already ended"};
    if (failure->code == DSP_ERR_LOST) /* It should wait for the next head. */
        why = *failure;
    else if (failure->code != DSP_OK)
        dsp_error_set(&why, DSP_ERR_TRAINING, "the job has failed: %s", failure->text);
    else if (m->stage == DSP_STAGE_WORKING) /* To this one, DSP_DONE would mean that it has them. */
        dsp_error_set(
            &why, DSP_RELEASED,
            "the job has already ended, and a daemon went before this worker had the final parameters");
    return why;
}

static void see_off(struct dsp_member *m)
{
    struct dsp_error why = dsp_head_farewell(m);
    dsp_member_dismiss(m, &why);
}

void dsp_head_see_off(struct dsp_head *h, enum dsp_stage at_least)
{
    for (struct dsp_member *m; (m = dsp_member_at_least(h, at_least));)
        see_off(m);
}

static void on_status_saved(void *head)
{
    struct dsp_head *h = head;
    h->state = DSP_HEAD_ENDED;
    dsp_head_release_clients(h, DSP_THE_END, NULL);
    for (struct dsp_member *m = TAILQ_FIRST(&h->members), *after; m; m = after) {
        after = TAILQ_NEXT(m, next);
        if (m->stage == DSP_STAGE_WORKING && h->failure.code == DSP_OK && h->crew.holds_model) {
            dsp_member_send_states(m);
            dsp_member_send(m, DSP_EMPTY_FRAME(FINISH, finish), h->ledger.committed, 0);
        } else if (m->stage >= DSP_STAGE_PREPARING) {
            see_off(m);
        }
    }

    dsp_head_set_deadline(h, on_workers_late, dsp_head_config(h)->lease_timeout_s);
    dsp_head_exit_if_alone(h);
}

static void save_status(struct dsp_head *h)
{
    json_t *status = dsp_head_status(h, true);
    json_object_set_new(status, "losses", dsp_curve_encode(&h->progress.losses));
    json_t *copy = json_deep_copy(status); /* The lane shares nothing with the loop. */
    dsp_journal_finish(&h->journal, copy, on_status_saved, h);
    json_decref(status);
}

void dsp_head_on_exported(struct dsp_head *h, const struct dsp_error *failure)
{
    if (!failure)
        dsp_log("exported the model after step %" PRIu64 " (%s tokens) to %s/" DSP_MODEL_DIR,
                h->progress.step, dsp_text_count((double)h->progress.tokens).text, h->setup.dir->path);
    else if (h->failure.code == DSP_OK)
        h->failure = *failure;
    else
        dsp_warn("the model was not exported: %s", failure->text);
    save_status(h);
}

static bool has_results(const struct dsp_head *h)
{
    return h->founded && (h->ledger.committed > 0 || (h->stopped && h->failure.code == DSP_OK));
}

static void remove_first_checkpoint(void *head)
{
    dsp_checkpoint_dir_remove(((struct dsp_head *)head)->setup.dir->checkpoints, 0);
}

void dsp_head_on_last_save(struct dsp_head *h)
{
    bool unsaved = has_results(h) && h->saving.step != h->ledger.committed;
    if (unsaved && (h->failure.code == DSP_OK || h->failure.code == DSP_ERR_LOST))
        dsp_error_set(&h->failure, DSP_ERR_SYSTEM, "%s", h->saving.error.text);

    /* A new job that learnt nothing leaves the directory fit for another model. */
    if (h->founded && !has_results(h) && !unsaved && !h->setup.resume) {
        dsp_journal_run(&h->journal, remove_first_checkpoint, NULL, h);
        h->saving.step = DSP_NO_VERSION;
    }

    /* Whoever sends SIGTERM may not wait for long. But without a checkpoint, the export is all there will be.
     */
    bool never_began = !h->founded && h->setup.resume && h->stopping;
    bool hurried = h->failure.code == DSP_ERR_LOST && h->interrupted_by == SIGTERM;
    if (unsaved || ((has_results(h) || never_began) && !hurried))
        dsp_export_begin(h);
    else
        save_status(h);
}

void dsp_head_conclude(struct dsp_head *h, const struct dsp_error *outcome)
{
    json_t *status = dsp_head_status(h, false);
    h->last_workers = json_incref(json_object_get(status, "workers"));
    json_decref(status);
    h->failure = *outcome;
    h->state = DSP_HEAD_SAVING;
    uv_timer_stop(&h->deadline);
    if (!h->founded)
        dsp_haul_abort(h, "the job has ended");

    /* A job that fails or is interrupted keeps what it has learnt. */
    if (has_results(h))
        dsp_saving_request(h);
    if (!h->saving.save)
        dsp_head_on_last_save(h);
}

void dsp_head_stop(struct dsp_head *h, const struct dsp_error *failure)
{
    h->stopping = true;
    if (failure && h->wish.code == DSP_OK)
        h->wish = *failure;
    if (h->state == DSP_HEAD_LIVE && h->founded)
        dsp_head_tell(h, (struct dsp_event){DSP_EVENT_STOP, .error = failure});
    else if (h->state == DSP_HEAD_LIVE)
        dsp_head_conclude(h, &h->wish);
}
