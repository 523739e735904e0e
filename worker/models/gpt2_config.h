/* A gpt2's sizes, from the job's config or a Hugging Face config.json, and back to the latter. An option that
 * would make it another model is refused by name. Errors are DSP_ERR_INPUT. */
#pragma once

#include "common/settings.h"
#include "worker/models/gpt2.h"

/* Reads `folder`/config.json. */
enum dsp_status dsp_gpt2_config_load(struct dsp_gpt2_config *c, const char *folder, struct dsp_error *err);

/* Reads the keys in "dsparam.model", leaving faults in `s`. With `init_folder`, they may only repeat what its
 * config.json says. Returns that document or NULL; release it with json_decref(). */
json_t *dsp_gpt2_config_read(struct dsp_gpt2_config *c, struct dsp_settings *s, const char *init_folder);

/* The config.json to export; release it with free(). `init` is that folder's document, or NULL. */
char *dsp_gpt2_config_export(const struct dsp_gpt2_config *c, const json_t *init);
