#include "server/io/logs.h"

#include "common/log.h"
#include "server/io/json.h"

#define RECORD_BYTES 2048 /* About what a line takes before it is made into text. */

enum dsp_status dsp_logs_open(struct dsp_logs *l, const struct dsp_job_dir *dir, struct dsp_error *err)
{
    *l = (struct dsp_logs){.steps = {dsp_job_dir_file(dir, DSP_STEPS_FILE), .fd = -1},
                           .scores = {dsp_job_dir_file(dir, DSP_SCORES_FILE), .fd = -1},
                           .tensorboard.file.fd = -1};
    return dsp_record_file_open(&l->steps, err);
}

void dsp_logs_close(struct dsp_logs *l)
{
    dsp_record_file_close(&l->steps);
    dsp_record_file_close(&l->scores);
    dsp_record_file_close(&l->tensorboard.file);
}

bool dsp_logs_rewind(struct dsp_logs *l, uint64_t step, size_t set_count)
{
    dsp_record_file_rewind(&l->steps, step);
    bool scored = dsp_record_file_rewind(&l->scores, step) >= set_count;
    if (!scored && step > 0)
        dsp_record_file_rewind(&l->scores, step - 1);
    return scored;
}

/* Returns how many bytes are kept for a later try. If there are any, `err` says why. */
static size_t check_files(const struct dsp_logs *l, struct dsp_error *err)
{
    const struct dsp_record_file *files[] = {&l->scores, &l->steps};
    size_t kept = 0;
    for (size_t i = 0; i < DSP_COUNT_OF(files); i++)
        if (dsp_record_file_check(files[i], err) != DSP_OK)
            kept += files[i]->size;
    return kept;
}

enum dsp_status dsp_logs_sync(struct dsp_logs *l, struct dsp_error *err)
{
    dsp_record_file_sync(&l->steps);
    dsp_record_file_sync(&l->scores);
    dsp_event_file_sync(&l->tensorboard);
    err->code = DSP_OK;
    check_files(l, err);
    return err->code;
}

/* One item of the disk queue: a new line or, if `record` is NULL, another try at those that are kept. */
struct line {
    struct dsp_logs *logs;
    struct dsp_record_file *file;
    json_t *record;
    struct dsp_samples samples;
    size_t queued_bytes, kept_bytes;
    uint64_t syncs_step; /* 0 unless it is for dsp_logs_begin_sync(). */
    struct dsp_error error;
};

char *dsp_logs_line(json_t *record, const struct dsp_samples *samples)
{
    json_auto_t *line = json_copy(record);
    json_auto_t *ids = json_array();
    for (size_t i = 0; i < samples->count; i++)
        json_array_append_new(ids, json_integer(samples->items[i].id));
    if (samples->count > 0)
        json_object_set(line, "sample_ids", ids);
    return dsp_json_line(line);
}

static void append(struct line *line)
{
    dsp_record_file_append_line(line->file, dsp_logs_line(line->record, &line->samples));
    (line->file == &line->logs->steps ? dsp_event_file_add_step
                                      : dsp_event_file_add_score)(&line->logs->tensorboard, line->record);
    json_decref(line->record);
    dsp_samples_free(&line->samples);
}

static void write_line(void *context)
{
    struct line *line = context;
    if (line->record)
        append(line);
    else
        dsp_logs_sync(line->logs, &line->error);
    line->kept_bytes = check_files(line->logs, &line->error);
}

/* A backlog on a disk that is only slow passes by itself, and is not worth a word. */
static void report_backlog(const struct dsp_logs *l)
{
    bool has_stalled = dsp_disk_watch_has(l->watch, DSP_DISK_STALL);
    const struct dsp_error *cause = &l->watch->troubles[has_stalled ? DSP_DISK_STALL : DSP_DISK_LOGS];
    struct dsp_error backlog = {0};
    if (has_stalled ? dsp_logs_are_backlogged(l) : l->kept_bytes > DSP_BACKLOG_BYTES)
        dsp_error_set(&backlog, cause->code, "training waits, because %zu MiB of lines are unwritten: %s",
                      DSP_BACKLOG_BYTES >> 20, cause->text);
    dsp_disk_watch_report(l->watch, DSP_DISK_BACKLOG, &backlog);
}

static void on_written(void *context)
{
    DSP_AUTOFREE struct line *line = context;
    struct dsp_logs *l = line->logs;
    bool was_backlogged = dsp_logs_are_backlogged(l);
    l->queued_bytes -= line->queued_bytes;
    l->kept_bytes = line->kept_bytes;
    l->is_syncing &= line->syncs_step == 0;
    if (line->syncs_step > 0 && line->error.code == DSP_OK)
        l->synced_step = line->syncs_step;
    if (line->error.code != DSP_OK)
        dsp_error_prefix(&line->error, "lines are kept in memory until they can be written");
    dsp_disk_watch_report(l->watch, DSP_DISK_LOGS, &line->error);
    report_backlog(l);
    if (was_backlogged != dsp_logs_are_backlogged(l))
        l->watch->wake(l->watch->owner);
}

void dsp_logs_add(struct dsp_logs *l, struct dsp_record_file *file, json_t *record,
                  struct dsp_samples samples)
{
    struct line line = {l, file, record, samples,
                        .queued_bytes = RECORD_BYTES + samples.count * sizeof *samples.items};
    l->queued_bytes += line.queued_bytes;
    dsp_work_queue_submit(l->disk, write_line, on_written, dsp_duplicate(&line, sizeof line));
}

void dsp_logs_retry(struct dsp_logs *l)
{
    report_backlog(l);
    if (dsp_disk_watch_has(l->watch, DSP_DISK_LOGS) && !dsp_disk_watch_has(l->watch, DSP_DISK_STALL))
        dsp_work_queue_submit(l->disk, write_line, on_written,
                              dsp_duplicate(&(struct line){.logs = l}, sizeof(struct line)));
}

void dsp_logs_begin_sync(struct dsp_logs *l, uint64_t step)
{
    if (l->is_syncing || step <= l->synced_step)
        return;
    l->is_syncing = true;
    dsp_work_queue_submit(l->disk, write_line, on_written,
                          dsp_duplicate(&(struct line){l, .syncs_step = step}, sizeof(struct line)));
}

uint64_t dsp_logs_last_kept(const struct dsp_record_file *file, const char *key)
{
    json_auto_t *line = file->last_kept ? json_loads(file->last_kept, 0, NULL) : NULL;
    return (uint64_t)json_integer_value(json_object_get(line, key));
}

struct continuation {
    struct dsp_logs *logs;
    uint64_t step, scored_step;
    json_t *records;
};

static void warn_of_gap(const struct dsp_record_file *f, uint64_t last_step, uint64_t step)
{
    if (last_step < step)
        dsp_warn("%s lacks lines after step %" PRIu64 " and up to step %" PRIu64
                 "; they were lost with a head, or when the job went back",
                 f->path, last_step, step);
}

static uint64_t step_of(const json_t *record)
{
    return (uint64_t)json_integer_value(json_object_get(record, "step"));
}

/* The file has been rewound. Returns the step of its last line. */
static uint64_t add_missing_steps(struct dsp_record_file *steps, const json_t *records)
{
    uint64_t last_step = dsp_logs_last_kept(steps, "step");
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *record = json_array_get(records, i);
        if (step_of(record) <= last_step)
            continue;
        json_int_t count = DSP_MAX(json_integer_value(json_object_get(record, "local_steps")), 1);
        warn_of_gap(steps, last_step, step_of(record) - (uint64_t)count);
        dsp_record_file_append_line(steps, dsp_json_line(record));
        last_step = step_of(record);
    }
    return last_step;
}

bool dsp_logs_mend(struct dsp_logs *l, uint64_t step, size_t set_count, const json_t *steps,
                   const json_t *scores)
{
    dsp_record_file_rewind(&l->steps, step);
    add_missing_steps(&l->steps, steps);

    /* The file may end with only some of a step's scores. */
    size_t present = dsp_record_file_rewind(&l->scores, step);
    uint64_t last_step = dsp_logs_last_kept(&l->scores, "step");
    size_t to_skip = last_step < step ? dsp_record_file_rewind(&l->scores, last_step) : present;
    for (size_t i = 0; i < json_array_size(scores); i++) {
        const json_t *score = json_array_get(scores, i);
        if (step_of(score) == last_step && to_skip > 0)
            to_skip--;
        else if (step_of(score) >= last_step)
            dsp_record_file_append_line(&l->scores, dsp_json_line(score));
    }
    if (present > 0 && present < set_count && step > 0)
        dsp_record_file_rewind(&l->scores, step - 1);
    return present >= set_count;
}

static void continue_files(void *context)
{
    struct continuation *c = context;
    struct dsp_record_file *steps = &c->logs->steps;
    dsp_logs_rewind(c->logs, c->step, SIZE_MAX);
    warn_of_gap(steps, add_missing_steps(steps, c->records), c->step);
    warn_of_gap(&c->logs->scores, dsp_logs_last_kept(&c->logs->scores, "step"), c->scored_step);
    json_decref(c->records);
}

void dsp_logs_continue(struct dsp_logs *l, uint64_t step, uint64_t scored_step, json_t *records)
{
    struct continuation c = {l, step, scored_step, records};
    dsp_work_queue_submit(l->disk, continue_files, free, dsp_duplicate(&c, sizeof c));
}

struct beginning {
    struct dsp_event_file *file;
    char *directory;
    uint64_t samples;
};

static void begin_event_file(void *context)
{
    struct beginning *b = context;
    dsp_event_file_begin(b->file, b->directory, b->samples);
    free(b->directory);
}

void dsp_logs_begin_tensorboard(struct dsp_logs *l, char *directory, uint64_t samples)
{
    struct beginning b = {&l->tensorboard, directory, samples};
    dsp_work_queue_submit(l->disk, begin_event_file, free, dsp_duplicate(&b, sizeof b));
}
