/* Optimizers as users name them. */
#pragma once

#include "common/optimizer.h"
#include "common/settings.h"

/* Reads the "optimizer" section. Returns false if that names no type. */
bool dsp_optimizer_read(struct dsp_optimizer *o, struct dsp_settings *s);
