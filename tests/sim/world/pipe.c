/* libuv's pipes, under the product's own control socket. The product binds a real socket in the job's
 * directory, but nothing ever listens on that one. So the next head finds it abandoned, as after a crash. */
#include "tests/sim/world/pipe.h"

#include <unistd.h>

int uv_pipe_init(uv_loop_t *loop, uv_pipe_t *handle, DSP_UNUSED int ipc)
{
    sim_source_attach(&sim_socket_new(sim_self(), SIM_PIPE)->source, loop, (uv_handle_t *)handle,
                      UV_NAMED_PIPE);
    return 0;
}

int uv_pipe_open(uv_pipe_t *handle, uv_file file)
{
    close(file);
    sim_self()->control = sim_socket_of(handle);
    return 0;
}

bool sim_pipe_is_listening(const struct sim_process *p)
{
    return p->control && p->control->listening;
}

struct sim_socket *sim_pipe_connect(struct sim_process *p,
                                    void (*on_bytes)(void *context, const char *bytes, size_t size),
                                    void *context)
{
    struct sim_socket *client = DSP_NEW(struct sim_socket);
    *client =
        (struct sim_socket){.peer = sim_socket_new(p, SIM_PIPE), .on_bytes = on_bytes, .context = context};
    client->peer->peer = client;
    sim_socket_queue(p->control, client->peer);
    return client;
}
