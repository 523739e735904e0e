/* The job's spec: its model, the shape of its data, and its config as the first worker's offer completes it.
 * A new job takes all that from its first worker, and a resumed one from its checkpoint. Every later worker
 * must match it. There is no I/O here. */
#pragma once

#include "proto/user_state.h"
#include "server/head/setup.h"
#include "server/shard/store.h"

/* A tensor as the optimizer sees it. */
struct dsp_tensor_optimizer {
    const struct dsp_optimizer *group;
    uint64_t steps; /* Its own count, since a tensor that nobody used in a step sits that step out. */

    /* Of the latest update. */
    struct dsp_rule rule;
    struct dsp_norms norms;
};

/* Start it with only `setup`. It is either whole or empty, and `manifest` is NULL while it is empty. */
struct dsp_spec {
    const struct dsp_head_setup *setup;
    struct dsp_config config;
    char *offer, *defaults;
    bool has_defaults; /* They are not empty. */

    Dsp__Manifest *manifest;
    struct dsp_layout layout;
    struct dsp_store_shape shape; /* Of all the shards together. */
    struct dsp_optimizer *groups;
    struct dsp_tensor_optimizer *tensors;

    Dsp__Data *data;
    uint32_t *set_sizes;
    uint32_t *lengths; /* Of the training samples, then of the validation samples. No checkpoint has them. */
    size_t length_count, lengths_in;
    uint32_t longest;
    uint64_t epoch_tokens;
};

/* Replaces the spec by that of `join`. A failure leaves it empty. `*config_at_fault` is then set if the job's
 * own config cannot be completed, so that no later worker would do better. */
enum dsp_status dsp_spec_build(struct dsp_spec *s, const Dsp__Join *join, bool *config_at_fault,
                               struct dsp_error *err);
void dsp_spec_clear(struct dsp_spec *s);

/* Takes what may differ from a checkpoint's spec out of a Join that matches it: the config's defaults, and
 * which tensors are frozen. A failure changes nothing. */
enum dsp_status dsp_spec_renew(struct dsp_spec *s, const Dsp__Join *join, struct dsp_error *err);

/* Adds the next of the samples' lengths. */
enum dsp_status dsp_spec_take_lengths(struct dsp_spec *s, const Dsp__Lengths *lengths, struct dsp_error *err);

/* Fails with what differs between the spec and a worker's model or data. */
enum dsp_status dsp_spec_match(const struct dsp_spec *s, const Dsp__Join *join, struct dsp_error *err);

/* Returns what dsp_spec_build() needs to build it again. Release that with dsp_message_free(). */
Dsp__Join *dsp_spec_encode(const struct dsp_spec *s);

/* Gives a job that was saved without an export plan that of a manifest which matches its own. */
void dsp_spec_adopt_export_plan(struct dsp_spec *s, const Dsp__Manifest *offered,
                                const struct dsp_user_states *states);

/* The config as far as it is known. */
static inline const struct dsp_config *dsp_spec_config(const struct dsp_spec *s)
{
    return s->manifest ? &s->config : s->setup->config;
}
