/* The keys that no reader has asked for. Each is refused by name, or listed with why it changes nothing. */
#pragma once

#include "common/settings.h"

#define DSP_FEATURE_IS_OFF "the feature is off"

/* For a reason that only a reader can see: adds key -> reason to `ignored`, if the key is given. */
void dsp_unknown_keys_ignore(struct dsp_settings *s, const char *key, const char *reason, json_t *ignored);

/* Call it after every reader. Adds dotted key -> reason to `ignored`. */
void dsp_unknown_keys_review(struct dsp_settings *s, json_t *ignored);
