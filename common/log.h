/* The programs' log: one line per call on stderr, from any thread. libdsparam never uses it. */
#pragma once

#include "common/base.h"

/* Errors are not logged but returned, and main() prints them at any level. */
enum dsp_log_level { DSP_LOG_ERROR, DSP_LOG_WARNING, DSP_LOG_INFO, DSP_LOG_DEBUG };

/* The last level that is written; DSP_LOG_INFO at first. Set it before starting threads. */
void dsp_log_up_to(enum dsp_log_level level);

/* Names the speaker in later lines. Call it before starting threads; `name` must outlive the program's
 * logging. */
void dsp_log_name(const char *name);

/* Control characters in the result are escaped, so users' text may be passed as it is. */
DSP_PRINTF(2) void dsp_log_at(enum dsp_log_level level, const char *format, ...);
#define dsp_debug(...) dsp_log_at(DSP_LOG_DEBUG, __VA_ARGS__)
#define dsp_log(...) dsp_log_at(DSP_LOG_INFO, __VA_ARGS__)
#define dsp_warn(...) dsp_log_at(DSP_LOG_WARNING, __VA_ARGS__)
