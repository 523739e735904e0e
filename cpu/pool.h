/* Threads that share out numbered tiles. Callers cut work into tiles whose size does not depend on the number
 * of threads, and combine per-tile results in tile order, so neither does any result. */
#pragma once

#include "common/error.h"

struct dsp_pool;

typedef void dsp_tile_fn(void *context, size_t tile);

/* `threads` counts the caller's own; 0 means as many as dsp_cpus_usable(). */
enum dsp_status dsp_pool_open(unsigned threads, struct dsp_pool **out, struct dsp_error *err);
void dsp_pool_close(struct dsp_pool *p);
unsigned dsp_pool_threads(const struct dsp_pool *p);

/* Calls `run` for every tile below `tiles`, handing them out in order, and returns when all are done.
 * One caller at a time, and not from inside a tile. Idle threads sleep. */
void dsp_pool_run(struct dsp_pool *p, size_t tiles, dsp_tile_fn *run, void *context);
