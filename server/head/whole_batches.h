/* Refuses what would break the promise of dsparam.whole_micro_batches. The first worker gives the size, which
 * is from then on the config's `micro_batch`. Every check passes in a job without that key. */
#pragma once

#include "server/head/spec.h"

/* Takes the size from the first worker, once the spec has its lengths. `step` is the first that is to be run.
 */
enum dsp_status dsp_whole_batches_begin(struct dsp_spec *spec, const Dsp__Join *first, uint64_t step,
                                        struct dsp_error *err);

enum dsp_status dsp_whole_batches_check_worker(const struct dsp_spec *spec, const Dsp__Join *join,
                                               struct dsp_error *err);

/* `what` names the quota in the error. */
enum dsp_status dsp_whole_batches_check_quota(const struct dsp_config *config, const char *what,
                                              int64_t quota, struct dsp_error *err);
