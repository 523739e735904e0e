/* Serves the job's metrics over HTTP, to anyone. It is a thread apart, and to the head just one more client
 * of the control socket, so all that the world can make the event loop do is give its status a few times a
 * second. */
#pragma once

#include "common/error.h"

struct dsp_exporter;

/* `address` is HOST:PORT. `control_path` is borrowed until the close, and need not exist yet. */
enum dsp_status dsp_exporter_open(const char *address, const char *control_path, struct dsp_exporter **out,
                                  struct dsp_error *err);
void dsp_exporter_close(struct dsp_exporter *e); /* Takes NULL. */
