/* The control socket: a request per line in, a reply per line out, in order. Only the daemon's own user may
 * connect. A client's next line is not read as a request until the one before has its reply. */
#pragma once

#include <uv.h>

#include "common/error.h"
#include "server/io/request.h"

#define DSP_REQUEST_LIMIT 65536

struct dsp_control;

/* Comes only from the loop. The owner either replies before it returns, or leaves the request pending. `text`
 * is borrowed for the call. */
typedef void dsp_request_fn(void *owner, struct dsp_request *r, const char *text, size_t size);

/* Replaces a socket that a dead daemon left at `path`, or any socket if it `takes_over`, and nothing else. */
enum dsp_status dsp_control_open(uv_loop_t *loop, const char *path, bool takes_over,
                                 dsp_request_fn *on_request, void *owner, struct dsp_control **out,
                                 struct dsp_error *err);

void dsp_control_close(struct dsp_control *c);
