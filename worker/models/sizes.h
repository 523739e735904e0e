/* What the configs of transformer models share. The same keys are read from a job's "dsparam.model" and from
 * the top of a model folder's config.json, and are exported to the latter. Errors are DSP_ERR_INPUT. */
#pragma once

#include "common/settings.h"
#include "worker/models/transformer.h"

/* A reader of those keys. It leaves its faults in the settings. */
struct dsp_sizes {
    struct dsp_settings *settings;
    const char *prefix; /* Of every key. It is empty in a folder's config.json. */
    bool from_init;     /* The values came from an init folder, and the job may only repeat them. */
    char key[64];
};

/* Hugging Face's, but for `inner`, where 0 stands for its null: four times the width. */
#define DSP_DEFAULT_BLOCKS .layers = 12, .width = 768, .heads = 12, .epsilon = 1e-5F, .deviation = 0.02F

/* The whole key. Valid until the next call. */
const char *dsp_sizes_key(struct dsp_sizes *r, const char *name);

/* Of GPT-2's own name for a size and the one that Hugging Face's other models use, the one that is given. */
const char *dsp_sizes_either(struct dsp_sizes *r, const char *own, const char *general);

void dsp_sizes_read(struct dsp_sizes *r, const char *name, int64_t max, size_t *size);

/* Reads and checks the blocks' sizes. `other_rows` of their width are in the model's other matrices. */
void dsp_sizes_read_blocks(struct dsp_sizes *r, struct dsp_transformer_config *b, uint64_t other_rows);

typedef void dsp_sizes_read_fn(struct dsp_sizes *r, void *config);

/* Has `read` fill `config` from `folder`/config.json, which must be of this "model_type" if it has one.
 * `*document` must start as NULL, and gets the whole file. Release it whatever the outcome. */
enum dsp_status dsp_sizes_load(const char *folder, const char *model_type, dsp_sizes_read_fn *read,
                               void *config, json_t **document, struct dsp_error *err);

/* Has `read` fill `config` from `init_folder`, if there is one, and then from "dsparam.model", where it also
 * refuses any dropout. Leaves faults in `s`. Returns the folder's document or NULL; release it with
 * json_decref(). */
json_t *dsp_sizes_read_job(struct dsp_settings *s, const char *init_folder, const char *model_type,
                           dsp_sizes_read_fn *read, void *config);

/* Takes over `document`, adds the blocks' sizes, and returns it as text; release that with free(). */
char *dsp_sizes_export(json_t *document, const struct dsp_transformer_config *b);
