#include "tests/sim/world/network.h"

#include <math.h>
#include <string.h>

static double cut_until_s[SIM_PLANES][SIM_NODES][SIM_NODES];

void sim_network_begin(void)
{
    memset(cut_until_s, 0, sizeof cut_until_s);
    sim_tcp_begin();
}

void sim_network_cut(enum sim_plane plane, unsigned from, unsigned to, double until_s)
{
    cut_until_s[plane][from][to] = fmax(cut_until_s[plane][from][to], until_s);
}

double sim_wire_arrival_s(const struct sim_wire *w)
{
    return fmax(sim_now_s(), cut_until_s[w->plane][w->from][w->to]) + sim_delay_s(sim_delays.network_s);
}

void sim_wire_send(struct sim_wire *w, sim_fn *arrive, void *context)
{
    w->last_arrival_s = fmax(w->last_arrival_s, sim_wire_arrival_s(w));
    sim_at(w->last_arrival_s, arrive, context);
    sim_moment();
}
