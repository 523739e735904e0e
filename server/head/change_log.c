#include "server/head/change_log.h"

#include "common/file.h"
#include "common/log.h"
#include "proto/locator.h"

static void append(struct dsp_change_log *log, const struct dsp_change *c)
{
    log->items = dsp_reserve(log->items, &log->capacity, log->count + 1, sizeof *c);
    log->items[log->count++] = *c;
    if (c->kind == DSP_CHANGE_PAUSE)
        log->paused = c->number;
}

void dsp_change_log_close(struct dsp_change_log *log)
{
    for (size_t i = 0; i < log->count; i++)
        json_decref(log->items[i].rates);
    free(log->items);
    dsp_record_file_close(&log->file);
}

/* What is in force. */

/* The newest change of that kind that applies to `step`, or NULL. `worker` is empty except for a cap. */
static const struct dsp_change *latest(const struct dsp_change_log *log, enum dsp_change_kind kind,
                                       const char *worker, uint64_t step)
{
    for (size_t i = log->count; i-- > 0;) {
        const struct dsp_change *c = &log->items[i];
        if (c->kind == kind && c->step <= step && strcmp(c->worker, worker) == 0)
            return c;
    }
    return NULL;
}

const struct dsp_change *dsp_change_log_rate_at(const struct dsp_change_log *log, uint64_t step)
{
    const struct dsp_change *c = latest(log, DSP_CHANGE_RATE, "", step);
    return c && c->step == step ? c : NULL;
}

struct dsp_limit dsp_change_log_limit(const struct dsp_change_log *log, const char *worker)
{
    const struct dsp_change *tokens = latest(log, DSP_CHANGE_MAX_TOKENS, worker, UINT64_MAX);
    const struct dsp_change *samples = latest(log, DSP_CHANGE_MICRO_BATCH, worker, UINT64_MAX);
    return (struct dsp_limit){tokens ? (uint32_t)tokens->number : 0, samples ? (uint32_t)samples->number : 0};
}

void dsp_change_log_apply_quotas(const struct dsp_change_log *log, struct dsp_config *config)
{
    config->set_quotas.count = 0;
    for (size_t i = 0; i < log->count; i++)
        if (log->items[i].kind == DSP_CHANGE_QUOTA && log->items[i].boundary == config->boundary)
            dsp_piecewise_add(&config->set_quotas, log->items[i].step, log->items[i].number);
}

/* Writing. */

static void announce(const struct dsp_change *c, const char *source)
{
    json_auto_t *line = dsp_change_encode(c);
    const char *key = json_string_value(json_object_get(line, "key"));
    const json_t *value = json_object_get(line, "value");
    DSP_AUTOFREE char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    if (c->kind == DSP_CHANGE_PAUSE)
        dsp_log("%s after step %" PRIu64 ", %s", c->number ? "paused" : "no longer paused", c->step - 1,
                source);
    else
        dsp_log("%s is %s from step %" PRIu64 " on, %s", key, json_is_null(value) ? "as configured" : text,
                c->step, source);
}

void dsp_change_log_add(struct dsp_change_log *log, const struct dsp_change *c)
{
    append(log, c);
    announce(c, "on request");
}

/* Rates are written in full, since they must come back exact. */
static void write_lines(void *change_log)
{
    struct dsp_change_log *log = change_log;
    for (size_t i = 0; i < json_array_size(log->writing); i++)
        dsp_record_file_append_line(&log->file, json_dumps(json_array_get(log->writing, i), JSON_COMPACT));
    dsp_record_file_sync(&log->file);
    log->error.code = dsp_record_file_check(&log->file, &log->error);
    if (log->error.code == DSP_OK)
        dsp_directory_sync_entry(log->file.path);
    else
        dsp_error_prefix(
            &log->error,
            "the change is in effect, but a restart would lose it until the head has written it");
}

static void on_written(void *change_log)
{
    struct dsp_change_log *log = change_log;
    struct dsp_error error = log->error;
    json_decref(log->writing);
    log->writing = NULL;
    dsp_disk_watch_report(log->watch, DSP_DISK_CHANGES, &error);
    if (error.code == DSP_OK) {
        log->written = log->appended;
        dsp_change_log_flush(log);
    }
    dsp_events_deliver(log->events, (struct dsp_head_event){DSP_HEAD_CHANGES_WRITTEN, .error = &error});
}

void dsp_change_log_flush(struct dsp_change_log *log)
{
    if (log->writing || log->written == log->count)
        return;
    log->writing = json_array();
    while (log->appended < log->count)
        json_array_append_new(log->writing, dsp_change_encode(&log->items[log->appended++]));
    dsp_work_queue_submit(log->disk, write_lines, on_written, log);
}

/* Reading. */

static enum dsp_status read_line(struct dsp_change_log *log, const char *text, size_t size,
                                 size_t group_count, struct dsp_error *err)
{
    json_error_t fault;
    json_auto_t *line = json_loadb(text, size, 0, &fault);
    json_t *value = json_object_get(line, "value");
    const char *key = json_string_value(json_object_get(line, "key"));
    json_int_t step = json_integer_value(json_object_get(line, "step"));
    struct dsp_change c;
    if (!key || !value || step < 1)
        return dsp_fail(err, DSP_ERR_INPUT, "%s",
                        line ? "a change needs a \"step\" from 1, a \"key\" and a \"value\"" : fault.text);
    size_t groups = group_count ? group_count : DSP_MAX(json_array_size(value), 1);
    DSP_TRY(dsp_change_read(&c, key, value, DSP_BOUNDARY_SAMPLES, groups, err));
    c.step = (uint64_t)step;
    append(log, &c);
    return DSP_OK;
}

enum dsp_status dsp_change_log_read(struct dsp_change_log *log, size_t group_count, struct dsp_error *err)
{
    if (access(log->file.path, F_OK) != 0)
        return DSP_OK;
    dsp_record_file_rewind(&log->file, UINT64_MAX); /* A crash may have left half a line. */
    DSP_AUTOFREE char *text = NULL;
    DSP_TRY(dsp_file_read(log->file.path, (size_t)log->file.base, &text, NULL, err));
    for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1)
        if (read_line(log, line, (size_t)(end - line), group_count, err) != DSP_OK)
            return dsp_wrap(err, "%s:%zu", log->file.path, log->count + 1);

    log->written = log->appended = log->count;
    for (size_t i = 0; i < log->count; i++) {
        const struct dsp_change *c = &log->items[i];
        if ((c->number || c->rates) && c == latest(log, c->kind, c->worker, UINT64_MAX))
            announce(c, "as " DSP_CHANGES_FILE " has it");
    }
    return DSP_OK;
}
