/* Turns a commit into each shard's `update` command.
 *
 * The head works out every tensor's rule, so that shards need neither the model nor the config. Lamb's rate
 * depends on norms of the whole tensor, which may span shards, so Lamb first takes a round of `lamb_norms`.
 */
#pragma once

#include "server/head/rates.h"
#include "server/head/shards.h"
#include "server/head/spec.h"

/* What an update needs besides the tensors' rules, as in an Update. */
struct dsp_update_order {
    uint64_t step;
    float scale, average_gain;
    uint32_t steps;
};

/* Leaves each tensor's rule in the spec. */
struct dsp_update_order dsp_update_plan(struct dsp_spec *spec, const struct dsp_rates *rates,
                                        const struct dsp_commit *c);

/* Sends `update`, or `lamb_norms` if some tensor needs those first. */
void dsp_update_send(struct dsp_spec *spec, struct dsp_shards *shards, struct dsp_update_order order);

/* Sends `update`, once every shard has answered `lamb_norms`. */
void dsp_update_on_lamb_norms(struct dsp_spec *spec, struct dsp_shards *shards,
                              struct dsp_update_order order);
