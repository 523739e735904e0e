/* No simulated job has a guest. */
#include "server/gateway/gateway.h"
#include "proto/machine.h"
#include "proto/transport.h"
#include "tests/sim/world/kernel.h"

enum dsp_status dsp_gateway_open(DSP_UNUSED const union dsp_address *local,
                                 DSP_UNUSED struct dsp_gateway **out, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_SYSTEM, "the simulator has no gateway");
}

enum dsp_status dsp_gateway_take(DSP_UNUSED struct dsp_gateway *g, DSP_UNUSED uv_loop_t *loop,
                                 DSP_UNUSED struct dsp_channel **channel,
                                 DSP_UNUSED const struct dsp_channel_events *events, DSP_UNUSED void *owner,
                                 struct dsp_error *err)
{
    return dsp_gateway_open(NULL, NULL, err);
}

void dsp_gateway_close(DSP_UNUSED struct dsp_gateway *g)
{
}

void dsp_transport_use_tunnel(DSP_UNUSED struct dsp_transport *t, DSP_UNUSED struct dsp_channel *channel)
{
    SIM_CHECK(false, "it opened a tunnel");
}

uint64_t dsp_transport_moves(DSP_UNUSED const struct dsp_transport *t)
{
    return 0;
}

void dsp_machine_set_guest(DSP_UNUSED struct dsp_machine *m, uint64_t invitation)
{
    SIM_CHECK(invitation == 0, "it has an invitation");
}

bool dsp_machine_is_guests(DSP_UNUSED const char *id, DSP_UNUSED uint64_t invitation)
{
    return false;
}
