#include "server/head/handover.h"

#include <fcntl.h>

#include "common/log.h"
#include "server/checkpoint/directory.h"
#include "server/ledger/advance.h"
#include "server/ledger/following.h"

#define SLOW_PULL_S 1 /* A link is too slow only if a pull takes longer than both this and a step. */

/* The file at one end. It outlives the handover for as long as the disk queue has work for it. */

struct dsp_handover_file {
    struct dsp_events *events;
    enum { FILE_IDLE, FILE_BUSY, FILE_READ } state;
    struct dsp_draft *to; /* Or else it is read from `path`. */
    char *path;
    int fd;
    dsp_handover_done_fn *done;
    void *owner;
    struct dsp_error outcome, read_error;
    size_t size;
    uint8_t bytes[];
};

static void open_file(struct dsp_handover *h, struct dsp_handover_file file)
{
    h->file = dsp_alloc(1, sizeof file + DSP_PIECE_SIZE);
    file.events = h->steps->events;
    file.fd = -1;
    *h->file = file;
}

static void read_piece(struct dsp_handover_file *f)
{
    f->fd = f->fd >= 0 ? f->fd : open(f->path, O_RDONLY | O_CLOEXEC);
    ssize_t got = f->fd < 0 ? -1 : 1;
    for (f->size = 0; got > 0 && f->size < DSP_PIECE_SIZE; f->size += (size_t)DSP_MAX(got, 0))
        got = TEMP_FAILURE_RETRY(read(f->fd, f->bytes + f->size, DSP_PIECE_SIZE - f->size));
    if (got < 0)
        dsp_error_set(&f->read_error, DSP_ERR_SYSTEM, "cannot read %s: %m", f->path);
}

static void move_piece(void *file)
{
    struct dsp_handover_file *f = file;
    if (f->to)
        dsp_draft_write(f->to, f->bytes, f->size);
    else
        read_piece(f);
}

static void on_piece_moved(void *file)
{
    struct dsp_handover_file *f = file;
    f->state = f->to ? FILE_IDLE : FILE_READ;
    dsp_events_deliver(f->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void use_file(struct dsp_handover *h)
{
    h->file->state = FILE_BUSY;
    dsp_work_queue_submit(h->disk, move_piece, on_piece_moved, h->file);
}

static void close_descriptor(void *file)
{
    const struct dsp_handover_file *f = file;
    if (f->fd >= 0)
        close(f->fd);
}

static void on_file_closed(void *file)
{
    DSP_AUTOFREE struct dsp_handover_file *f = file;
    free(f->path);
    f->done(f->owner, &f->outcome);
}

static void close_file(struct dsp_handover *h, const struct dsp_error *outcome)
{
    if (!h->file)
        return;
    h->file->outcome = *outcome;
    dsp_work_queue_submit(h->disk, close_descriptor, on_file_closed, h->file);
    h->file = NULL;
}

/* Beginning. */

static void command(const struct dsp_handover *h, const Dsp__Command *what)
{
    dsp_shards_send(h->steps->shards, 0, what, (struct dsp_stamp){.attempt = h->serial});
}

/* Code that the leader runs at an epoch's end comes first, since a worker that loads its state will not run
 * that. A stream's worker that has no claim may be blocked on its data. */
struct dsp_worker_entry *dsp_handover_source(const struct dsp_handover *h)
{
    const struct dsp_ledger *l = &h->steps->ledger;
    const struct dsp_ledger_worker *leader = dsp_following_leader(l);
    if (!leader || !dsp_following_is_at_rest(l))
        return NULL;
    bool is_reading = l->config->streamed && !l->open.begun && !leader->stream.ended && !leader->draining &&
                      leader->stream.claim.samples == 0;
    if (l->state <= DSP_LEDGER_RUNNING &&
        (dsp_ledger_owes_step(l, leader) || dsp_ledger_awaits_main(l) || is_reading))
        return NULL;
    return h->steps->workers->by_number[leader - l->workers];
}

static void begin(struct dsp_handover *h, struct dsp_worker_entry *source, uint64_t *readers, size_t count)
{
    DSP_ASSERT(h->state == DSP_HANDOVER_IDLE);
    *h = (struct dsp_handover){h->steps,
                               h->disk,
                               h->serial + 1,
                               readers[0] ? DSP_HANDOVER_TO_WORKERS : DSP_HANDOVER_TO_FILE,
                               source,
                               h->file,
                               .started_s = dsp_now_s(),
                               .moved_s = dsp_now_s()};
    Dsp__Pipe pipe = {DSP_MESSAGE(pipe), source ? source->stamp.credential : 0, count, readers};
    command(h, DSP_COMMAND(PIPE, pipe, &pipe));
    Dsp__Handover order = {DSP_MESSAGE(handover), .serial = h->serial};
    if (source)
        dsp_worker_entry_send(source, DSP_FRAME(SAVE, save, &order), 0, 0);
}

void dsp_handover_save(struct dsp_handover *h, struct dsp_draft *to, dsp_handover_done_fn *done, void *owner)
{
    struct dsp_worker_entry *source = h->steps->shards->incarnation ? dsp_handover_source(h) : NULL;
    open_file(h, (struct dsp_handover_file){.to = to, .done = done, .owner = owner});
    if (source)
        begin(h, source, &(uint64_t){0}, 1);
    else
        close_file(h, &(struct dsp_error){DSP_ERR_LOST, "the worker that was to give its state is gone"});
}

bool dsp_handover_is_too_slow(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    return w->state == DSP_ENTRY_NEWCOMER && w->estimate.pull_s > SLOW_PULL_S &&
           w->estimate.pull_s > s->log.seconds && dsp_ledger_has_enough_workers(&s->ledger) &&
           !dsp_following_all_leave(&s->ledger);
}

/* A worker that has drifted waits for a step's end, since it may have a share in one that has halted. The job
 * does not wait for a newcomer's code at an epoch's end. */
static bool is_to_load(const struct dsp_handover *h, const struct dsp_worker_entry *w)
{
    const struct dsp_steps *s = h->steps;
    if (w->load != DSP_LOAD_DUE)
        return false;
    if (w->state != DSP_ENTRY_NEWCOMER)
        return !s->ledger.open.begun;
    return !dsp_handover_is_too_slow(s, w) && !dsp_main_role_is_at_epoch_end(&s->main_role, w);
}

bool dsp_handover_is_due(const struct dsp_handover *h)
{
    DSP_EACH_WORKER(w, h->steps->workers)
        if (is_to_load(h, w))
            return true;
    return false;
}

static void on_checkpoint_read(void *events, const struct dsp_error *error)
{
    if (error->code == DSP_ERR_SYSTEM)
        dsp_events_deliver(events, (struct dsp_head_event){DSP_HEAD_CHECKPOINT_RESTORED, .error = error});
}

bool dsp_handover_begin_loads(struct dsp_handover *h, uint64_t checkpoint)
{
    struct dsp_steps *s = h->steps;
    struct dsp_worker_entry *source = dsp_handover_source(h);
    bool from_file = dsp_ledger_key_holders(&s->ledger) == 0 && checkpoint == s->ledger.committed;
    if (source && source->load == DSP_LOAD_DUE) /* It has drifted from a leader that is gone. */
        source->load = DSP_LOAD_NONE;
    if (h->state != DSP_HANDOVER_IDLE || !(source || from_file) || !dsp_handover_is_due(h))
        return false;

    DSP_AUTOFREE uint64_t *readers = dsp_alloc(DSP_MAX_WORKERS, sizeof *readers);
    size_t count = 0;
    Dsp__Handover order = {DSP_MESSAGE(handover), h->serial + 1,
                           dsp_followers_position(&s->followers, DSP_POSITION_BLOB_BYTES)};
    DSP_EACH_WORKER(w, s->workers) {
        if (is_to_load(h, w)) {
            readers[count++] = w->stamp.credential;
            w->load = DSP_LOAD_UNDER_WAY;
            w->pieces = 0;
            dsp_worker_entry_send(w, DSP_FRAME(LOAD, load, &order), 0, 0);
        }
    }
    dsp_message_free(order.position);
    if (!source)
        open_file(h, (struct dsp_handover_file){.path = dsp_checkpoint_dir_vectors_path(
                                                    s->spec->setup->dir->checkpoints, checkpoint),
                                                .done = on_checkpoint_read,
                                                .owner = s->events});
    begin(h, source, readers, count);
    return true;
}

/* Going on. */

/* Returns UINT32_MAX if no worker is loading. */
static uint32_t fewest_pieces(const struct dsp_handover *h)
{
    uint32_t fewest = UINT32_MAX;
    DSP_EACH_WORKER(w, h->steps->workers)
        if (w->load == DSP_LOAD_UNDER_WAY)
            fewest = DSP_MIN(fewest, w->pieces);
    return fewest;
}

static void end(struct dsp_handover *h, const struct dsp_error *outcome)
{
    close_file(h, outcome);
    h->state = DSP_HANDOVER_IDLE;
    h->source = NULL;
}

static void feed_readers(struct dsp_handover *h)
{
    struct dsp_handover_file *f = h->file;
    if (f->state == FILE_READ && f->read_error.code != DSP_OK) {
        close_file(h, &f->read_error);
        dsp_handover_abort(h, "the checkpoint cannot be read");
        return;
    }
    if (f->state == FILE_READ && fewest_pieces(h) == h->pieces) {
        command(h, DSP_COMMAND(PUT, put, (&(Dsp__Piece){DSP_MESSAGE(piece), .bytes = {f->size, f->bytes}})));
        h->pieces++;
        h->is_complete = f->size < DSP_PIECE_SIZE;
        h->moved_s = dsp_now_s();
        f->state = FILE_IDLE;
    }
    if (f->state == FILE_IDLE && !h->is_complete)
        use_file(h);
}

void dsp_handover_advance(struct dsp_handover *h)
{
    if (h->state == DSP_HANDOVER_TO_WORKERS && !h->source && fewest_pieces(h) == UINT32_MAX) {
        end(h, &(struct dsp_error){0});
    } else if (h->state == DSP_HANDOVER_TO_WORKERS && h->file) {
        feed_readers(h);
    } else if (h->state == DSP_HANDOVER_TO_FILE && !h->head_has_asked &&
               (!h->file || h->file->state == FILE_IDLE)) {
        h->head_has_asked = true;
        h->moved_s = dsp_now_s();
        command(h, DSP_COMMAND(GET, get, &(Dsp__Empty)DSP__EMPTY__INIT));
    }
}

void dsp_handover_on_piece(struct dsp_handover *h, struct dsp_worker_entry *w, const Dsp__Piece *piece,
                           struct dsp_stamp stamp)
{
    if (h->state == DSP_HANDOVER_IDLE || stamp.attempt != h->serial || (stamp.credential && !w))
        return;
    h->moved_s = dsp_now_s();
    if (w && w == h->source) {
        h->pieces++;
        h->is_complete = piece->last;
        h->source = piece->last ? NULL : w;
    } else if (w) {
        w->pieces++;
    } else {
        h->head_has_asked = false;
        if (h->file) {
            memcpy(h->file->bytes, piece->bytes.data, h->file->size = piece->bytes.len);
            use_file(h);
        }
        if (piece->last)
            end(h, &(struct dsp_error){0});
    }
}

enum dsp_status dsp_handover_on_loaded(struct dsp_handover *h, struct dsp_worker_entry *w,
                                       const Dsp__Loaded *loaded, struct dsp_error *err)
{
    struct dsp_steps *s = h->steps;
    if (w->load != DSP_LOAD_UNDER_WAY)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it has loaded a training state that it was not sent");
    w->load = DSP_LOAD_NONE;
    if (w->state == DSP_ENTRY_WORKING) {
        dsp_drift_on_mended(&s->drift, w, loaded, dsp_now_s() - h->started_s);
        return DSP_OK;
    }
    dsp_log("worker %s has loaded the training state of step %" PRIu64 " from %s", w->name,
            s->ledger.committed, h->file ? "its checkpoint" : "another worker");
    dsp_steps_add_worker(s, w);
    return DSP_OK;
}

bool dsp_handover_awaits(const struct dsp_handover *h, const struct dsp_worker_entry *w)
{
    if (w == h->source)
        return h->state == DSP_HANDOVER_TO_FILE ? h->head_has_asked : fewest_pieces(h) >= h->pieces;
    return w->load == DSP_LOAD_UNDER_WAY && (w->pieces < h->pieces || h->is_complete);
}

/* Breaking off. */

void dsp_handover_give_up_save(struct dsp_handover *h, const char *why)
{
    if (h->state == DSP_HANDOVER_TO_FILE)
        close_file(h, DSP_ERROR(DSP_ERR_LOST, "%s", why));
}

void dsp_handover_abort(struct dsp_handover *h, const char *why)
{
    end(h, DSP_ERROR(DSP_ERR_LOST, "%s", why));
    DSP_EACH_WORKER(w, h->steps->workers) {
        if (w->load == DSP_LOAD_UNDER_WAY) {
            w->load = DSP_LOAD_BROKEN_OFF;
            dsp_conn_close(w->conn, DSP_ERROR(DSP_ERR_LOST, "its load was broken off: %s", why));
        }
    }
}

void dsp_handover_on_closed(struct dsp_handover *h, const struct dsp_worker_entry *w)
{
    if (w && w == h->source)
        dsp_handover_abort(h, "the worker that was giving its state is gone");
}
