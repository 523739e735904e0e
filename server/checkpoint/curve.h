/* A number for each step of a job of any length, in a fixed space: as the job grows, each point becomes the
 * mean of twice as many steps. Zeroed, it is empty. */
#pragma once

#include <jansson.h>

#include "common/base.h"

#define DSP_CURVE_POINTS 256

struct dsp_curve {
    unsigned doublings; /* A point stands for 2 to this power of steps. */
    struct dsp_curve_point {
        double sum, count;
    } points[DSP_CURVE_POINTS];
};

/* Gives the value to these steps, which count from 1. One that is not finite is left out. */
void dsp_curve_add(struct dsp_curve *c, uint64_t first, uint64_t last, double value);

/* {"stride": steps per point, "means": [...]}, with null for a point that has no value. */
json_t *dsp_curve_encode(const struct dsp_curve *c);

/* Whatever is missing or malformed is left empty. */
struct dsp_curve dsp_curve_decode(const json_t *value);
