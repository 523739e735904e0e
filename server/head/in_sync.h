/* The list of the copies that have every step, which the head keeps in the job directory.
 *
 * A step is seen only once every listed copy holds it, so the next head can believe any of them, and no
 * other. To go on without a copy, a head must first write the list again. A head that has been replaced
 * cannot (io/term.h), and its successor has taken one of the listed copies from it. So it can commit nothing,
 * and it exits when it finds that out. */
#pragma once

#include <jansson.h>

#include "server/head/shards.h"
#include "server/io/disk_watch.h"
#include "server/io/job_dir.h"

struct dsp_in_sync {
    const struct dsp_job_dir *dir;
    struct dsp_events *events;
    struct dsp_disk_watch *watch;
    struct dsp_work_queue *disk;

    /* Each has `copies`, a list of {"shard", "daemon", "id"}, and says whether the head is `replaceable`. */
    json_t *wanted, *written;
    bool is_cut_off; /* The head seems to be, and so lets its term go without a sign of life. */

    /* The disk queue has these while it `is_busy`. */
    bool is_busy;
    json_t *writing; /* NULL if it only looks for a successor. */
    bool shows_life, allows_successor, has_successor;
    struct dsp_error error;
};

/* Reads the last head's list, which is empty if there is none. */
enum dsp_status dsp_in_sync_read(struct dsp_in_sync *list, struct dsp_error *err);
void dsp_in_sync_close(struct dsp_in_sync *list);

/* Has the list say what the shard table now does. The job is woken when that is written. */
void dsp_in_sync_update(struct dsp_in_sync *list, const struct dsp_shards *shards);

/* Call it every second or so. It tries again what has failed, gives a sign of life, and looks for a
 * successor. */
void dsp_in_sync_on_tick(struct dsp_in_sync *list);

static inline bool dsp_in_sync_is_written(const struct dsp_in_sync *list)
{
    return list->wanted == list->written && !list->writing;
}

/* Whether that copy of the shard holds every step that has been seen; and whether that daemon had one that
 * did. A copy counts from when it is wanted on the list until it is no longer written there. */
bool dsp_in_sync_has_copy(const struct dsp_in_sync *list, size_t shard, uint64_t id);
bool dsp_in_sync_has_daemon(const struct dsp_in_sync *list, size_t shard, size_t daemon);
