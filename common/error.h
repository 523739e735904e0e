/* Making errors. The place that detects one names the values, callers add context, and main() prints it once.
 */
#pragma once

#include "common/base.h"
#include "dsparam_error.h"

/* Returns `err`. Arguments may point into its text. */
DSP_PRINTF(3)
struct dsp_error *dsp_error_set(struct dsp_error *err, enum dsp_status code, const char *format, ...);

/* Puts "context: " before the text. */
DSP_PRINTF(2) void dsp_error_prefix(struct dsp_error *err, const char *format, ...);

/* Makes an error that lives to the end of the block, for a function that takes a reason. */
#define DSP_ERROR(code, ...) dsp_error_set(&(struct dsp_error){0}, code, __VA_ARGS__)

/* The first two as expressions, for `return dsp_fail(...)`. `code` must have no side effects. */
#define dsp_fail(err, code, ...) (dsp_error_set(err, code, __VA_ARGS__), (code))
#define dsp_wrap(err, ...) (dsp_error_prefix(err, __VA_ARGS__), dsp_error_code(err))

static inline enum dsp_status dsp_error_code(const struct dsp_error *err)
{
    DSP_ASSERT(err->code != DSP_OK);
    return err->code;
}

/* Passes a failure up, from a function that has nothing to undo. */
#define DSP_TRY(call)                   \
    do {                                \
        enum dsp_status tried = (call); \
        if (tried != DSP_OK)            \
            return tried;               \
    } while (0)
