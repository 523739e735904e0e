/* A simulated worker's stream. It either reads a micro-batch and then claims a place for it, as dsworker
 * does, or guesses a place and then reads, as the Python engine does. */
#pragma once

#include "tests/sim/worker.h"

struct sim_stream {
    bool guesses;
    uint32_t micro_batch;
    double read_s; /* How long reading usually takes. */

    enum { SIM_STREAM_IDLE, SIM_STREAM_CLAIMED, SIM_STREAM_ENDED } state;
    double claimed_s;
    uint32_t samples; /* Of the micro-batch that it has read. */
    uint64_t tokens;
};

/* Before dsp_worker_next(): claims, guesses or ends the stream, unless it has. `position` counts its samples.
 */
enum dsp_status sim_stream_claim(struct sim_stream *s, struct sim_worker *w, uint32_t position,
                                 struct dsp_error *err);

/* After DSP_BATCH_CLAIMED. Sets `in_batch`, unless the place has been given back. */
enum dsp_status sim_stream_take_place(struct sim_stream *s, struct sim_worker *w, uint32_t position,
                                      struct dsp_error *err);
