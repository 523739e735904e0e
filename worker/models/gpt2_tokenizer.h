/* Which tokenizer a gpt2's ids are from. The job's config, the init folder and the data may each have one.
 * They must agree, and the export gets the last. */
#pragma once

#include "worker/data/texts.h"
#include "worker/models/gpt2.h"
#include "worker/models/tokenizer.h"

/* Set the first three, which are borrowed, and zero the rest. Then call the functions in their order here. */
struct dsp_gpt2_tokenizer {
    const struct dsp_gpt2_config *config;
    const char *init_folder; /* Or NULL. */
    const json_t *init;      /* Its config.json. */
    struct dsp_tokenizer chosen;
};

/* `folder` is the one that "dsparam.model.tokenizer" names, or NULL. */
enum dsp_status dsp_gpt2_tokenizer_open(struct dsp_gpt2_tokenizer *g, const char *folder,
                                        struct dsp_error *err);

/* What the data's reader needs to know. It is valid until the next call. */
struct dsp_vocabulary dsp_gpt2_tokenizer_vocabulary(const struct dsp_gpt2_tokenizer *g);

/* Takes the data's tokenizers. If there is still none, it is that of bytes where the data or the model's size
 * shows as much. */
enum dsp_status dsp_gpt2_tokenizer_take_data(struct dsp_gpt2_tokenizer *g, const struct dsp_texts *texts,
                                             struct dsp_error *err);

/* Gives the tokenizer's files and generation_config.json, as the task's `export_files`. */
enum dsp_status dsp_gpt2_tokenizer_export(const struct dsp_gpt2_tokenizer *g, json_t **files,
                                          struct dsp_error *err);

void dsp_gpt2_tokenizer_free(struct dsp_gpt2_tokenizer *g);
