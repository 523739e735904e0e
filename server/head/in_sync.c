#include "server/head/in_sync.h"

#include <errno.h>
#include <unistd.h>

#include "common/file.h"
#include "proto/locator.h"
#include "server/exit.h"
#include "server/io/term.h"

enum dsp_status dsp_in_sync_read(struct dsp_in_sync *list, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_IN_SYNC_FILE, list->dir->path);
    json_error_t why;
    json_auto_t *found = json_load_file(path, 0, &why);
    if (!json_is_array(json_object_get(found, "copies")) && (access(path, F_OK) == 0 || errno != ENOENT))
        return dsp_fail(
            err, DSP_ERR_SYSTEM,
            "cannot read %s: %s; remove it to give up the daemons' copies, and go back to the checkpoint",
            path, found ? "it lists no copies" : why.text);
    list->written = json_pack("{sb sO*}", "replaceable", true, "copies", json_object_get(found, "copies"));
    list->wanted = json_incref(list->written);
    list->allows_successor = true;
    return DSP_OK;
}

void dsp_in_sync_close(struct dsp_in_sync *list)
{
    json_decref(list->wanted);
    json_decref(list->written);
}

/* Reading it. */

static json_t *id_text(uint64_t id)
{
    return json_sprintf("%016" PRIx64, id);
}

/* It takes over `value`. */
static bool has(const struct dsp_in_sync *list, size_t shard, const char *key, json_t *value)
{
    const json_t *versions[] = {list->wanted, list->written};
    bool found = false;
    for (size_t v = 0; v < DSP_COUNT_OF(versions); v++) {
        size_t i;
        json_t *copy;
        json_array_foreach(json_object_get(versions[v], "copies"), i, copy)
            found |= json_integer_value(json_object_get(copy, "shard")) == (json_int_t)shard &&
                     json_equal(json_object_get(copy, key), value);
    }
    json_decref(value);
    return found;
}

bool dsp_in_sync_has_copy(const struct dsp_in_sync *list, size_t shard, uint64_t id)
{
    return has(list, shard, "id", id_text(id));
}

bool dsp_in_sync_has_daemon(const struct dsp_in_sync *list, size_t shard, size_t daemon)
{
    return has(list, shard, "daemon", json_integer((json_int_t)daemon));
}

/* Writing it. */

static enum dsp_status write_list(struct dsp_in_sync *list, struct dsp_error *err)
{
    const struct dsp_job_dir *dir = list->dir;
    bool is_replaceable = json_is_true(json_object_get(list->writing, "replaceable"));
    if (list->allows_successor && !is_replaceable)
        DSP_TRY(dsp_term_forbid_successor(dir->path, dir->term, err));
    list->allows_successor &= is_replaceable;

    DSP_AUTOFREE char *path = dsp_job_dir_file(dir, DSP_IN_SYNC_FILE);
    DSP_AUTOFREE char *text = json_dumps(list->writing, JSON_INDENT(1));
    DSP_TRY(dsp_file_write(path, 0666, text, err));

    if (!list->allows_successor && is_replaceable)
        DSP_TRY(dsp_term_allow_successor(dir->path, dir->term, err));
    list->allows_successor = is_replaceable;
    return DSP_OK;
}

/* The directory is read even after a write that has worked, since an NFS client may have gone through a
 * term's directory that it only remembers. */
static void use_disk(void *context)
{
    struct dsp_in_sync *list = context;
    list->error.code = list->writing ? write_list(list, &list->error) : DSP_OK;
    if (list->shows_life)
        dsp_term_show_life(list->dir->path, list->dir->term);
    list->has_successor =
        list->error.code == DSP_ERR_LOST || dsp_term_latest(list->dir->path) > list->dir->term;
}

static void begin(struct dsp_in_sync *list);

/* A head that has been replaced has nothing left to do, and any of its threads may be stuck. */
static void on_used(void *context)
{
    struct dsp_in_sync *list = context;
    if (list->has_successor)
        _Exit(dsp_daemon_exit_status(
            DSP_ERR_LOST, &(struct dsp_error){DSP_ERR_LOST, "another head has taken over the job"}));
    json_t *tried = list->writing;
    list->is_busy = false;
    list->writing = NULL;
    if (tried && list->error.code != DSP_OK) {
        dsp_error_prefix(&list->error, "training waits until the list of copies is written");
    } else if (tried) {
        json_decref(list->written);
        list->written = json_incref(tried);
    }
    if (tried)
        dsp_disk_watch_report(list->watch, DSP_DISK_IN_SYNC, &list->error);
    json_decref(tried);
    if (list->error.code == DSP_OK && list->wanted != list->written)
        begin(list);
    if (tried)
        dsp_events_deliver(list->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void begin(struct dsp_in_sync *list)
{
    if (list->is_busy)
        return;
    list->is_busy = true;
    list->shows_life = !list->is_cut_off;
    list->writing = list->wanted != list->written ? json_incref(list->wanted) : NULL;
    dsp_work_queue_submit(list->disk, use_disk, on_used, list);
}

void dsp_in_sync_on_tick(struct dsp_in_sync *list)
{
    begin(list);
}

static json_t *describe(size_t shard, struct dsp_copy copy)
{
    return json_pack("{sI sI so}", "shard", (json_int_t)shard, "daemon", (json_int_t)copy.daemon, "id",
                     id_text(copy.id));
}

/* With the update on the workers, a copy has nothing to lose. The job needs only the one of shard 0 that
 * makes the head's commits depend on another daemon. */
void dsp_in_sync_update(struct dsp_in_sync *list, const struct dsp_shards *shards)
{
    json_t *copies = json_array();
    bool is_replaceable = true;
    for (size_t shard = 0; shard < (shards->model.update_on_workers ? 1 : shards->used); shard++) {
        struct dsp_copy primary = shards->primaries[shard].copy;
        const struct dsp_replica *replica = &shards->replicas[shard];
        json_array_append_new(copies, describe(shard, primary));
        if (replica->content == DSP_REPLICA_IN_SYNC)
            json_array_append_new(copies, describe(shard, replica->copy));
        is_replaceable &= primary.daemon != 0 || replica->content == DSP_REPLICA_IN_SYNC;
    }
    json_auto_t *now = json_pack("{sb so}", "replaceable", is_replaceable, "copies", copies);
    if (json_equal(now, list->wanted))
        return;
    json_decref(list->wanted);
    list->wanted = json_incref(now);
    begin(list);
}
