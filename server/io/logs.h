/* The files that grow as the job goes: steps.jsonl, eval.jsonl and TensorBoard's events. They are written on
 * the disk queue, so a slow disk delays neither the loop nor the device. A failure to write is logged, and
 * does not stop the training. */
#pragma once

#include "server/io/job_dir.h"
#include "server/io/tensorboard.h"
#include "server/io/work_queue.h"
#include "server/ledger/samples.h"

struct dsp_logs {
    struct dsp_work_queue *disk;
    struct dsp_record_file steps, scores;
    struct dsp_event_file tensorboard;
};

/* Set `disk` afterwards. Close them whatever this returns, and only after that queue. */
enum dsp_status dsp_logs_open(struct dsp_logs *l, const struct dsp_job_dir *dir, struct dsp_error *err);
void dsp_logs_close(struct dsp_logs *l);

/* Appends `record` to one of the two files, and takes it over with `samples`, whose ids join the line. */
void dsp_logs_add(struct dsp_logs *l, struct dsp_record_file *file, json_t *record,
                  struct dsp_samples samples);

/* Has later lines go to TensorBoard too, as coming after so many samples. It takes over `directory`. */
void dsp_logs_begin_tensorboard(struct dsp_logs *l, char *directory, uint64_t samples);

/* The next two do disk I/O. Call them on the disk queue, or while that is idle. */

/* Removes the lines of the steps after `step`, which a rollback has undone. Returns whether that step has all
 * its `set_count` scores. If it has only some, those are removed too. */
bool dsp_logs_rewind(struct dsp_logs *l, uint64_t step, size_t set_count);

/* Makes the lines so far durable. */
void dsp_logs_sync(const struct dsp_logs *l);
