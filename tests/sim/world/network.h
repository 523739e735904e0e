/* The network: delays and partitions between nodes, and the faults of the two planes that run over it. */
#pragma once

#include "tests/sim/world/kernel.h"

#define SIM_NODES 10
#define SIM_SPARE_NODE (SIM_NODES - 1) /* Heads take turns between this and node 0. */

enum sim_plane { SIM_CONTROL, SIM_DATA, SIM_PLANES };

/* One direction of a connection. */
struct sim_wire {
    enum sim_plane plane;
    unsigned from, to;
    double last_arrival_s;
};

/* Heals every partition. */
void sim_network_begin(void);

/* What `from` sends to `to` before `until_s` is held up until then, as TCP would retransmit it. */
void sim_network_cut(enum sim_plane plane, unsigned from, unsigned to, double until_s);

/* Until `until_s`, all data to and from the node takes `delay_s` longer. There is one such node at a time. */
void sim_network_slow(unsigned node, double delay_s, double until_s);

/* When something that is sent along the wire now would arrive, if it could overtake. */
double sim_wire_arrival_s(const struct sim_wire *w);

/* Calls `arrive` at the far end, after all that was sent before. */
void sim_wire_send(struct sim_wire *w, sim_fn *arrive, void *context);

/* tcp.c. */

/* Forgets who listens where. */
void sim_tcp_begin(void);

/* Resets every connection of the process, and loses what is on the way. */
void sim_tcp_reset(struct sim_process *p);

/* The process that has accepted the connection, or NULL once it has closed its end or died. */
const struct sim_process *sim_tcp_server(const struct sim_socket *connection);

/* Whether the process that opened the connection has yet to close it, or to hear of its end. */
bool sim_tcp_is_open(const struct sim_socket *connection);

/* transport.c. */

/* Breaks every link of the process. */
void sim_transport_break(struct sim_process *p);
