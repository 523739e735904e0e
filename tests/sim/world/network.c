#include "tests/sim/world/network.h"

#include <math.h>
#include <string.h>

static double cut_until_s[SIM_PLANES][SIM_NODES][SIM_NODES];
static struct slow_node {
    unsigned node;
    double delay_s, until_s;
} slow;

void sim_network_begin(void)
{
    slow = (struct slow_node){0};
    memset(cut_until_s, 0, sizeof cut_until_s);
    sim_tcp_begin();
}

void sim_network_cut(enum sim_plane plane, unsigned from, unsigned to, double until_s)
{
    cut_until_s[plane][from][to] = fmax(cut_until_s[plane][from][to], until_s);
}

void sim_network_slow(unsigned node, double delay_s, double until_s)
{
    slow = (struct slow_node){node, delay_s, until_s};
}

double sim_wire_arrival_s(const struct sim_wire *w)
{
    bool is_slow =
        w->plane == SIM_DATA && (w->from == slow.node || w->to == slow.node) && sim_now_s() < slow.until_s;
    return fmax(sim_now_s(), cut_until_s[w->plane][w->from][w->to]) + sim_delay_s(sim_delays.network_s) +
           (is_slow ? slow.delay_s : 0);
}

void sim_wire_send(struct sim_wire *w, sim_fn *arrive, void *context)
{
    w->last_arrival_s = fmax(w->last_arrival_s, sim_wire_arrival_s(w));
    sim_at(w->last_arrival_s, arrive, context);
    sim_moment();
}
