/* Lays a model's buffers out in one allocation. The same code runs twice: first without a base, to add up the
 * sizes, and then with one, to give out addresses. A lack of memory thus shows at the start, with the whole
 * size. */
#pragma once

#include "common/layers.h"

struct dsp_arena {
    char *base;  /* Device memory, or NULL in the first run. */
    size_t used; /* Stays at SIZE_MAX if it overflows, and no device has that much. */
};

/* Aligned to 64 bytes. */
static inline void *dsp_arena_take_bytes(struct dsp_arena *a, size_t bytes)
{
    void *place = a->base ? a->base + a->used : NULL;
    if (__builtin_add_overflow(a->used, dsp_round_up(bytes, 64), &a->used))
        a->used = SIZE_MAX;
    return place;
}

/* Room for a matrix of 4-byte elements. */
static inline void *dsp_arena_take(struct dsp_arena *a, size_t rows, size_t columns)
{
    return dsp_arena_take_bytes(a, rows * columns * 4);
}

/* Gives the layer a workspace of its own, for up to `rows`. */
static inline void dsp_arena_take_workspace(struct dsp_arena *a, const struct dsp_device *d,
                                            struct dsp_linear *l, size_t rows)
{
    l->rows = rows;
    l->workspace = dsp_arena_take_bytes(a, d->layers->linear_workspace(l));
}
