#include "server/head/set.h"

#include "common/bounds.h"
#include "common/log.h"
#include "server/head/whole_batches.h"

void dsp_set_paused(struct dsp_head_job *j, bool paused)
{
    if (paused == j->changes.paused)
        return;
    /* With the update on the workers, the open step ends first, and between_steps.c then tells the ledger. */
    const struct dsp_ledger *l = &j->steps.ledger;
    bool on_workers = j->spec.config.update_on_workers;
    uint64_t step = l->committed + 1 + (on_workers && l->open.begun);
    dsp_change_log_add(&j->changes, &(struct dsp_change){DSP_CHANGE_PAUSE, step, .number = paused});
    if ((j->life.state == DSP_HEAD_LOADING || j->life.state == DSP_HEAD_TRAINING) && !on_workers)
        dsp_steps_apply(&j->steps, (struct dsp_event){.kind = paused ? DSP_EVENT_PAUSE : DSP_EVENT_UNPAUSE});
}

static void set_rate(struct dsp_head_job *j, const struct dsp_change *c, bool by_worker)
{
    if (by_worker && c->rates && !json_equal(c->rates, j->steps.rates.by_hand))
        dsp_log("the learning rate is %g from step %" PRIu64 " on",
                json_number_value(json_array_get(c->rates, 0)), c->step);
    dsp_rates_set(&j->steps.rates, c->rates);
    if (by_worker)
        json_decref(c->rates);
    else
        dsp_change_log_add(&j->changes, c);
}

static enum dsp_status set_quota(struct dsp_head_job *j, const struct dsp_change *c, struct dsp_error *err)
{
    struct dsp_spec *spec = &j->spec;
    enum dsp_boundary boundary = spec->config.boundary;
    uint64_t epoch = boundary == DSP_BOUNDARY_TOKENS ? spec->epoch_tokens : spec->data->sample_count;
    if (c->boundary != boundary)
        return dsp_fail(err, DSP_ERR_INPUT, "this job's steps close by %s, so its quota is %s",
                        dsp_boundary_names[boundary], dsp_quota_keys[boundary]);
    if (spec->data->is_cut_into_steps)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "this job's script cuts its data into steps by its own batch size, so the quota cannot change");
    if (spec->config.drop_last && (uint64_t)c->number > epoch)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "an epoch has only %" PRIu64 " %s, so dsparam.drop_last would drop them all", epoch,
                        dsp_boundary_names[boundary]);
    DSP_TRY(dsp_whole_batches_check_quota(&spec->config, "that quota", c->number, err));
    dsp_change_log_add(&j->changes, c);
    dsp_change_log_apply_quotas(&j->changes, &spec->config);
    return DSP_OK;
}

static bool another_takes(const struct dsp_ledger *l, uint32_t worker, uint32_t length)
{
    for (size_t n = 0; n < l->worker_count; n++)
        if (n != worker && l->workers[n].caps.tokens >= length)
            return true;
    return false;
}

static enum dsp_status set_cap(struct dsp_head_job *j, const struct dsp_change *c, struct dsp_error *err)
{
    const struct dsp_worker_entry *w = dsp_workers_find_name(&j->workers, c->worker);
    if (j->spec.config.reproducible)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "in a reproducible job, every worker's cap is dsparam.max_tokens");
    if (j->spec.config.whole_micro_batches)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "under " DSP_WHOLE_MICRO_BATCHES_KEY ", a worker's caps cannot change");
    if (j->spec.config.streamed)
        return dsp_fail(err, DSP_ERR_INPUT, "a worker with a stream cuts its own micro-batches");
    if (!w || w->state != DSP_ENTRY_WORKING)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no worker named '%s'", c->worker);
    uint32_t own = c->kind == DSP_CHANGE_MAX_TOKENS ? w->caps.tokens : w->caps.samples;
    uint32_t longest =
        DSP_MIN(DSP_MIN(j->spec.longest, dsp_config_max_length(&j->spec.config, DSP_MAX_STEPS)), own);
    if (c->number > own)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "worker %s joined with room for %u; to give it more, start it again with a higher cap", w->name,
            own);
    if (c->kind == DSP_CHANGE_MAX_TOKENS && c->number > 0 && c->number < longest &&
        !another_takes(&j->steps.ledger, w->number, longest))
        return dsp_fail(err, DSP_ERR_INPUT, "no worker would be left that takes a sample of length %u",
                        longest);
    dsp_change_log_add(&j->changes, c);
    dsp_steps_apply_to(
        &j->steps, w,
        (struct dsp_event){DSP_EVENT_LIMITED, .limit = dsp_change_log_limit(&j->changes, w->name)});
    return DSP_OK;
}

enum dsp_status dsp_set(struct dsp_head_job *j, const char *key, json_t *value, bool by_worker,
                        uint64_t *from_step, struct dsp_error *err)
{
    const struct dsp_ledger *l = &j->steps.ledger;
    if (dsp_lifecycle_is_ending(&j->life) && !by_worker)
        return dsp_fail(err, DSP_ERR_TRAINING, "the job has ended");
    if (!dsp_ledger_is_loaded(l) && !(by_worker && j->life.state == DSP_HEAD_LOADING))
        return dsp_fail(err, DSP_ERR_TRAINING, "nothing can be set until a worker has supplied the model");
    if (by_worker && strcmp(key, DSP_GROUP_OPTIONS_KEY) == 0)
        return dsp_rates_set_options(&j->steps.rates, &j->spec, value, err);
    struct dsp_change c;
    DSP_TRY(dsp_change_read(&c, key, value, j->spec.config.boundary, j->spec.manifest->n_groups, err));
    if (c.kind == DSP_CHANGE_PAUSE)
        return dsp_fail(err, DSP_ERR_INPUT, "the commands for that are pause and resume");
    if (c.kind == DSP_CHANGE_RATE && dsp_config_scripts_update(&j->spec.config)) {
        json_decref(c.rates);
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the lr cannot be set: the job's update is on the workers, so its script decides the rate");
    }
    if (c.kind != DSP_CHANGE_RATE && j->life.state != DSP_HEAD_TRAINING)
        return dsp_fail(err, DSP_ERR_TRAINING, "the job is not training");
    c.step = c.kind == DSP_CHANGE_RATE ? l->committed + 1 : dsp_ledger_unplanned_step(l);
    *from_step = by_worker && c.kind == DSP_CHANGE_RATE ? 0 : c.step;
    if (c.kind != DSP_CHANGE_RATE)
        return (c.kind == DSP_CHANGE_QUOTA ? set_quota : set_cap)(j, &c, err);
    set_rate(j, &c, by_worker);
    return DSP_OK;
}
