/* The keys of a job with local steps, in which each worker runs an optimizer of its own through a round of
 * steps, and the daemons combine the changes. */
#pragma once

#include "server/config/config.h"

/* Call it after the other topics. What they have read for the daemons' update, it gives to the workers'. */
void dsp_local_steps_read(struct dsp_config *c, struct dsp_settings *s);
