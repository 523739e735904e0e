/* A shard server: a daemon that has one of the shards after the first, or only relays. It only carries
 * commands and notices between that shard and the head, and has no config. */
#pragma once

#include "common/device.h"
#include "proto/locator.h"
#include "proto/region.h"

/* All of it is borrowed until dsp_shard_server_run() returns. */
struct dsp_shard_server_setup {
    struct dsp_locator job;
    uint32_t shard;                 /* 0 for a daemon that only relays. */
    const union dsp_address *local; /* Of the interface for UCX; NULL for the one that reaches the head. */
    struct dsp_machine machine;
    struct dsp_device *device;
};

/* Serves one head after another until the job has ended: DSP_DONE. After a signal, it gives the head time to
 * save, and returns DSP_ERR_LOST: it should be run again. */
enum dsp_status dsp_shard_server_run(const struct dsp_shard_server_setup *setup, struct dsp_error *err);
