/* The simulated world has no systemd, whatever the real one has. */
#include "server/monitor/watchdog.h"

#include "common/base.h"

struct dsp_watchdog *dsp_watchdog_open(DSP_UNUSED uv_loop_t *loop, DSP_UNUSED dsp_status_line_fn *status_line,
                                       DSP_UNUSED void *owner)
{
    return NULL;
}

void dsp_watchdog_close(struct dsp_watchdog *w)
{
    DSP_ASSERT(!w);
}
