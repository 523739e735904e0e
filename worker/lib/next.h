/* Works out what the caller is to get from dsp_worker_next(). It changes nothing. */
#pragma once

#include "worker/lib/worker.h"

struct dsp_next {
    enum {
        DSP_NEXT_NOTHING_YET,
        DSP_NEXT_LEASE,
        DSP_NEXT_RECORD,
        DSP_NEXT_EPOCH_END,
        DSP_NEXT_STEP_BEGIN,
        DSP_NEXT_STEP_END,
        DSP_NEXT_STEP_ABANDONED,
        DSP_NEXT_HANDOVER,
        DSP_NEXT_ROUND_END,
        DSP_NEXT_FINISH,
        /* The library has to do these first. */
        DSP_NEXT_CLEAR_SUM,
        DSP_NEXT_REQUEST_STATE,
        DSP_NEXT_REQUEST_LAYOUT,
        DSP_NEXT_DECIDE_STEP,
        DSP_NEXT_PUSH_CHANGE,
    } what;
    uint64_t
        version; /* That it needs from the shards, or that is worth pulling meanwhile; or DSP_NO_VERSION. */
};

struct dsp_next dsp_next_of(const struct dsp_worker *w);
