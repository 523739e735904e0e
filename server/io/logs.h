/* The files that grow as the job goes: steps.jsonl, eval.jsonl and TensorBoard's events. They are written on
 * the disk queue, so a slow disk delays neither the loop nor the device. Lines that cannot be written are
 * kept until they can, and training goes on unless there are too many. Nothing waits for TensorBoard. */
#pragma once

#include "server/io/disk_watch.h"
#include "server/io/job_dir.h"
#include "server/io/tensorboard.h"
#include "server/ledger/samples.h"

#ifndef DSP_BACKLOG_BYTES /* The simulator makes it tiny. */
#define DSP_BACKLOG_BYTES ((size_t)16 << 20)
#endif

struct dsp_logs {
    struct dsp_work_queue *disk;
    struct dsp_disk_watch *watch;
    size_t queued_bytes; /* About how much memory the lines take that the disk queue has yet to try. */
    size_t kept_bytes;   /* Of those that it has failed to write. */

    uint64_t synced_step; /* The steps up to it have their lines on disk, and those before it their scores. */
    bool is_syncing;

    /* Only the disk queue touches these. */
    struct dsp_record_file steps, scores;
    struct dsp_event_file tensorboard;
};

/* Set `disk` and `watch` afterwards. Close them whatever this returns, and only after that queue. */
enum dsp_status dsp_logs_open(struct dsp_logs *l, const struct dsp_job_dir *dir, struct dsp_error *err);
void dsp_logs_close(struct dsp_logs *l);

/* Appends `record` to one of the two files, and takes it over with `samples`, whose ids join the line. */
void dsp_logs_add(struct dsp_logs *l, struct dsp_record_file *file, json_t *record,
                  struct dsp_samples samples);

/* The text of such a line. Release it with free(). */
char *dsp_logs_line(json_t *record, const struct dsp_samples *samples);

/* Has the lines so far made durable, and `synced_step` then raised to `step`. */
void dsp_logs_begin_sync(struct dsp_logs *l, uint64_t step);

/* A whole number from the last line that a rewind has left in the file, or 0. */
uint64_t dsp_logs_last_kept(const struct dsp_record_file *file, const char *key);

/* Makes the logs end at `step`. Later lines are removed, and those of `records` that are missing are added.
 * It takes over that list. It warns if a step still has no line, or the scores end before `scored_step`. */
void dsp_logs_continue(struct dsp_logs *l, uint64_t step, uint64_t scored_step, json_t *records);

/* Has later lines go to TensorBoard too, as coming after so many samples. It takes over `directory`. */
void dsp_logs_begin_tensorboard(struct dsp_logs *l, char *directory, uint64_t samples);

/* Tries again to write the lines that are kept, if there are any. */
void dsp_logs_retry(struct dsp_logs *l);

/* Whether commits must wait for the disk, so that lines do not use up the memory. The watch's owner is woken
 * when that ends. */
static inline bool dsp_logs_are_backlogged(const struct dsp_logs *l)
{
    return l->queued_bytes + l->kept_bytes > DSP_BACKLOG_BYTES;
}

/* The next three do disk I/O. Call them on the disk queue, or while that is idle. */

/* Removes the lines of the steps after `step`, which a rollback has undone. Returns whether that step has all
 * its `set_count` scores. If it has only some, those are removed too. */
bool dsp_logs_rewind(struct dsp_logs *l, uint64_t step, size_t set_count);

/* The same, but it first adds whichever of these lines the files lack. Each is a list of records, in order.
 */
bool dsp_logs_mend(struct dsp_logs *l, uint64_t step, size_t set_count, const json_t *steps,
                   const json_t *scores);

/* Makes all lines so far durable, or fails. */
enum dsp_status dsp_logs_sync(struct dsp_logs *l, struct dsp_error *err);
