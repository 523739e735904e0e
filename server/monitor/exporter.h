/* Serves the job's metrics over HTTP, to anyone. It runs on its own thread, as an ordinary client of the
 * control socket, so HTTP clients can cost the event loop no more than a few status requests a second. */
#pragma once

#include "common/error.h"

struct dsp_exporter;

/* `address` is HOST:PORT. `control_path` is borrowed until the close, and need not exist yet. */
enum dsp_status dsp_exporter_open(const char *address, const char *control_path, struct dsp_exporter **out,
                                  struct dsp_error *err);
void dsp_exporter_close(struct dsp_exporter *e); /* Takes NULL. */
