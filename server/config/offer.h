/* The first worker's offer: values for what the config leaves open. */
#pragma once

#include "common/settings.h"

/* Writes the offer's values over the "auto" and absent keys in the reader's tree, and notes that in its
 * places. Any other value must mean the same in both. `offer` is an object, and is left as it is. */
void dsp_offer_apply(struct dsp_settings *s, json_t *offer);

/* Adds to the offer those of a worker's defaults that neither it nor the config decides. They may have only
 * keys that can change when a job resumes. All three are objects. */
enum dsp_status dsp_offer_add_defaults(json_t *offer, json_t *config, json_t *defaults,
                                       struct dsp_error *err);
