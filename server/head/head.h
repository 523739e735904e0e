/* The head: the shell around the ledger. It turns what happens on sockets, timers and the shards into the
 * ledger's events, and the ledger's actions into messages and commands. */
#pragma once

#include "common/device.h"
#include "proto/region.h"
#include "server/checkpoint/directory.h"
#include "server/job_dir.h"

/* All of it is borrowed until dsp_head_run() returns. */
struct dsp_head_setup {
    const struct dsp_config_source *source;
    const struct dsp_config *config;     /* As read without an offer. */
    const struct dsp_checkpoint *resume; /* NULL for a new job. */
    uint32_t workers;                    /* The count that resolves the batch size. */
    uint32_t quorum;                     /* How many the first step waits for. */
    uint32_t shards;                     /* Counting the head's own. */
    const struct dsp_job_dir *dir;
    union dsp_address listen;
    const char *control_path;
    struct dsp_machine machine;
    struct dsp_device *device;
};

/* Runs the job to its end, and returns how that went: DSP_ERR_LOST if a signal ended it, and it should be run
 * again. */
enum dsp_status dsp_head_run(const struct dsp_head_setup *setup, struct dsp_error *err);
