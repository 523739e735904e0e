#pragma once

#include "common/error.h"

/* The outcome of a daemon that SIGINT or SIGTERM has ended. main() turns it into the exit status that asks to
 * be run again. */
static inline struct dsp_error dsp_interruption(int signal)
{
    struct dsp_error why;
    dsp_error_set(&why, DSP_ERR_LOST, "interrupted by %s; run dsparamd again to go on",
                  signal == SIGINT ? "SIGINT" : "SIGTERM");
    return why;
}
