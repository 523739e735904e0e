/* The operators' changes to a job, and changes.jsonl, where they are kept.
 *
 * Each change bears the step from which it applies, and is kept apart from the checkpoints. So a rollback
 * undoes none of them: however the job died, it meets its later changes again at the same steps.
 *
 * A change takes effect at once, so that a job can be paused or slowed even when its disk is full. It is
 * acknowledged only once it is written. Until then, the disk's watch has it as a trouble. */
#pragma once

#include "server/head/change.h"
#include "server/head/events.h"
#include "server/io/disk_watch.h"
#include "server/io/record_file.h"
#include "server/ledger/events.h"

struct dsp_change_log {
    struct dsp_events *events;
    struct dsp_disk_watch *watch;
    struct dsp_work_queue *disk;
    struct dsp_record_file file;

    struct dsp_change *items; /* Oldest first. */
    size_t count, capacity;
    bool paused;

    size_t appended;        /* How many of them `file` has been given. */
    size_t written;         /* How many are on disk. */
    json_t *writing;        /* The lines that the disk queue has, or NULL. */
    struct dsp_error error; /* Of that write. */
};

/* Reads the changes of earlier runs. `group_count` is 0 if the job has no model yet. */
enum dsp_status dsp_change_log_read(struct dsp_change_log *log, size_t group_count, struct dsp_error *err);
void dsp_change_log_close(struct dsp_change_log *log);

/* Takes over the change's rates. */
void dsp_change_log_add(struct dsp_change_log *log, const struct dsp_change *c);

/* Starts to write the changes that are not on disk, including any that failed before. Each write ends in
 * DSP_HEAD_CHANGES_WRITTEN. */
void dsp_change_log_flush(struct dsp_change_log *log);

/* The change of rate that begins at exactly this step, or NULL. From then on that rate is part of the job's
 * state, which a worker may change in turn. */
const struct dsp_change *dsp_change_log_rate_at(const struct dsp_change_log *log, uint64_t step);
struct dsp_limit dsp_change_log_limit(const struct dsp_change_log *log, const char *worker);
void dsp_change_log_apply_quotas(const struct dsp_change_log *log, struct dsp_config *config);
