/* The files of a Hugging Face tokenizer. dsworker never runs one. It compares them, and exports them. */
#pragma once

#include <jansson.h>

#include "common/error.h"

/* Zeroed, it is no tokenizer. */
struct dsp_tokenizer {
    char *origin;  /* Its folder, or "bytes". */
    json_t *files; /* Name -> bytes, as a string that need not be UTF-8. */
};

/* Leaves `t` zeroed if the folder has no tokenizer. Free it whatever the outcome. */
enum dsp_status dsp_tokenizer_load(struct dsp_tokenizer *t, const char *folder, struct dsp_error *err);

/* The tokenizer whose ids are the bytes of UTF-8 text. It has no special tokens. */
struct dsp_tokenizer dsp_tokenizer_of_bytes(void);
void dsp_tokenizer_free(struct dsp_tokenizer *t);

/* Whether they give their tokens the same ids. Added tokens are not compared. */
bool dsp_tokenizer_agrees(const struct dsp_tokenizer *a, const struct dsp_tokenizer *b);
bool dsp_tokenizer_is_bytes(const struct dsp_tokenizer *t);
bool dsp_tokenizer_has_chat_template(const struct dsp_tokenizer *t);

/* Returns an object with those of "bos_token_id", "eos_token_id" and "pad_token_id" that its files settle.
 * Release it with json_decref(). */
json_t *dsp_tokenizer_special_ids(const struct dsp_tokenizer *t);
