/* Shares out the head's file descriptors. Workers get only those that checkpoints, logs, dsctl and shards do
 * not need. What a peer costs depends on its data path and on UCX, so the free ones are counted. */
#pragma once

#include "common/error.h"

/* Whether the job's files could still be opened. */
bool dsp_descriptors_suffice_for_files(void);

/* Fails, with the remedy, unless one more worker fits. `unsettled` is the number of other workers and shards
 * that have yet to open their data paths. The failure is DSP_ERR_LOST, so that the worker tries again. */
enum dsp_status dsp_descriptors_check_worker(size_t unsettled, struct dsp_error *err);
