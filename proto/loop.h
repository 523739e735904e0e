/* Small helpers for libuv. */
#pragma once

#include <uv.h>

#include "common/error.h"

enum dsp_status dsp_loop_open(uv_loop_t *loop, struct dsp_error *err);

/* Runs the loop until the last writes have left and every handle has closed, and then closes it. */
void dsp_loop_close(uv_loop_t *loop);

/* Queues `bytes`, which came from malloc(), and frees them when sent. A failure is left for the reading side
 * to notice, since what the peer sent before it went away is usually the better explanation. */
void dsp_socket_write(uv_stream_t *socket, void *bytes, size_t size);

/* A callback for uv_close(), for an object that embeds one handle and is that handle's `data`. */
void dsp_handle_free_data(uv_handle_t *handle);

/* libuv counts in whole milliseconds. Rounds up, so that a timer never fires before its deadline. */
uint64_t dsp_milliseconds(double seconds);

/* Starts a timer that fires once, counted from now and not from when the loop last woke. */
void dsp_timer_start(uv_timer_t *timer, uv_timer_cb fired, double seconds);
