/* A worker's description of its data, which the library and the head check alike. */
#pragma once

#include "proto/frame.h"

/* `data` may be NULL or come from anywhere. Gives the number of training and validation samples together. */
enum dsp_status dsp_data_check(const Dsp__Data *data, size_t *length_count, struct dsp_error *err);

/* The `lengths_hash` of data whose first `training` lengths are of training samples, and the rest of
 * validation samples. */
uint64_t dsp_data_hash_lengths(const uint32_t *lengths, size_t training, size_t count);

/* Fails with DSP_ERR_MISMATCH, and names the first difference. Both must have passed dsp_data_check(). */
enum dsp_status dsp_data_match(const Dsp__Data *job, const Dsp__Data *worker, struct dsp_error *err);
