/* One guest's connection, at the gateway. Frames pass on between the guest and the head, and each side is
 * read only while the other keeps up.
 *
 * Those that set up a data path are changed on the way. The guest's address for packets gives way to that of
 * a forwarder, and the shards' addresses go to the forwarder alone. So no guest ever names an address to UCX,
 * which would trust it, or learns one of the cluster's. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"
#include "proto/ucx.h"

struct dsp_proxies {
    uv_loop_t *loop;
    struct dsp_ucx *ucx;
    LIST_HEAD(, dsp_proxy) list;
};

/* Takes over the guest's channel, and the socket that leads to the head. It ends when either does. */
void dsp_proxy_open(struct dsp_proxies *all, struct dsp_channel_in_transit *guest, int head_fd);
void dsp_proxies_close(struct dsp_proxies *all);
