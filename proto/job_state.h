/* The `state` of a status, which the head writes and every client reads. The names are released. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

enum dsp_job_state {
    DSP_JOB_UNKNOWN, /* There is no status, or its state has none of these names. */
    DSP_JOB_WAITING, /* For workers or shards, or to be run again after a signal. */
    DSP_JOB_RUNNING,
    DSP_JOB_PAUSED,
    DSP_JOB_FINISHED,
    DSP_JOB_FAILED,
};

extern const char *const dsp_job_state_names[DSP_JOB_FAILED + 1];

/* `status` may be NULL, or any JSON. */
enum dsp_job_state dsp_job_state_of(const json_t *status);

static inline bool dsp_job_state_is_final(enum dsp_job_state state)
{
    return state == DSP_JOB_FINISHED || state == DSP_JOB_FAILED;
}
