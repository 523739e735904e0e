/* A client's end of a process's control socket. */
#pragma once

#include "tests/sim/world/socket.h"

bool sim_pipe_is_listening(const struct sim_process *p);

/* The process must be listening. `on_bytes` is called outside any process. */
struct sim_socket *sim_pipe_connect(struct sim_process *p,
                                    void (*on_bytes)(void *context, const char *bytes, size_t size),
                                    void *context);
