/* Writes the job's result, model/: the tensors and the buffers, as the manifest's export plan has them, and
 * its configs and its tokenizer's files. If the job keeps an average of the parameters, the subdirectory ema/
 * gets the same files for that. */
#pragma once

#include "proto/user_state.h"
#include "server/head/spec.h"
#include "server/head/transfer.h"

/* The disk queue reads `spec`, so that must not change until DSP_HEAD_MODEL_EXPORTED. */
struct dsp_export_request {
    struct dsp_transfers *transfers;
    const struct dsp_spec *spec;
    const struct dsp_user_states *user_states;
    uint64_t checkpoint; /* The step whose checkpoint to read, or DSP_NO_VERSION to read the shards. */
};

/* Begin with DSP_VECTOR_PARAMETERS. The average follows by itself. Only a failure with the code
 * DSP_ERR_SYSTEM is the disk's, and worth another try. */
void dsp_export_begin(const struct dsp_export_request *request, enum dsp_vector vector);
