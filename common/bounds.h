/* The largest job that dsparam takes. Anything past these is refused at once, by name. */
#pragma once

#include <stdint.h>

#define DSP_MAX_WORKERS 4096
#define DSP_MAX_SHARDS 1024
#define DSP_MAX_DAEMONS (DSP_MAX_SHARDS + DSP_MAX_WORKERS) /* With those that only relay. */
/* A job with replicas takes so many daemons beyond those that it waits for, on hosts that would have none. */
#define DSP_EXTRA_DAEMONS 2
#define DSP_MAX_REPLICAS 2 /* Copies of a shard, counting the primary. */
#define DSP_MAX_STATE_BYTES (1 << 30)
#define DSP_MAX_TENSORS 65536
#define DSP_MAX_GROUPS 4096
#define DSP_MAX_METRICS 256
#define DSP_MAX_RANK 8
#define DSP_MAX_PARAMETERS (UINT64_C(1) << 40)
#define DSP_MAX_SAMPLES 2000000000
#define DSP_MAX_VALIDATION_SETS 1024
#define DSP_MAX_SAMPLE_LENGTH 1000000000
#define DSP_MAX_STEP_SAMPLES (1 << 24)
#define DSP_MAX_STEP_TOKENS ((int64_t)DSP_MAX_STEP_SAMPLES * DSP_MAX_SAMPLE_LENGTH)
#define DSP_MAX_LEASE_SAMPLES (1 << 20)
#define DSP_MAX_STEPS INT64_C(1000000000000)
#define DSP_MAX_LOCAL_STEPS 10000
#define DSP_MAX_CONFIG_BYTES (1 << 20)
#define DSP_MAX_THREADS 1024
