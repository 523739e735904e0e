#include "server/head/ending.h"

#include <signal.h>

#include "common/log.h"
#include "common/text.h"
#include "server/checkpoint/directory.h"
#include "server/head/export.h"
#include "server/io/json.h"

/* The last checkpoint. */

static bool has_results(const struct dsp_head_job *j)
{
    bool has_model = j->bootstrap.from || dsp_ledger_is_loaded(&j->steps.ledger);
    return has_model &&
           (j->steps.ledger.committed > 0 || (j->life.stopped_on_request && j->life.outcome.code == DSP_OK));
}

bool dsp_ending_is_unsaved(const struct dsp_head_job *j)
{
    return has_results(j) && !dsp_checkpointer_is_up_to_date(&j->checkpointer);
}

void dsp_ending_save(struct dsp_head_job *j)
{
    if (has_results(j) && dsp_steps_have_model(&j->steps))
        dsp_checkpointer_request(&j->checkpointer);
}

/* The export. */

static void remove_first_checkpoint(void *root)
{
    dsp_checkpoint_dir_remove(root, 0);
}

bool dsp_ending_export(struct dsp_head_job *j)
{
    struct dsp_checkpointer *c = &j->checkpointer;
    bool results = has_results(j);

    /* A new job that has learnt nothing leaves the directory fit for another model. */
    if (!results && !j->bootstrap.from && dsp_ledger_is_loaded(&j->steps.ledger)) {
        dsp_work_queue_submit(j->disk, remove_first_checkpoint, NULL, j->setup->dir->checkpoints);
        dsp_checkpointer_reset(c, DSP_NO_VERSION);
    }

    /* The sender of a SIGTERM may not wait for long, so there is no export then, unless nothing else is
     * saved: the model may fit where a checkpoint does not. */
    bool unsaved = dsp_ending_is_unsaved(j);
    bool hurried = j->life.outcome.code == DSP_ERR_LOST && j->life.signal == SIGTERM && !unsaved;
    bool has_no_model = j->life.device_error.code && (unsaved || j->life.outcome.code == DSP_ERR_LOST);
    has_no_model |= unsaved && j->spec.config.update_on_workers; /* Only a checkpoint has it. */
    if (!results || hurried || has_no_model || j->ending.export_is_over || j->setup->dir->keeps_results) {
        dsp_disk_watch_report(&j->disk_watch, DSP_DISK_EXPORT, NULL);
        return false;
    }
    uint64_t checkpoint = c->saved_step == j->steps.log.step ? c->saved_step : DSP_NO_VERSION;
    dsp_export_begin(
        &(struct dsp_export_request){&j->transfers, &j->spec, &j->workers.user_states, checkpoint},
        DSP_VECTOR_PARAMETERS);
    return true;
}

void dsp_ending_on_exported(struct dsp_head_job *j, const struct dsp_error *error)
{
    struct dsp_ending *e = &j->ending;
    e->export_error = *error;
    e->export_is_over = error->code != DSP_ERR_SYSTEM;
    if (error->code == DSP_OK)
        dsp_log("exported the model after step %" PRIu64 " (%s %s) to %s/" DSP_MODEL_DIR, j->steps.log.step,
                dsp_text_count((double)j->steps.log.tokens).text,
                j->steps.log.tokens == j->steps.log.samples ? "samples" : "tokens", j->setup->dir->path);
    else
        dsp_error_prefix(&e->export_error, "the model was not exported");
    dsp_disk_watch_report(&j->disk_watch, DSP_DISK_EXPORT, e->export_is_over ? NULL : &e->export_error);
}

/* The last status. */

const struct dsp_error *dsp_ending_find_unwritten(const struct dsp_head_job *j)
{
    if (dsp_ending_is_unsaved(j) && !j->life.device_error.code)
        return &j->checkpointer.error;
    if (dsp_disk_watch_has(&j->disk_watch, DSP_DISK_EXPORT))
        return &j->ending.export_error;
    return dsp_disk_watch_has(&j->disk_watch, DSP_DISK_CHANGES) ? &j->disk_watch.troubles[DSP_DISK_CHANGES]
                                                                : NULL;
}

/* Whoever finds the last status may rely on the logs. */
static void write_status(void *job)
{
    struct dsp_head_job *j = job;
    struct dsp_error *err = &j->ending.status_error;
    if (dsp_logs_sync(&j->logs, err) == DSP_OK)
        dsp_job_dir_write_status(j->setup->dir, j->ending.status, err);
}

static void on_status_written(void *job)
{
    struct dsp_head_job *j = job;
    free(j->ending.status);
    dsp_events_deliver(&j->events,
                       (struct dsp_head_event){DSP_HEAD_STATUS_WRITTEN, .error = &j->ending.status_error});
}

void dsp_ending_write_status(struct dsp_head_job *j)
{
    struct dsp_error *outcome = &j->life.outcome, *export_error = &j->ending.export_error;
    bool unsaved = dsp_ending_is_unsaved(j);
    if (unsaved && j->life.device_error.code == DSP_ERR_DEVICE && outcome->code == DSP_OK)
        *outcome = j->life.stop;
    else if (unsaved && !j->life.device_error.code &&
             (outcome->code == DSP_OK || outcome->code == DSP_ERR_LOST))
        dsp_error_set(outcome, DSP_ERR_SYSTEM, "%s", j->checkpointer.error.text);
    if (export_error->code != DSP_OK && outcome->code == DSP_OK)
        *outcome = *export_error;
    else if (export_error->code != DSP_OK && j->ending.export_is_over)
        dsp_warn("%s", export_error->text);
    export_error->code = DSP_OK;

    json_auto_t *status = dsp_status_encode(&j->status, true, true);
    json_object_set_new(status, "waits",
                        json_array()); /* They are over by the time that anyone reads this. */
    j->ending.status = dsp_json_line(status);
    dsp_work_queue_submit(j->disk, write_status, on_status_written, j);
}
