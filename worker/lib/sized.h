/* The public structs start with their own size, so that a program and the library may be of different
 * versions. */
#pragma once

#include "common/error.h"

/* Copies a caller's struct. Fields that the caller's version lacks are zero. */
enum dsp_status dsp_read_sized(void *to, size_t our_size, const void *from, const char *type,
                               struct dsp_error *err);

/* The reverse: `from` is ours, and fills as much as the caller's version has. */
enum dsp_status dsp_write_sized(void *to, const void *from, const char *type, struct dsp_error *err);
