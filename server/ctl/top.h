/* `dsctl top`. */
#pragma once

#include "server/client.h"

/* Shows the job until the user quits, whether or not a head answers. Off a terminal, prints one frame.
 * Threads that may be waiting for the head are left running, so the program should exit next. */
enum dsp_status dsp_top_run(const struct dsp_target *target, double timeout_s, struct dsp_error *err);
