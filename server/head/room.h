/* Has shards take their memory before a worker on the same GPU takes what is left.
 *
 * A shard's size is not settled until the first worker joins, and by then a worker may have sized its
 * micro-batches to the free memory. So a worker on a GPU asks for this as it declares its model. */
#pragma once

#include "server/head/shards.h"
#include "server/head/spec.h"
#include "server/head/workers.h"

enum dsp_status dsp_room_on_request(struct dsp_workers *all, struct dsp_worker_entry *w,
                                    const Dsp__RoomRequest *request, struct dsp_error *err);

/* Passes requests on, once every shard has joined and so is known to be on that machine or not. */
void dsp_room_advance(struct dsp_workers *all, struct dsp_shards *shards, const struct dsp_spec *spec);

void dsp_room_on_reserved(const struct dsp_workers *all, struct dsp_stamp stamp);

/* Any request may have been waiting for that shard, so all are passed on again. */
void dsp_room_on_shard_lost(struct dsp_workers *all);
