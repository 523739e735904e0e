/* The keys about 16-bit numbers: how workers may compute, the loss scale, and the types on the wire. */
#pragma once

#include "server/config/config.h"

/* Sets the config's precision, push and broadcast types and loss scale. */
void dsp_precision_read(struct dsp_config *config, struct dsp_settings *s);
