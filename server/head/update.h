/* Turns a commit into each shard's `update` command.
 *
 * The head works out every tensor's rule, so that shards need neither the model nor the config. Lamb's rate
 * depends on norms of the whole tensor, which may span shards, so Lamb first takes a round of `lamb_norms`.
 */
#pragma once

#include "server/head/rates.h"
#include "server/head/shards.h"
#include "server/head/spec.h"

/* Sends `update`, or `lamb_norms` if some tensor needs those first. */
void dsp_update_begin(struct dsp_spec *spec, struct dsp_shards *shards, const struct dsp_rates *rates,
                      const struct dsp_commit *c);

/* Sends `update`, once every shard has answered `lamb_norms`. */
void dsp_update_on_lamb_norms(struct dsp_spec *spec, struct dsp_shards *shards, const struct dsp_commit *c);
