/* A UCX that was built for CUDA may still lack the driver's help, or be set up without it. So it is tried
 * first, on a transport of its own, where a failure breaks nothing. */
#pragma once

#include "worker/lib/session.h"

/* Has UCX send a chunk from the GPU to this same worker, and back onto the GPU. It runs the loop. */
enum dsp_status dsp_gpu_probe_ucx(struct dsp_session *s, struct dsp_device *d, struct dsp_error *err);
