/* JSON as the logs and the control socket write it. */
#pragma once

#include <jansson.h>

#include "common/base.h"

/* Returns one line, without its newline. Release it with free(). */
static inline char *dsp_json_line(const json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_REAL_PRECISION(15));
    DSP_ASSERT(text);
    return text;
}

/* JSON has no NaN or infinity, so those become null. */
static inline json_t *dsp_json_number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* The same, rounded to a whole number of steps of 1 / `per_unit`. */
static inline json_t *dsp_json_rounded(double value, double per_unit)
{
    return dsp_json_number(round(per_unit * value) / per_unit);
}
