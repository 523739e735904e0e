/* What every file may assume: the basic headers of the C library, assertions, small allocations and
 * arithmetic. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DSP_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define DSP_MIN(a, b) ((a) < (b) ? (a) : (b))
#define DSP_MAX(a, b) ((a) > (b) ? (a) : (b))
#define DSP_OWNER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define DSP_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define DSP_UNUSED __attribute__((unused))

/* For our own bugs, never for input. Stays on in release builds. */
#define DSP_ASSERT(condition) ((condition) ? (void)0 : dsp_panic(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void dsp_panic(const char *file, int line, const char *what);

/* Bookkeeping memory, released with free(). These panic rather than return NULL, so anything that grows
 * with the model or the data takes its memory from malloc() and reports DSP_ERR_MEMORY instead. */
__attribute__((returns_nonnull)) void *dsp_alloc(size_t count, size_t size); /* Zeroed. */
__attribute__((returns_nonnull)) void *dsp_duplicate(const void *from, size_t size);
__attribute__((returns_nonnull)) char *dsp_strdup(const char *text);
__attribute__((returns_nonnull)) DSP_PRINTF(1) char *dsp_format(const char *format, ...);
#define DSP_NEW(type) ((type *)dsp_alloc(1, sizeof(type)))

/* Has `release` called with a local variable's address when that goes out of scope. DSP_AUTOFREE does so with
 * free(), as in `DSP_AUTOFREE char *path = dsp_format(...)`, and Jansson's json_auto_t does so for JSON. */
#define DSP_SCOPED(release) __attribute__((cleanup(release)))
#define DSP_AUTOFREE DSP_SCOPED(dsp_free_pointee)
static inline void dsp_free_pointee(void *pointer)
{
    void *memory;
    memcpy(&memory, pointer, sizeof memory);
    free(memory);
}

/* Returns `items`, moved if need be, with room for `count` of them. New room is not zeroed. */
__attribute__((returns_nonnull)) void *dsp_reserve(void *items, size_t *capacity, size_t count, size_t size);

/* Blocks every signal, and returns the old mask. A thread that is started before that is restored inherits
 * the full mask, so no signal ever lands on it. */
sigset_t dsp_signals_block(void);

/* Seconds on the monotonic clock. */
double dsp_now_s(void);

static inline size_t dsp_ceil_div(size_t count, size_t unit)
{
    return (count + unit - 1) / unit;
}

static inline size_t dsp_round_up(size_t count, size_t unit)
{
    return dsp_ceil_div(count, unit) * unit;
}
