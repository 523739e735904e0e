/* One thing that an operator has changed in a running job, as a request or a line of changes.jsonl gives it.
 * There is no I/O here. */
#pragma once

#include "server/config/config.h"

#define DSP_NAME_SIZE 160
#define DSP_PAUSED_KEY "paused"

struct dsp_change {
    enum dsp_change_kind {
        DSP_CHANGE_PAUSE,
        DSP_CHANGE_RATE,
        DSP_CHANGE_QUOTA,
        DSP_CHANGE_MAX_TOKENS,
        DSP_CHANGE_MICRO_BATCH,
    } kind;
    uint64_t step;              /* The first that it bears on. */
    int64_t number;             /* A quota or a cap, or 0 to undo one; 1 for a pause. */
    json_t *rates;              /* One for each group, or NULL to undo them. Owned. */
    enum dsp_boundary boundary; /* In which a quota counts. */
    char worker[DSP_NAME_SIZE]; /* Whose cap it is. */
};

/* The config key of each boundary's quota. */
extern const char *const dsp_quota_keys[];

/* Fills in all but the step, for a job with this boundary and so many parameter groups. */
enum dsp_status dsp_change_read(struct dsp_change *c, const char *key, json_t *value,
                                enum dsp_boundary boundary, size_t group_count, struct dsp_error *err);

/* {"step": N, "key": KEY, "value": VALUE}, with the key in full. */
json_t *dsp_change_encode(const struct dsp_change *c);
