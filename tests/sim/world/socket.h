/* A stream socket: what libuv's TCP handles and its pipes have in common. The operating system's part goes on
 * while a process is frozen: connections are accepted, and bytes arrive. */
#pragma once

#include "tests/sim/world/loop.h"
#include "tests/sim/world/network.h"

struct sim_socket {
    struct sim_source source;
    struct sim_process *process;
    uint16_t port, peer_port; /* 0 for a pipe, whose bytes take no time. */

    bool listening;
    SLIST_ENTRY(sim_socket) next_listener;
    struct sim_socket *accepted; /* During a listener's callback. */

    struct sim_socket *peer;
    struct sim_wire out;
    bool reading;
    bool shut;  /* It sends no more. */
    bool ended; /* It receives no more. */
    size_t bytes_read;

    /* For an end that is outside any process. The size is 0 at the end of the stream. */
    void (*on_bytes)(void *context, const char *bytes, size_t size);
    void *context;
};

/* It is closed when the process dies, and never freed. */
struct sim_socket *sim_socket_new(struct sim_process *p, enum sim_resource_kind kind);
struct sim_socket *sim_socket_of(const void *handle);

/* Has the listener's loop accept `s`. */
void sim_socket_queue(struct sim_socket *listener, struct sim_socket *s);

/* Each returns a code of libuv's. */
int sim_socket_send(struct sim_socket *s, const void *bytes, size_t size);
int sim_socket_shut(struct sim_socket *s);

/* Both ends fail, and what is on the way is lost. */
void sim_socket_reset(void *socket);
