/* What a step is: DeepSpeed's three batch keys, and our boundary on top of them. */
#pragma once

#include "server/config/config.h"

/* Reads the three keys and works out the missing ones, as DeepSpeed does. What DeepSpeed would refuse is a
 * fault under "dsparam.strict_batch"; otherwise the size wins, and the missing ones are rounded up. */
struct dsp_batch_keys dsp_batch_resolve(struct dsp_settings *s, uint32_t workers);

/* Sets the config's boundary, quotas, caps and batch keys. Its
 * `streamed` and `reproducible` must be set. A step past DSP_MAX_STEP_SAMPLES is a fault, or in a `preview` a
 * warning. A job is not warned of a missing size before it has its offer. */
void dsp_batch_read(struct dsp_config *config, struct dsp_settings *s, uint32_t workers, bool preview,
                    bool has_offer);
