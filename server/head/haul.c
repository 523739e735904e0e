/* Moves stretches of vectors from shards to a file, from a file to shards, or between files. A few pieces are
 * on the way at a time, and arrive in order. So a checkpoint has no trace of the number of shards, and only
 * the head needs a disk. */
#include <stdlib.h>

#include "server/head/internal.h"

#define WINDOW 4

const char *const dsp_vector_names[] = {"parameters", "moment1", "moment2", "average"};

struct piece {
    struct dsp_haul *haul;
    struct dsp_stretch stretch;
    size_t shard;
    float *values;
    enum { FETCHING, FETCHED, DELIVERING, DELIVERED } state;
    bool at_shard;
    struct dsp_error error; /* Of reading the file. */
};

struct dsp_haul {
    struct dsp_head *head;
    struct dsp_haul_request request;
    struct dsp_stretch *uncut, *end;
    struct piece pieces[WINDOW];
    size_t retired, delivered, fetched; /* Counts of pieces. */
    size_t on_lane;
    struct dsp_error error;
    struct dsp_safetensors file; /* The lane's, and opened by it. */
};

size_t dsp_haul_list_vectors(const struct dsp_head *h, struct dsp_stretch out[DSP_VECTOR_COUNT])
{
    size_t count = 0;
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        if (dsp_store_has(h->foundation.shape, v))
            out[count++] = (struct dsp_stretch){v, {0, h->foundation.layout.count}};
    return count;
}

static bool needs_shards(const struct dsp_haul *haul)
{
    return !haul->request.from || !haul->request.to;
}

/* The file's end. */

/* A moment that the file lacks stays zero, and an average starts at the parameters. */
static enum dsp_status read_values(struct dsp_haul *haul, struct dsp_stretch s, float *values,
                                   struct dsp_error *err)
{
    if (!haul->file.path)
        DSP_TRY(dsp_safetensors_open(&haul->file, haul->request.from, err));
    const struct dsp_stored_tensor *stored = dsp_safetensors_find(&haul->file, dsp_vector_names[s.vector]);
    if (!stored && (s.vector == DSP_VECTOR_MOMENT1 || s.vector == DSP_VECTOR_MOMENT2))
        return DSP_OK;
    stored = stored ? stored : dsp_safetensors_find(&haul->file, dsp_vector_names[DSP_VECTOR_PARAMETERS]);
    if (!stored || stored->count < s.extent.offset + s.extent.count)
        return dsp_fail(err, DSP_ERR_INPUT, "%s has no '%s' of the model's size", haul->file.path,
                        dsp_vector_names[s.vector]);
    return dsp_safetensors_read(&haul->file, stored, s.extent.offset, s.extent.count, values, err);
}

static void use_file(void *piece)
{
    struct piece *p = piece;
    if (p->state == FETCHING)
        read_values(p->haul, p->stretch, p->values, &p->error);
    else
        dsp_safetensors_append(p->haul->request.to, p->values, p->stretch.extent.count);
}

static void advance(struct dsp_haul *haul);

static void on_file_used(void *piece)
{
    struct piece *p = piece;
    if (p->haul->error.code == DSP_OK)
        p->haul->error = p->error;
    p->haul->on_lane--;
    p->state++;
    advance(p->haul);
}

/* The shards' end. */

static void use_shard(struct piece *p)
{
    struct dsp_head *h = p->haul->head;
    Dsp__Chunk order = DSP__CHUNK__INIT;
    order.vector = p->stretch.vector;
    order.offset = p->stretch.extent.offset - h->crew.seats[p->shard].slice.offset;
    order.count = p->stretch.extent.count;
    if (p->state == DELIVERING)
        order.values = (ProtobufCBinaryData){order.count * sizeof(float), (uint8_t *)p->values};
    p->at_shard = true;
    dsp_crew_order(h, p->shard,
                   p->state == FETCHING ? DSP_ORDER(READ, read, &order) : DSP_ORDER(WRITE, write, &order),
                   (struct dsp_stamp){0});
}

/* A shard answers in the order of asking. */
static struct piece *awaited_of(struct dsp_haul *haul, size_t shard)
{
    for (size_t i = haul ? haul->retired : 0; haul && i < haul->fetched; i++)
        if (haul->pieces[i % WINDOW].at_shard && haul->pieces[i % WINDOW].shard == shard)
            return &haul->pieces[i % WINDOW];
    return NULL;
}

bool dsp_haul_awaits(const struct dsp_head *h, size_t shard)
{
    return awaited_of(h->haul, shard) != NULL;
}

enum dsp_status dsp_haul_on_piece(struct dsp_head *h, size_t shard, const Dsp__Chunk *piece,
                                  struct dsp_error *err)
{
    struct piece *p = awaited_of(h->haul, shard);
    if (!p)
        return DSP_OK;
    size_t size = p->state == FETCHING ? p->stretch.extent.count * sizeof(float) : 0;
    if (piece->vector != p->stretch.vector || piece->values.len != size ||
        piece->offset + h->crew.seats[shard].slice.offset != p->stretch.extent.offset)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a piece of a checkpoint that was not asked for");
    if (size > 0)
        memcpy(p->values, piece->values.data, size);
    p->at_shard = false;
    p->state++;
    advance(p->haul);
    return DSP_OK;
}

/* The way between. */

static void move(struct piece *p, bool with_file)
{
    p->haul->on_lane += with_file;
    if (with_file)
        dsp_journal_run(&p->haul->head->journal, use_file, on_file_used, p);
    else
        use_shard(p);
}

static void cut_piece(struct dsp_haul *haul, struct piece *p)
{
    struct dsp_extent *rest = &haul->uncut->extent;
    size_t shard = 0, count = DSP_MIN(rest->count, DSP_CHUNK_ELEMENTS);
    if (needs_shards(haul)) {
        const struct dsp_seat *seats = haul->head->crew.seats;
        while (rest->offset >= seats[shard].slice.offset + seats[shard].slice.count)
            shard++;
        count = DSP_MIN(count, seats[shard].slice.offset + seats[shard].slice.count - rest->offset);
    }
    *p = (struct piece){
        haul, {haul->uncut->vector, {rest->offset, count}}, shard, .values = dsp_alloc(count, sizeof(float))};
    *rest = (struct dsp_extent){rest->offset + count, rest->count - count};
}

static void finish(struct dsp_haul *haul)
{
    while (haul->retired < haul->fetched)
        free(haul->pieces[haul->retired++ % WINDOW].values);
    if (haul->file.path)
        dsp_safetensors_close(&haul->file);
    if (haul->head->haul == haul)
        haul->head->haul = NULL;
    haul->request.done(haul->request.owner, haul->error.code != DSP_OK ? &haul->error : NULL);
    free((void *)haul->request.stretches);
    free((void *)haul->request.from);
    free(haul);
}

static void keep_moving(struct dsp_haul *haul)
{
    while (haul->retired < haul->delivered && haul->pieces[haul->retired % WINDOW].state == DELIVERED)
        free(haul->pieces[haul->retired++ % WINDOW].values);
    while (haul->delivered < haul->fetched && haul->pieces[haul->delivered % WINDOW].state == FETCHED) {
        struct piece *p = &haul->pieces[haul->delivered++ % WINDOW];
        p->state = DELIVERING;
        move(p, haul->request.to);
    }
    while (haul->uncut < haul->end && haul->fetched - haul->retired < WINDOW) {
        if (haul->uncut->extent.count == 0) {
            haul->uncut++;
            continue;
        }
        struct piece *p = &haul->pieces[haul->fetched++ % WINDOW];
        cut_piece(haul, p);
        move(p, haul->request.from);
    }
}

static void advance(struct dsp_haul *haul)
{
    if (haul->error.code == DSP_OK)
        keep_moving(haul);
    if (haul->error.code == DSP_OK ? haul->retired == haul->fetched : haul->on_lane == 0)
        finish(haul);
}

void dsp_haul_start(struct dsp_head *h, const struct dsp_haul_request *request)
{
    DSP_ASSERT(!h->haul);
    struct dsp_haul *haul = h->haul = DSP_NEW(struct dsp_haul);
    haul->head = h;
    haul->request = *request;
    haul->request.from = request->from ? dsp_strdup(request->from) : NULL;
    haul->request.stretches = haul->uncut =
        dsp_duplicate(request->stretches, request->stretch_count * sizeof *request->stretches);
    haul->end = haul->uncut + request->stretch_count;
    if (needs_shards(haul) && !h->crew.holds_model)
        dsp_error_set(&haul->error, DSP_ERR_LOST, "a shard has been lost");
    advance(haul);
}

void dsp_haul_abort(struct dsp_head *h, const char *why)
{
    struct dsp_haul *haul = h->haul;
    if (!haul || !needs_shards(haul))
        return;
    h->haul = NULL;
    dsp_error_set(&haul->error, DSP_ERR_LOST, "%s", why);
    advance(haul);
}
