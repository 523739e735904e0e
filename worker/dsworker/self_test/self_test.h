/* Whether a device can be trusted, and how fast it is, on the machine where a job is to run. */
#pragma once

#include "common/device.h"

/* Compares every operation with the portable CPU's results, and then times the device. The report goes to
 * stdout. Any difference makes it fail, with DSP_ERR_DEVICE, and nothing is timed. `d` must have layers. */
enum dsp_status dsp_self_test(struct dsp_device *d, struct dsp_error *err);
