#include "server/io/job_dir.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/file.h"
#include "common/log.h"
#include "proto/job_state.h"
#include "server/checkpoint/directory.h"
#include "server/io/tensorboard.h"
#include "server/io/term.h"

#define ENDED_HEAD_WAIT_S 5

#define HIDDEN_STATUS_FILE DSP_STATUS_FILE ".last"

char *dsp_job_dir_file(const struct dsp_job_dir *d, const char *name)
{
    return dsp_format("%s/%s", d->root, name);
}

static void remove_file(const struct dsp_job_dir *d, const char *name)
{
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, name);
    unlink(path);
}

static bool rename_file(const struct dsp_job_dir *d, const char *name, const char *new_name)
{
    DSP_AUTOFREE char *from = dsp_job_dir_file(d, name), *to = dsp_job_dir_file(d, new_name);
    return rename(from, to) == 0;
}

/* A daemon's lock goes when it dies, unless its whole host dies and the directory is on NFS: version 4 keeps
 * the lock until that host's lease runs out, and version 3 until the host has rebooted. Such a lock cannot be
 * told from that of a head that is only cut off, so only a job with replicas breaks it. Any other leaves that
 * to the operator.
 *
 * A head that has written its last status is about to exit, and is worth waiting for. */
static enum dsp_status take_lock(struct dsp_job_dir *d, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, DSP_LOCK_FILE),
                      *status = dsp_job_dir_file(d, DSP_STATUS_FILE);
    d->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (d->lock < 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot write in the job directory %s: %m", d->path);
    double until_s = dsp_now_s() + ENDED_HEAD_WAIT_S;
    while (flock(d->lock, LOCK_EX | LOCK_NB) != 0 && access(status, F_OK) == 0 && dsp_now_s() < until_s)
        usleep(10000);
    if (flock(d->lock, LOCK_EX | LOCK_NB) == 0)
        return DSP_OK;
    if (errno == EWOULDBLOCK)
        return dsp_fail(
            err, DSP_ERR_LOST,
            "another dsparamd is using the job directory %s; dsctl status shows that job, and dsrun --join "
            "adds "
            "workers to it. Only if its host has died, and NFS has kept the lock, remove " DSP_LOCK_FILE
            " from the directory",
            d->path);
    dsp_warn("cannot lock %s (%m), so nothing keeps a second daemon out of it", d->path);
    return DSP_OK;
}

static enum dsp_status load_key(struct dsp_job_dir *d, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, DSP_KEY_FILE);
    struct stat found;
    if (stat(path, &found) != 0)
        DSP_TRY(dsp_key_create(path, err));
    else if ((found.st_mode & 077) && chmod(path, 0600) != 0)
        dsp_warn("other users can read %s, and its mode cannot be changed: %m", path);
    return dsp_key_read(path, &d->key, err);
}

static enum dsp_status refuse_earlier_results(const struct dsp_job_dir *d, struct dsp_error *err)
{
    static const char *const results[] = {DSP_STEPS_FILE, DSP_SCORES_FILE,
                                          DSP_MODEL_DIR "/model.safetensors"};
    for (size_t i = 0; i < DSP_COUNT_OF(results) && dsp_checkpoint_dir_is_empty(d->checkpoints); i++) {
        DSP_AUTOFREE char *result = dsp_job_dir_file(d, results[i]);
        struct stat found;
        if (stat(result, &found) == 0 && found.st_size > 0)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "%s is from an earlier job that has no checkpoint, and would be overwritten; "
                            "choose another --job-dir",
                            result);
    }
    return DSP_OK;
}

/* Gives the name to a copy of the file, so that whoever has it open writes to nothing. */
static enum dsp_status renew_file(const char *path, struct dsp_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? DSP_OK : dsp_fail(err, DSP_ERR_SYSTEM, "cannot read %s: %m", path);
    struct dsp_draft copy;
    enum dsp_status status = dsp_draft_open(&copy, path, 0666, err);
    char block[1 << 14];
    for (ssize_t got = 1; status == DSP_OK && got > 0 && !copy.fault;) {
        if ((got = read(fd, block, sizeof block)) < 0)
            copy.fault = errno;
        dsp_draft_write(&copy, block, (size_t)DSP_MAX(got, 0));
    }
    close(fd);
    return status == DSP_OK ? dsp_draft_publish(&copy, err) : status;
}

/* Nothing waits for TensorBoard, so a failure is only logged. A link may lead to other jobs' events. */
static void renew_event_files(const struct dsp_job_dir *d)
{
    DSP_AUTOFREE char *events = dsp_job_dir_file(d, DSP_TENSORBOARD_DIR);
    FTS *tree = fts_open((char *[]){events, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    struct dsp_error err;
    for (const FTSENT *entry; tree && (entry = fts_read(tree));)
        if (entry->fts_info == FTS_F && fnmatch("*" DSP_EVENT_FILE_SUFFIX, entry->fts_name, 0) == 0 &&
            renew_file(entry->fts_path, &err) != DSP_OK)
            dsp_warn("the last head may still add to TensorBoard's events: %s", err.text);
    if (tree)
        fts_close(tree);
}

/* Any other file that a head has open is a draft, which it can no longer publish. The lock goes last, so that
 * a head which dies before this is done can only be followed by another that takes over. */
static enum dsp_status shut_out_last_head(struct dsp_job_dir *d, struct dsp_error *err)
{
    static const char *const logs[] = {DSP_STEPS_FILE, DSP_SCORES_FILE, DSP_CHANGES_FILE};
    for (size_t i = 0; i < DSP_COUNT_OF(logs); i++) {
        DSP_AUTOFREE char *path = dsp_job_dir_file(d, logs[i]);
        DSP_TRY(renew_file(path, err));
    }
    renew_event_files(d);
    d->has_taken_over = true;
    dsp_log("has taken the job over from a head that may still be running");
    close(d->lock);
    remove_file(d, DSP_CONTROL_FILE);
    remove_file(d, DSP_LOCK_FILE);
    return take_lock(d, err);
}

static void set_root(struct dsp_job_dir *d, char *root)
{
    free(d->root);
    free(d->checkpoints);
    d->root = root;
    d->checkpoints = dsp_job_dir_file(d, DSP_CHECKPOINTS_DIR);
}

/* No copy will have this head's steps, and nobody may take it for the last term's head, and replace it. */
static enum dsp_status end_replicas(const struct dsp_job_dir *d, uint64_t last_term, struct dsp_error *err)
{
    DSP_AUTOFREE char *list = dsp_job_dir_file(d, DSP_IN_SYNC_FILE),
                      *status = dsp_job_dir_file(d, DSP_STATUS_FILE);
    if (access(list, F_OK) == 0 && access(status, F_OK) != 0)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the job's last head had replicas and has died, so its daemons may have steps that no "
            "checkpoint has; give --replicas 2, or remove %s to give those up",
            list);
    unlink(list);
    dsp_term_forbid_successor(d->path, last_term, &(struct dsp_error){0});
    return DSP_OK;
}

/* The last term is read before the lock is tried, so that it is the term of whoever had that lock. A
 * free lock does not prove that the last head is dead, since NFS lets the lock of a silent host lapse. */
static enum dsp_status claim_directory(struct dsp_job_dir *d, enum dsp_job_dir_claim claim, uint64_t if_term,
                                       struct dsp_error *err)
{
    uint64_t last_term = dsp_term_latest(d->path);
    if (if_term > 0 && if_term != last_term)
        return dsp_fail(err, DSP_ERR_SYSTEM,
                        "the job in %s is in term %" PRIu64 ", not %" PRIu64 ", so its head is not replaced",
                        d->path, last_term, if_term);
    enum dsp_status locked = take_lock(d, err);
    if (locked != DSP_OK && (locked != DSP_ERR_LOST || claim != DSP_CLAIM_TAKE_OVER))
        return locked;
    DSP_TRY(refuse_earlier_results(d, err));
    if (claim == DSP_CLAIM_ALONE)
        return end_replicas(d, last_term, err);
    if (locked != DSP_OK)
        DSP_TRY(dsp_term_end(d->path, last_term, err));
    DSP_TRY(dsp_term_begin(d->path, last_term + 1, err));
    d->term = last_term + 1;
    set_root(d, dsp_term_root(d->path, d->term));
    return claim == DSP_CLAIM_TAKE_OVER ? shut_out_last_head(d, err) : DSP_OK;
}

enum dsp_status dsp_job_dir_open(struct dsp_job_dir *d, const char *path, enum dsp_job_dir_claim claim,
                                 uint64_t if_term, struct dsp_error *err)
{
    DSP_TRY(dsp_directory_make(path, err));
    *d = (struct dsp_job_dir){path, .lock = -1};
    set_root(d, dsp_strdup(path));
    if (claim_directory(d, claim, if_term, err) != DSP_OK)
        return err->code = err->code == DSP_ERR_LOST ? DSP_ERR_SYSTEM : err->code;
    d->is_ours = true;
    remove_file(d, DSP_ENDPOINT_FILE);
    return load_key(d, err);
}

void dsp_job_dir_reopen(const struct dsp_job_dir *d)
{
    json_auto_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = d->path});
    bool is_new = dsp_checkpoint_dir_is_empty(d->checkpoints);
    if (is_new && dsp_job_state_is_final(dsp_job_state_of(last)))
        remove_file(d, DSP_CHANGES_FILE);
    DSP_AUTOFREE char *store = dsp_job_dir_file(d, is_new ? DSP_STORE_DIR : DSP_RUN_STORE_DIR);
    dsp_directory_remove(store);
    rename_file(d, DSP_STATUS_FILE, HIDDEN_STATUS_FILE);
}

enum dsp_status dsp_job_dir_write_status(const struct dsp_job_dir *d, const char *status,
                                         struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, DSP_STATUS_FILE);
    return dsp_file_write(path, 0666, status, err);
}

void dsp_job_dir_keep_later_model(const struct dsp_job_dir *d, uint64_t step)
{
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, HIDDEN_STATUS_FILE);
    json_auto_t *last = json_load_file(path, 0, NULL);
    json_int_t last_step = json_integer_value(json_object_get(last, "step"));
    DSP_AUTOFREE char *name = dsp_format(DSP_MODEL_DIR ".step-%lld", last_step);
    if (last_step > (json_int_t)step && rename_file(d, DSP_MODEL_DIR, name))
        dsp_warn("the last run got further than its checkpoint, so its model is kept as %s/%s", d->path,
                 name);
}

enum dsp_status dsp_job_dir_advertise(const struct dsp_job_dir *d, const char *endpoint,
                                      struct dsp_error *err)
{
    DSP_AUTOFREE char *line = dsp_format("%s\n", endpoint);
    DSP_AUTOFREE char *path = dsp_job_dir_file(d, DSP_ENDPOINT_FILE);
    if (!d->keeps_results)
        remove_file(d, HIDDEN_STATUS_FILE);
    return dsp_file_write(path, 0666, line, err);
}

void dsp_job_dir_close(struct dsp_job_dir *d)
{
    if (d->is_ours) {
        rename_file(d, HIDDEN_STATUS_FILE, DSP_STATUS_FILE);
        remove_file(d, DSP_ENDPOINT_FILE);
    }
    if (d->path && d->lock >= 0)
        close(d->lock);
    free(d->root);
    free(d->checkpoints);
}
