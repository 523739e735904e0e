/* The compressed update of a job with dsparam.compress_bits.
 *
 * A worker that has the last version is sent only the quantized difference to the next, which is called the
 * delta. The shard adds the same delta to its own parameters, so they stay exactly the workers'. What the
 * rounding has lost is kept in the second moment, and goes into the next delta.
 *
 * These belong on the work queue. */
#pragma once

#include "server/shard/store.h"

/* As dsp_store_update(), for the spans of that chunk of the slice. It waits for the device. */
enum dsp_status dsp_delta_update(struct dsp_store *s, struct dsp_update update, enum dsp_dtype type,
                                 size_t chunk, struct dsp_stretch at, struct dsp_error *err);

/* Copies that chunk of the last update's delta. */
void dsp_delta_read(const struct dsp_store *s, enum dsp_dtype type, size_t chunk, struct dsp_stretch at,
                    void *to);
