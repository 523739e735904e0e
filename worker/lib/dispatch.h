/* Routes each frame from the head to the module that handles it. This runs on whichever thread has the loop,
 * perhaps while the caller computes, so it never touches the parameters and never clears the gradient. */
#pragma once

#include "worker/lib/worker.h"

/* For a channel whose owner is a struct dsp_worker. */
extern const struct dsp_channel_events dsp_worker_channel_events;
