/* Writes a model's folder from tensors in memory. All of it blocks, so it is for the disk queue. Only a
 * failure with the code DSP_ERR_SYSTEM is the disk's. */
#pragma once

#include "proto/export_plan.h"
#include "server/io/work_queue.h"

#define DSP_WEIGHTS_FILE "model.safetensors"

/* Makes `directory`, and writes the weights as the manifest's export plan says, and then the other files. The
 * sources are `tensors`, of any type, and under other names the buffers and the plan's blobs in `states`.
 * `queue` is told of the progress, and may be NULL. */
enum dsp_status dsp_model_dir_write(const char *directory, const Dsp__Manifest *manifest,
                                    const struct dsp_stored_tensor *tensors, size_t count,
                                    const struct dsp_user_states *states, struct dsp_work_queue *queue,
                                    struct dsp_error *err);

/* Writes the files among `states`, and the manifest's config.json and generation_config.json if it has them.
 */
enum dsp_status dsp_model_dir_write_files(const char *directory, const Dsp__Manifest *manifest,
                                          const struct dsp_user_states *states, struct dsp_error *err);

/* Removes those files, and the directory if it has no others. */
void dsp_model_dir_remove(const char *directory, const struct dsp_user_states *states);
