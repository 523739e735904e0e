/* The config of the last head of a job with replicas, which it leaves in the job directory. A head on another
 * host may have neither its file nor its --set. Both calls do disk I/O. */
#pragma once

#include "server/config/config.h"
#include "server/io/job_dir.h"

/* `workers` is the number that resolves the batch size. */
enum dsp_status dsp_head_config_write(const struct dsp_job_dir *dir, const struct dsp_config_source *source,
                                      uint32_t workers, struct dsp_error *err);
enum dsp_status dsp_head_config_read(const char *job_dir, struct dsp_config_source *source, uint32_t *workers,
                                     struct dsp_error *err);
