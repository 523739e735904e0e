#include "server/io/logs.h"

#include "server/io/json.h"

enum dsp_status dsp_logs_open(struct dsp_logs *l, const struct dsp_job_dir *dir, struct dsp_error *err)
{
    *l = (struct dsp_logs){.steps = {dsp_job_dir_file(dir, DSP_STEPS_FILE), .fd = -1},
                           .scores = {dsp_job_dir_file(dir, DSP_SCORES_FILE), .fd = -1},
                           .tensorboard.file.fd = -1};
    int fault = dsp_record_file_open(&l->steps);
    return fault ? dsp_fail(err, DSP_ERR_SYSTEM, "cannot write %s: %s", l->steps.path, strerror(fault))
                 : DSP_OK;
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

void dsp_logs_sync(const struct dsp_logs *l)
{
    dsp_record_file_sync(&l->steps);
    dsp_record_file_sync(&l->scores);
    dsp_record_file_sync(&l->tensorboard.file);
}

struct line {
    struct dsp_logs *logs;
    struct dsp_record_file *file;
    json_t *record;
    struct dsp_samples samples;
};

static void write_line(void *context)
{
    struct line *line = context;
    if (line->samples.count > 0) {
        json_t *ids = json_array();
        for (size_t i = 0; i < line->samples.count; i++)
            json_array_append_new(ids, json_integer(line->samples.items[i].id));
        json_object_set_new(line->record, "sample_ids", ids);
    }
    dsp_record_file_append_line(line->file, dsp_json_line(line->record));
    (line->file == &line->logs->steps ? dsp_event_file_add_step
                                      : dsp_event_file_add_score)(&line->logs->tensorboard, line->record);
    json_decref(line->record);
    dsp_samples_free(&line->samples);
}

void dsp_logs_add(struct dsp_logs *l, struct dsp_record_file *file, json_t *record,
                  struct dsp_samples samples)
{
    struct line line = {l, file, record, samples};
    dsp_work_queue_submit(l->disk, write_line, free, dsp_duplicate(&line, sizeof line));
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
