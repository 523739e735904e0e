#include "server/head/transfer.h"

#define WINDOW 4

struct chunk {
    struct dsp_transfer *transfer;
    struct dsp_range range;
    size_t shard, in_slice;
    float *values;
    enum { READING, READ, WRITING, WRITTEN } state; /* It passes through these in order. */
    bool at_shard;
    struct dsp_error error; /* Of the file. */
};

struct dsp_transfer {
    struct dsp_transfers *all;
    struct dsp_transfer_request request;
    struct dsp_range *rest, *end; /* The ranges that have not been cut into chunks yet. */
    struct chunk chunks[WINDOW];
    size_t retired, writes, reads; /* How many chunks are done, have begun to be written, and to be read. */
    struct dsp_error error;
    struct dsp_parts_reader file; /* Only the disk queue touches it. */
};

size_t dsp_ranges_of_store(struct dsp_store_shape shape, struct dsp_range out[DSP_VECTOR_COUNT])
{
    size_t count = 0;
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        if (dsp_store_has(shape, v))
            out[count++] = (struct dsp_range){v, {0, shape.count}};
    return count;
}

static bool needs_shards(const struct dsp_transfer *t)
{
    return !t->request.from || !t->request.to;
}

/* The end. It goes through the disk queue, and so comes after all of the transfer's work there. */

static void close_file(void *transfer)
{
    struct dsp_transfer *t = transfer;
    dsp_parts_reader_close(&t->file);
}

static void on_finished(void *transfer)
{
    struct dsp_transfer *t = transfer;
    while (t->retired < t->reads)
        free(t->chunks[t->retired++ % WINDOW].values);
    t->request.done(t->request.owner, &t->error);
    free((void *)t->request.ranges);
    free(t->request.from);
    free(t);
}

static void finish(struct dsp_transfer *t, const struct dsp_error *error)
{
    t->error = *error;
    t->all->active = NULL;
    dsp_work_queue_submit(t->all->disk, close_file, on_finished, t);
}

void dsp_transfer_abort(struct dsp_transfers *all, const char *why)
{
    if (all->active && needs_shards(all->active))
        finish(all->active, DSP_ERROR(DSP_ERR_LOST, "%s", why));
}

/* The file's side. */

static void use_file(void *chunk)
{
    struct chunk *c = chunk;
    struct dsp_safetensors_writer *to = c->transfer->request.to;
    if (c->state == READING) {
        if (dsp_parts_read(&c->transfer->file, c->range.vector, c->range.extent.offset, c->range.extent.count,
                           c->values, &c->error) != DSP_OK &&
            to)
            c->error.code = DSP_ERR_INPUT; /* So that it is not taken for a failure to write. */
        return;
    }
    dsp_safetensors_append_bytes(to, c->values, c->range.extent.count * sizeof(float));
    if (to->draft.fault)
        dsp_error_set(&c->error, DSP_ERR_SYSTEM, "cannot write %s: %s", to->draft.path,
                      strerror(to->draft.fault));
}

static void advance(struct dsp_transfer *t);

static void on_file_used(void *chunk)
{
    struct chunk *c = chunk;
    struct dsp_transfer *t = c->transfer;
    c->state++;
    if (t == t->all->active && c->error.code != DSP_OK)
        finish(t, &c->error);
    else if (t == t->all->active)
        advance(t);
}

/* The shards' side. */

static void use_shard(struct chunk *c)
{
    struct dsp_shards *shards = c->transfer->all->shards;
    Dsp__Chunk message = {DSP_MESSAGE(chunk), .vector = c->range.vector, .offset = c->in_slice,
                          .count = c->range.extent.count};
    if (c->state == WRITING)
        message.values = (ProtobufCBinaryData){message.count * sizeof(float), (uint8_t *)c->values};
    c->at_shard = true;
    dsp_shards_send(shards, c->shard,
                    c->state == READING ? DSP_COMMAND(READ, read, &message)
                                        : DSP_COMMAND(WRITE, write, &message),
                    (struct dsp_stamp){.attempt = c->transfer->all->serial});
}

/* A shard answers in the order in which it was asked. */
static struct chunk *awaited_of(struct dsp_transfer *t, size_t shard)
{
    for (size_t i = t ? t->retired : 0; t && i < t->reads; i++)
        if (t->chunks[i % WINDOW].at_shard && t->chunks[i % WINDOW].shard == shard)
            return &t->chunks[i % WINDOW];
    return NULL;
}

bool dsp_transfer_awaits(const struct dsp_transfers *all, size_t shard)
{
    return awaited_of(all->active, shard) != NULL;
}

enum dsp_status dsp_transfer_on_chunk(struct dsp_transfers *all, size_t shard, const Dsp__Chunk *answer,
                                      struct dsp_stamp stamp, struct dsp_error *err)
{
    struct chunk *c = awaited_of(all->active, shard);
    if (!c || stamp.attempt != all->serial)
        return DSP_OK;
    size_t size = c->state == READING ? c->range.extent.count * sizeof(float) : 0;
    if (answer->vector != c->range.vector || answer->values.len != size || answer->offset != c->in_slice)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a chunk of a checkpoint that was not asked for");
    if (size > 0)
        memcpy(c->values, answer->values.data, size);
    c->at_shard = false;
    c->state++;
    advance(all->active);
    return DSP_OK;
}

/* The window between the two sides. */

static void begin_io(struct chunk *c, bool with_file)
{
    if (with_file)
        dsp_work_queue_submit(c->transfer->all->disk, use_file, on_file_used, c);
    else
        use_shard(c);
}

/* A chunk never spans two stripes. */
static void cut_chunk(struct dsp_transfer *t, struct chunk *c)
{
    struct dsp_extent *rest = &t->rest->extent;
    const struct dsp_slice *cut = &t->all->shards->primaries->slice;
    struct dsp_stretch at =
        needs_shards(t) ? dsp_vector_stretch(cut, rest->offset) : (struct dsp_stretch){.count = rest->count};
    size_t count = DSP_MIN(DSP_MIN(rest->count, at.count), DSP_CHUNK_ELEMENTS);
    *c = (struct chunk){t,
                        {t->rest->vector, {rest->offset, count}},
                        needs_shards(t) ? dsp_slice_owner(cut, rest->offset) : 0,
                        at.in_slice,
                        .values = dsp_alloc(count, sizeof(float))};
    *rest = (struct dsp_extent){rest->offset + count, rest->count - count};
}

static void advance(struct dsp_transfer *t)
{
    while (t->retired < t->writes && t->chunks[t->retired % WINDOW].state == WRITTEN)
        free(t->chunks[t->retired++ % WINDOW].values);
    while (t->writes < t->reads && t->chunks[t->writes % WINDOW].state == READ) {
        struct chunk *c = &t->chunks[t->writes++ % WINDOW];
        c->state = WRITING;
        begin_io(c, t->request.to);
    }
    while (t->rest < t->end && t->reads - t->retired < WINDOW) {
        if (t->rest->extent.count == 0) {
            t->rest++;
            continue;
        }
        struct chunk *c = &t->chunks[t->reads++ % WINDOW];
        cut_chunk(t, c);
        begin_io(c, t->request.from);
    }
    if (t->retired == t->reads)
        finish(t, &(struct dsp_error){0});
}

void dsp_transfer_start(struct dsp_transfers *all, const struct dsp_transfer_request *request)
{
    DSP_ASSERT(!all->active);
    all->serial++;
    struct dsp_transfer *t = all->active = DSP_NEW(struct dsp_transfer);
    *t = (struct dsp_transfer){all, .request = *request, .file.directory = request->from};
    t->request.ranges = t->rest =
        dsp_duplicate(request->ranges, request->range_count * sizeof *request->ranges);
    t->end = t->rest + request->range_count;
    if (needs_shards(t) && !all->shards->incarnation)
        dsp_transfer_abort(all, "a shard has been lost");
    else
        advance(t);
}
