/* What the head is started with. */
#pragma once

#include "common/device.h"
#include "proto/region.h"
#include "server/checkpoint/manifest.h"
#include "server/io/job_dir.h"

/* All of it is borrowed until dsp_head_run() returns. */
struct dsp_head_setup {
    const struct dsp_config_source *source;
    const struct dsp_config *config;     /* As read without a worker's offer. */
    const struct dsp_checkpoint *resume; /* NULL for a new job. */
    bool resume_is_checked;              /* Its vectors have their checksums. */
    uint32_t workers;                    /* The count that resolves the batch size. */
    uint32_t quorum;                     /* How many workers a new job's first step waits for. */
    uint32_t shards;                     /* Counting the head's own. Replicas may need one more daemon. */
    const struct dsp_job_dir *dir;
    union dsp_address listen;
    const char *control_path;
    struct dsp_machine machine;
    struct dsp_device *device;
};
