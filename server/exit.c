#include "server/exit.h"

#include <sysexits.h>

#include "common/cli.h"
#include "common/log.h"

int dsp_daemon_exit_status(enum dsp_status status, const struct dsp_error *err)
{
    if (status != DSP_ERR_LOST)
        return dsp_cli_exit("dsparamd", status, err);
    dsp_log("%s", err->text);
    return EX_TEMPFAIL;
}

void dsp_daemon_exit_at_once(enum dsp_status status, const struct dsp_error *err)
{
    dsp_warn("exiting without waiting for the device, which is stuck");
    _Exit(dsp_daemon_exit_status(status, err));
}
