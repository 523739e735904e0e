#include "server/shard/part.h"

#include "server/checkpoint/directory.h"
#include "server/checkpoint/vectors.h"

#define WINDOW 4

struct dsp_part_writer {
    struct dsp_part_writer **owner; /* NULL once it is cancelled. */
    struct dsp_shard_core *core;
    struct dsp_stamp stamp;
    struct dsp_slice slice;
    struct dsp_store_shape shape; /* Of what is saved. */
    char *directory;

    enum dsp_vector vector; /* These two name the next chunk to be read. */
    size_t chunk;
    size_t chunks_out;
    bool is_copied;

    /* The disk queue has these while it has any of the writer's work. */
    bool has_file;
    struct dsp_safetensors_writer file;
    char *checksum;
    struct dsp_error error;
};

static void notify(const struct dsp_part_writer *w, Dsp__Saved saved)
{
    if (w->owner)
        dsp_shard_notify(w->core, DSP_NOTICE(SAVED, saved, &saved), w->stamp);
}

/* The stages read from the bottom up. */

static void on_ended(void *writer)
{
    DSP_AUTOFREE struct dsp_part_writer *w = writer;
    if (w->owner)
        *w->owner = NULL;
    notify(w, (Dsp__Saved){DSP_MESSAGE(saved), w->checksum, w->checksum ? NULL : DSP_REASON(&w->error)});
    free(w->checksum);
    free(w->directory);
}

static void end_file(void *writer)
{
    struct dsp_part_writer *w = writer;
    if (w->is_copied || (w->has_file && w->file.draft.fault))
        dsp_checkpoint_dir_seal(&w->file, w->core->daemon->disk, &w->checksum, &w->error);
    else if (w->has_file)
        dsp_safetensors_discard(&w->file);
}

struct chunk {
    struct dsp_op op;
    struct dsp_part_writer *writer;
    enum dsp_vector vector;
    bool is_written;
    float values[];
};

static void advance(struct dsp_part_writer *w, bool may_go_on);

static void on_written(void *chunk)
{
    struct chunk *c = chunk;
    struct dsp_part_writer *w = c->writer;
    bool is_written = c->is_written;
    dsp_op_free(&c->op);
    w->chunks_out--;
    advance(w, is_written);
}

static void write_values(void *chunk)
{
    struct chunk *c = chunk;
    dsp_safetensors_append_bytes(&c->writer->file, c->values, c->op.at.count * sizeof(float));
    c->is_written = !c->writer->file.draft.fault;
}

static void on_read(struct dsp_op *op)
{
    dsp_work_queue_submit(op->core->daemon->disk, write_values, on_written, op);
}

static enum dsp_status read_values(struct dsp_op *op, struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    struct chunk *c = (struct chunk *)op;
    dsp_store_get(store, c->vector, op->at, c->values);
    return DSP_OK;
}

static void read_next_chunk(struct dsp_part_writer *w)
{
    struct dsp_stretch at = dsp_slice_chunk(&w->slice, DSP_F32, w->chunk++);
    struct chunk *c = dsp_op_new(w->core, NULL, sizeof *c + at.count * sizeof(float));
    c->op.at = at;
    c->writer = w;
    c->vector = w->vector;
    w->chunks_out++;
    dsp_op_run(&c->op, read_values, on_read);
    if (w->chunk < dsp_slice_chunks(&w->slice, DSP_F32))
        return;
    w->chunk = 0;
    do
        w->vector++;
    while (w->vector < DSP_VECTOR_COUNT && !dsp_store_has(w->shape, w->vector));
}

/* Once a write has failed, so does every later one. */
static void advance(struct dsp_part_writer *w, bool may_go_on)
{
    may_go_on &= w->owner && dsp_shard_is_serving(w->core);
    while (may_go_on && w->vector < DSP_VECTOR_COUNT && w->chunks_out < WINDOW)
        read_next_chunk(w);
    if (w->chunks_out > 0)
        return;
    w->is_copied = may_go_on;
    dsp_work_queue_submit(w->core->daemon->disk, end_file, on_ended, w);
    if (w->is_copied)
        notify(w, (Dsp__Saved)DSP__SAVED__INIT);
}

static void on_created(void *writer)
{
    struct dsp_part_writer *w = writer;
    advance(w, w->has_file);
}

/* Only the head makes the directory, so a daemon that finds it has the head's job directory and not a copy.
 */
static void create_file(void *writer)
{
    struct dsp_part_writer *w = writer;
    dsp_directory_revalidate(w->directory);
    w->has_file = dsp_part_create(&w->file, w->directory, &w->slice, w->shape, &w->error) == DSP_OK;
}

void dsp_part_begin(struct dsp_part_writer **writer, struct dsp_shard_core *c, const Dsp__Save *command,
                    struct dsp_stamp stamp)
{
    struct dsp_daemon_core *d = c->daemon;
    struct dsp_error why = {DSP_ERR_INPUT, "it has no job directory, or no slice"};
    dsp_part_cancel(writer);
    if (!d->setup.job_dir || c->slice.count == 0 ||
        (!d->disk && dsp_work_queue_open(d->setup.loop, &d->disk, &why) != DSP_OK)) {
        Dsp__Saved saved = {DSP_MESSAGE(saved), .failure = DSP_REASON(&why)};
        dsp_op_notify(c, DSP_NOTICE(SAVED, saved, &saved), stamp);
        return;
    }
    struct dsp_part_writer *w = *writer = DSP_NEW(struct dsp_part_writer);
    *w = (struct dsp_part_writer){writer,
                                  c,
                                  stamp,
                                  c->slice,
                                  command->only_parameters ? (struct dsp_store_shape){0} : c->shape,
                                  .directory = dsp_format("%s/%s", d->setup.job_dir, command->directory),
                                  .error = {DSP_ERR_DEVICE, "its device has failed"}};
    dsp_work_queue_submit(d->disk, create_file, on_created, w);
}

void dsp_part_cancel(struct dsp_part_writer **writer)
{
    if (*writer)
        (*writer)->owner = NULL;
    *writer = NULL;
}
