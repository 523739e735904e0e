/* Each change bears the step from which it holds, and is kept apart from the checkpoints. So a job that goes
 * back to one, however it died, meets its later changes again at the same steps. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/bounds.h"
#include "common/log.h"
#include "server/head/internal.h"

static void keep(struct dsp_changes *all, const struct dsp_change *c)
{
    all->items = dsp_reserve(all->items, &all->capacity, all->count + 1, sizeof *c);
    all->items[all->count++] = *c;
    if (c->kind == DSP_CHANGE_PAUSE)
        all->paused = c->number;
}

void dsp_changes_free(struct dsp_changes *c)
{
    for (size_t i = 0; i < c->count; i++)
        json_decref(c->items[i].rates);
    free(c->items);
}

/* The last word on that step, or NULL. `worker` is empty but for a cap. */
static const struct dsp_change *latest(const struct dsp_head *h, enum dsp_change_kind kind,
                                       const char *worker, uint64_t step)
{
    for (size_t i = h->changes.count; i-- > 0;) {
        const struct dsp_change *c = &h->changes.items[i];
        if (c->kind == kind && c->step <= step && strcmp(c->worker, worker) == 0)
            return c;
    }
    return NULL;
}

/* Their effects. */

static void take_rates(struct dsp_head *h, json_t *rates)
{
    json_decref(h->rates);
    h->rates = json_incref(rates);
}

/* From then on it is part of the job's state, which a worker may change in turn. */
void dsp_changes_apply_rate(struct dsp_head *h, uint64_t step)
{
    const struct dsp_change *c = latest(h, DSP_CHANGE_RATE, "", step);
    if (c && c->step == step)
        take_rates(h, c->rates);
}

void dsp_changes_apply_quotas(struct dsp_head *h)
{
    struct dsp_config *config = &h->foundation.config;
    config->set_quotas.count = 0;
    for (size_t i = 0; i < h->changes.count; i++) {
        const struct dsp_change *c = &h->changes.items[i];
        if (c->kind == DSP_CHANGE_QUOTA && c->boundary == config->boundary)
            dsp_piecewise_add(&config->set_quotas, c->step, c->number);
    }
}

struct dsp_limit dsp_changes_limit(const struct dsp_head *h, const char *worker)
{
    const struct dsp_change *tokens = latest(h, DSP_CHANGE_MAX_TOKENS, worker, UINT64_MAX);
    const struct dsp_change *samples = latest(h, DSP_CHANGE_MICRO_BATCH, worker, UINT64_MAX);
    return (struct dsp_limit){tokens ? (uint32_t)tokens->number : 0, samples ? (uint32_t)samples->number : 0};
}

/* Making them. */

static void log_change(const struct dsp_change *c, const char *when)
{
    json_t *line = dsp_change_encode(c);
    const char *key = json_string_value(json_object_get(line, "key"));
    const json_t *value = json_object_get(line, "value");
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    if (c->kind == DSP_CHANGE_PAUSE)
        dsp_log("%s after step %" PRIu64 ", %s", c->number ? "paused" : "no longer paused", c->step - 1,
                when);
    else
        dsp_log("%s is %s from step %" PRIu64 " on, %s", key, json_is_null(value) ? "as configured" : text,
                c->step, when);
    free(text);
    json_decref(line);
}

static void record(struct dsp_head *h, const struct dsp_change *c)
{
    keep(&h->changes, c);
    log_change(c, "on request");
    dsp_journal_change(&h->journal, dsp_change_encode(c));
}

static bool is_training(const struct dsp_head *h)
{
    return h->founded && h->state == DSP_HEAD_LIVE;
}

void dsp_changes_pause(struct dsp_head *h, bool paused)
{
    if (paused == h->changes.paused)
        return;
    uint64_t committed = h->founded ? h->ledger.committed : h->progress.step;
    record(h, &(struct dsp_change){DSP_CHANGE_PAUSE, committed + 1, .number = paused});
    if (is_training(h))
        dsp_head_tell(h, (struct dsp_event){.kind = paused ? DSP_EVENT_PAUSE : DSP_EVENT_GO_ON});
}

static void set_rate(struct dsp_head *h, struct dsp_change *c, bool by_worker)
{
    c->step = h->ledger.committed + 1;
    if (by_worker && c->rates && !json_equal(c->rates, h->rates))
        dsp_log("the learning rate is %g from step %" PRIu64 " on",
                json_number_value(json_array_get(c->rates, 0)), c->step);
    take_rates(h, c->rates);
    if (by_worker)
        json_decref(c->rates);
    else
        record(h, c);
}

static enum dsp_status set_quota(struct dsp_head *h, const struct dsp_change *c, struct dsp_error *err)
{
    const struct dsp_foundation *f = &h->foundation;
    enum dsp_boundary boundary = f->config.boundary;
    uint64_t epoch = boundary == DSP_BOUNDARY_TOKENS ? f->epoch_tokens : f->data->sample_count;
    if (c->boundary != boundary)
        return dsp_fail(err, DSP_ERR_INPUT, "this job's steps close by %s, so its quota is %s",
                        dsp_boundary_names[boundary], dsp_quota_keys[boundary]);
    if (f->config.drop_last && (uint64_t)c->number > epoch)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "an epoch has only %" PRIu64 " %s, so dsparam.drop_last would drop them all", epoch,
                        dsp_boundary_names[boundary]);
    record(h, c);
    dsp_changes_apply_quotas(h);
    return DSP_OK;
}

static bool another_takes(const struct dsp_member *m, uint32_t length)
{
    const struct dsp_ledger *l = &m->head->ledger;
    for (size_t w = 0; w < l->account_count; w++)
        if (w != m->worker && l->accounts[w].caps.tokens >= length)
            return true;
    return false;
}

static enum dsp_status check_cap(const struct dsp_member *m, const struct dsp_change *c,
                                 struct dsp_error *err)
{
    const struct dsp_foundation *f = &m->head->foundation;
    uint32_t own = c->kind == DSP_CHANGE_MAX_TOKENS ? m->caps.tokens : m->caps.samples;
    uint32_t longest = DSP_MIN(DSP_MIN(f->longest, dsp_config_max_length(&f->config, DSP_MAX_STEPS)), own);
    if (c->number > own)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "worker %s joined with room for %u; to give it more, start it again with a higher cap", m->name,
            own);
    if (c->kind == DSP_CHANGE_MAX_TOKENS && c->number < longest && !another_takes(m, longest))
        return dsp_fail(err, DSP_ERR_INPUT, "no worker would be left that takes a sample of length %u",
                        longest);
    return DSP_OK;
}

static enum dsp_status set_cap(struct dsp_head *h, const struct dsp_change *c, struct dsp_error *err)
{
    const struct dsp_member *m = dsp_member_named(h, c->worker);
    if (h->foundation.config.streamed)
        return dsp_fail(err, DSP_ERR_INPUT, "a worker with a stream cuts its own micro-batches");
    if (!m || m->stage != DSP_STAGE_WORKING)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no worker named '%s'", c->worker);
    if (c->number > 0)
        DSP_TRY(check_cap(m, c, err));
    record(h, c);
    dsp_head_tell(h, (struct dsp_event){DSP_EVENT_LIMITED, .worker = m->worker,
                                        .limit = dsp_changes_limit(h, m->name)});
    return DSP_OK;
}

static enum dsp_status read_change(const struct dsp_head *h, struct dsp_change *c, const char *key,
                                   json_t *value, struct dsp_error *err)
{
    const struct dsp_foundation *f = &h->foundation;
    return dsp_change_read(c, key, value, f->config.boundary, f->manifest->n_groups, err);
}

enum dsp_status dsp_changes_set(struct dsp_head *h, const char *key, json_t *value, bool by_worker,
                                struct dsp_error *err)
{
    if (h->state >= DSP_HEAD_SAVING && !by_worker)
        return dsp_fail(err, DSP_ERR_TRAINING, "the job has ended");
    if (!h->founded || (!by_worker && !is_training(h)))
        return dsp_fail(err, DSP_ERR_TRAINING, "nothing can be set until a worker has supplied the model");
    struct dsp_change c;
    DSP_TRY(read_change(h, &c, key, value, err));
    if (c.kind == DSP_CHANGE_RATE) {
        set_rate(h, &c, by_worker);
        return DSP_OK;
    }
    if (c.kind == DSP_CHANGE_PAUSE)
        return dsp_fail(err, DSP_ERR_INPUT, "the commands for that are pause and resume");
    if (!is_training(h))
        return dsp_fail(err, DSP_ERR_TRAINING, "the job is not training");
    if (c.kind != DSP_CHANGE_QUOTA && h->foundation.config.reproducible)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "in a reproducible job, every worker's cap is dsparam.max_tokens");
    c.step = dsp_ledger_unplanned_step(&h->ledger);
    return (c.kind == DSP_CHANGE_QUOTA ? set_quota : set_cap)(h, &c, err);
}

/* Those of earlier runs. */

static enum dsp_status recall(struct dsp_head *h, const json_t *line, struct dsp_error *err)
{
    const char *key = json_string_value(json_object_get(line, "key"));
    json_t *value = json_object_get(line, "value");
    json_int_t step = json_integer_value(json_object_get(line, "step"));
    struct dsp_change c;
    if (!key || !value || step < 1)
        return dsp_fail(err, DSP_ERR_INPUT, "a change needs a \"step\" from 1, a \"key\" and a \"value\"");
    DSP_TRY(read_change(h, &c, key, value, err));
    c.step = (uint64_t)step;
    keep(&h->changes, &c);
    return DSP_OK;
}

enum dsp_status dsp_changes_recall(struct dsp_head *h, struct dsp_error *err)
{
    json_t *lines = json_array();
    enum dsp_status status = dsp_journal_recall(&h->journal, h->setup.resume, lines, err);
    for (size_t i = 0; status == DSP_OK && i < json_array_size(lines); i++)
        if (recall(h, json_array_get(lines, i), err) != DSP_OK)
            status = dsp_wrap(err, "%s:%zu", h->journal.changes.path, i + 1);
    json_decref(lines);
    DSP_TRY(status);

    dsp_changes_apply_quotas(h);
    for (size_t i = 0; i < h->changes.count; i++) {
        const struct dsp_change *c = &h->changes.items[i];
        if ((c->number || c->rates) && c == latest(h, c->kind, c->worker, UINT64_MAX))
            log_change(c, "as " DSP_CHANGES_FILE " has it");
    }
    return DSP_OK;
}
