/* How dsparamd exits. DSP_ERR_LOST means that it was interrupted, and is to be run again. */
#pragma once

#include "common/error.h"

/* Says how it went, and returns the exit status. */
int dsp_daemon_exit_status(enum dsp_status status, const struct dsp_error *err);

/* The same, but it exits without cleaning up, which would wait for a device that has hung. */
__attribute__((noreturn)) void dsp_daemon_exit_at_once(enum dsp_status status, const struct dsp_error *err);
