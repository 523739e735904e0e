#include "proto/job_state.h"

#include <string.h>

const char *const dsp_job_state_names[] = {
    [DSP_JOB_UNKNOWN] = "unknown", [DSP_JOB_WAITING] = "waiting",   [DSP_JOB_RUNNING] = "running",
    [DSP_JOB_PAUSED] = "paused",   [DSP_JOB_FINISHED] = "finished", [DSP_JOB_FAILED] = "failed",
};

enum dsp_job_state dsp_job_state_of(const json_t *status)
{
    const char *name = json_string_value(json_object_get(status, "state"));
    for (enum dsp_job_state state = DSP_JOB_WAITING; name && state <= DSP_JOB_FAILED; state++)
        if (strcmp(name, dsp_job_state_names[state]) == 0)
            return state;
    return DSP_JOB_UNKNOWN;
}
