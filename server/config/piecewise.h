/* A piecewise-constant function of the step number. A zeroed one has no pieces. */
#pragma once

#include "common/base.h"

struct dsp_piecewise {
    struct dsp_piece {
        uint64_t from_step;
        int64_t value;
    } * items; /* Rising in `from_step`. Release them with free(). */
    size_t count, capacity;
};

/* Replaces any pieces that start at `from_step` or later. */
void dsp_piecewise_add(struct dsp_piecewise *f, uint64_t from_step, int64_t value);

/* The value of the last piece that starts at or before `step`, or `initial` if none does. */
int64_t dsp_piecewise_at(const struct dsp_piecewise *f, uint64_t step, int64_t initial);
