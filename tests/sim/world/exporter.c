/* The metrics exporter has a thread that is no part of the simulated world. */
#include "server/monitor/exporter.h"

enum dsp_status dsp_exporter_open(DSP_UNUSED const char *address, DSP_UNUSED const char *control_path,
                                  DSP_UNUSED struct dsp_exporter **out, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_INPUT, "the simulator serves no metrics");
}

void dsp_exporter_close(DSP_UNUSED struct dsp_exporter *e)
{
}
