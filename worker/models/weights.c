#include "worker/models/weights.h"

#include <fnmatch.h>

#include "common/log.h"
#include "common/random.h"
#include "common/safetensors.h"
#include "worker/models/arena.h"

/* Values reach the device through a buffer of this many. */
#define PIECE ((size_t)1 << 15)

void dsp_weights_add(struct dsp_weights *w, const char *prefix, const char *name, size_t rows, size_t columns,
                     struct dsp_spread spread, struct dsp_weight *slot)
{
    size_t count = DSP_MAX(rows, 1) * columns;
    w->items = dsp_reserve(w->items, &w->capacity, w->count + 1, sizeof *w->items);
    w->items[w->count++] = (struct dsp_named_weight){
        .name = dsp_format("%s%s", prefix, name),
        .shape = {rows ? rows : columns, rows ? columns : 0},
        .rank = rows ? 2 : 1,
        .count = count,
        .spread = spread,
        .slot = slot,
    };
    w->parameters += count;
}

void dsp_weights_add_linear(struct dsp_weights *w, const char *prefix, const char *name, size_t inputs,
                            size_t outputs, float deviation, struct dsp_linear *l)
{
    DSP_AUTOFREE char *layer = dsp_format("%s%s.", prefix, name);
    *l = (struct dsp_linear){.inputs = inputs, .outputs = outputs};
    dsp_weights_add(w, layer, "weight", inputs, outputs, (struct dsp_spread){.deviation = deviation},
                    &l->matrix);
    dsp_weights_add(w, layer, "bias", 0, outputs, (struct dsp_spread){0}, &l->bias);
}

/* Returns the bytes that they take. */
static size_t place(const struct dsp_weights *w, bool with_gradients, void *memory)
{
    struct dsp_arena arena = {.base = memory};
    for (const struct dsp_named_weight *item = w->items; item < w->items + w->count; item++) {
        item->slot->values = dsp_arena_take(&arena, item->count, 1);
        item->slot->gradient = with_gradients ? dsp_arena_take(&arena, item->count, 1) : NULL;
    }
    return arena.used;
}

enum dsp_status dsp_weights_allocate(const struct dsp_weights *w, struct dsp_device *d, bool with_gradients,
                                     void **memory, struct dsp_error *err)
{
    DSP_TRY(d->ops->alloc(d, place(w, with_gradients, NULL), memory, err));
    place(w, with_gradients, *memory);
    return DSP_OK;
}

void dsp_weights_free(struct dsp_weights *w)
{
    for (size_t i = 0; i < w->count; i++)
        free(w->items[i].name);
    free(w->items);
}

static enum dsp_status upload(struct dsp_device *d, float *to, const float *piece, size_t count,
                              struct dsp_error *err)
{
    d->ops->upload(d, to, piece, count * sizeof *piece);
    return d->ops->sync(d, err);
}

/* Box and Muller's method. Writes an even number of values, so perhaps one more than `count`. */
static void draw(float *values, size_t count, struct dsp_spread spread, uint64_t *random)
{
    for (size_t i = 0; i < count; i += 2) {
        float radius = spread.deviation * sqrtf(-2 * logf((float)(1 - dsp_random_unit(random))));
        float angle = (float)(2 * M_PI * dsp_random_unit(random));
        values[i] = spread.mean + radius * cosf(angle);
        values[i + 1] = spread.mean + radius * sinf(angle);
    }
}

enum dsp_status dsp_weights_randomize(const struct dsp_weights *w, struct dsp_device *d, uint64_t seed,
                                      struct dsp_error *err)
{
    float piece[PIECE];
    for (size_t i = 0; i < w->count; i++) {
        const struct dsp_named_weight *weight = &w->items[i];
        uint64_t random = dsp_random_fork(seed, i);
        for (size_t at = 0; at < weight->count; at += PIECE) {
            size_t count = DSP_MIN(PIECE, weight->count - at);
            draw(piece, count, weight->spread, &random);
            DSP_TRY(upload(d, weight->slot->values + at, piece, count, err));
        }
    }
    return DSP_OK;
}

struct shape_text {
    char text[DSP_MAX_RANK * 24];
};

static struct shape_text show_shape(const uint64_t *shape, uint32_t rank)
{
    struct shape_text out = {""};
    for (size_t i = 0, used = 0; i < rank; i++)
        used +=
            (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRIu64, i ? ", " : "", shape[i]);
    return out;
}

static enum dsp_status load_one(const struct dsp_named_weight *weight, struct dsp_device *d,
                                const struct dsp_safetensors *file, const struct dsp_stored_tensor *stored,
                                struct dsp_error *err)
{
    if (stored->rank != weight->rank ||
        memcmp(stored->shape, weight->shape, weight->rank * sizeof(uint64_t)) != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s: tensor '%s' has shape [%s], but the model needs [%s]",
                        file->path, stored->name, show_shape(stored->shape, stored->rank).text,
                        show_shape(weight->shape, weight->rank).text);
    float piece[PIECE];
    for (size_t at = 0; at < weight->count; at += PIECE) {
        size_t count = DSP_MIN(PIECE, weight->count - at);
        DSP_TRY(dsp_safetensors_read(file, stored, at, count, piece, err));
        DSP_TRY(upload(d, weight->slot->values + at, piece, count, err));
    }
    return DSP_OK;
}

static void warn_of_unused(const struct dsp_safetensors *file, const bool *used, const char *ignored)
{
    const char *example = NULL;
    size_t count = 0;
    for (size_t i = 0; i < file->tensor_count; i++) {
        if (!used[i] && (!ignored || fnmatch(ignored, file->tensors[i].name, FNM_EXTMATCH) != 0)) {
            example = file->tensors[i].name;
            count++;
        }
    }
    if (example)
        dsp_warn("%s: the model has no place for %zu of these tensors, such as '%s'", file->path, count,
                 example);
}

static enum dsp_status load_all(const struct dsp_weights *w, struct dsp_device *d,
                                const struct dsp_safetensors *file, struct dsp_error *err)
{
    DSP_AUTOFREE bool *used = dsp_alloc(file->tensor_count, sizeof *used);
    for (size_t i = 0; i < w->count; i++) {
        const char *name = w->items[i].name;
        const struct dsp_stored_tensor *stored = dsp_safetensors_find(file, name);
        if (!stored)
            stored = dsp_safetensors_find(file, name + w->optional_prefix);
        if (!stored)
            return dsp_fail(err, DSP_ERR_INPUT, "%s has no tensor '%s'", file->path, name);
        DSP_TRY(load_one(&w->items[i], d, file, stored, err));
        used[stored - file->tensors] = true;
    }
    warn_of_unused(file, used, w->ignored);
    return DSP_OK;
}

enum dsp_status dsp_weights_load(const struct dsp_weights *w, struct dsp_device *d, const char *folder,
                                 struct dsp_error *err)
{
    struct dsp_safetensors file;
    DSP_AUTOFREE char *path = dsp_format("%s/model.safetensors", folder);
    DSP_TRY(dsp_safetensors_open(&file, path, err));
    enum dsp_status status = load_all(w, d, &file, err);
    dsp_safetensors_close(&file);
    return status;
}
