/* What a simulated worker does about the news that comes between its batches: a step's record, if it is the
 * main worker, and the end of an epoch. */
#pragma once

#include "tests/sim/worker.h"

/* Checks the record, writes a blob about it, and sets the rate if the job has one for that step. `heard` is
 * the last step that the worker had heard of when it asked for the batch, on this connection. */
enum dsp_status sim_main_on_record(struct sim_worker *w, const struct dsp_batch *batch, uint64_t heard,
                                   struct dsp_error *err);

/* `limit` is the lowest that the worker's limit can be, since a rollback lowers it. */
void sim_main_on_epoch_end(struct sim_worker *w, const struct dsp_batch *batch, uint64_t limit);

/* After DSP_DONE: checks that the main worker was given the last record. */
void sim_main_on_done(const struct sim_worker *w, uint64_t step);
