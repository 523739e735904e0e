/* A thread that does slow work for an event loop, one item at a time and in the order of submission.
 *
 * The loop itself does no arithmetic and no disk I/O, so it can always answer. The order is all the locking
 * that the users of a queue need: an item sees everything that earlier items did, which libuv's own thread
 * pool does not promise. */
#pragma once

#include <uv.h>

#include "common/error.h"

struct dsp_work_queue;
typedef void dsp_work_fn(void *context);

enum dsp_status dsp_work_queue_open(uv_loop_t *loop, struct dsp_work_queue **out, struct dsp_error *err);

/* Has `run` called on the queue's thread, and then `done` on the loop, also in order. Either may be NULL.
 * Call it only from the loop. */
void dsp_work_queue_submit(struct dsp_work_queue *q, dsp_work_fn *run, dsp_work_fn *done, void *context);

/* A count that grows with each item that is run, and whether any item has yet to be. */
uint64_t dsp_work_queue_progress(struct dsp_work_queue *q);
bool dsp_work_queue_is_busy(struct dsp_work_queue *q);

/* For an item that runs for long: adds to that count, to show that it is not stuck. `q` may be NULL. */
void dsp_work_queue_note_progress(struct dsp_work_queue *q);

/* Finishes all work, including any that a `done` submits meanwhile. */
void dsp_work_queue_close(struct dsp_work_queue *q);
