/* A daemon's reports to systemd. They come from the event loop, so the watchdog notices if that hangs. */
#pragma once

#include <uv.h>

struct dsp_watchdog;

/* Returns a line on what the daemon is doing, to be released with free(). */
typedef char *dsp_status_line_fn(void *owner);

/* Says that the daemon is ready. Outside systemd, returns NULL and leaves the loop to sleep. */
struct dsp_watchdog *dsp_watchdog_open(uv_loop_t *loop, dsp_status_line_fn *status_line, void *owner);

/* Asks for a last line. The loop must run again to free its memory. Takes NULL. */
void dsp_watchdog_close(struct dsp_watchdog *w);
