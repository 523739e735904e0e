/* The keys that no reader has asked for. Each is refused by name, or listed with why it changes nothing. */
#pragma once

#include "common/settings.h"

#define DSP_PLACE_OF_SET "--set"
#define DSP_UNKNOWN_KEY "neither DeepSpeed nor dsparam reads a key of this name here"

#define DSP_FEATURE_IS_OFF "the feature is off"

/* Call it after every reader. Adds dotted key -> reason to the settings' `ignored`. */
void dsp_unknown_keys_review(struct dsp_settings *s);
