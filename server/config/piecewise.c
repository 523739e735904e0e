#include "server/config/piecewise.h"

void dsp_piecewise_add(struct dsp_piecewise *f, uint64_t from_step, int64_t value)
{
    while (f->count > 0 && f->items[f->count - 1].from_step >= from_step)
        f->count--;
    f->items = dsp_reserve(f->items, &f->capacity, f->count + 1, sizeof *f->items);
    f->items[f->count++] = (struct dsp_piece){from_step, value};
}

int64_t dsp_piecewise_at(const struct dsp_piecewise *f, uint64_t step, int64_t initial)
{
    size_t begun = 0, end = f->count;
    while (begun < end) {
        size_t middle = begun + (end - begun) / 2;
        if (f->items[middle].from_step <= step)
            begun = middle + 1;
        else
            end = middle;
    }
    return begun > 0 ? f->items[begun - 1].value : initial;
}
