/* What a head does when it is started in the directory of a job that has run to its end. */
#pragma once

#include "server/head/setup.h"

/* Returns DSP_OK if there is work to do, as when the config's limits have been raised; DSP_DONE, after saying
 * so, if there is none; and DSP_ERR_INPUT if the config describes another model or other data.
 *
 * A config does not show all that can differ. If `*rechecks` is set, a job of leased data is therefore opened
 * again, to end as soon as a worker with its model and data has joined. It is cleared for any other job. */
enum dsp_status dsp_finished_check(const struct dsp_head_setup *setup, bool *rechecks, struct dsp_error *err);
