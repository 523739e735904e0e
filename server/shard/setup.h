/* What the owner of a daemon's shards gives them: the head, or a shard server. */
#pragma once

#include "proto/region.h"
#include "proto/transport.h"
#include "proto/user_state.h"
#include "server/shard/store.h"

struct dsp_daemon_setup {
    uv_loop_t *loop;
    struct dsp_device *device; /* Borrowed until close, */
    const char *job_dir;       /* as is this. It is NULL if the daemon is to write no checkpoints itself. */
    union dsp_address local;   /* As for dsp_ucx_open(). */
    struct dsp_machine machine;

    void (*notice)(void *owner, const Dsp__Notice *notice, struct dsp_stamp stamp);
    /* The device has failed. The notices that are due still come, and mean nothing. */
    void (*failed)(void *owner, const struct dsp_error *why);
    void *owner;
    /* For a guest's relay: its connection, whenever it has a command. It then uses no UCX. */
    struct dsp_channel *const *tunnel;
};
