/* Hugging Face's GPT2LMHeadModel, without dropout, over sequences that lie end to end. */
#pragma once

#include "worker/models/classifier.h"
#include "worker/models/transformer.h"

struct dsp_gpt2_config {
    struct dsp_transformer_config blocks;
    size_t vocab_size, positions;
};

struct dsp_gpt2;

/* Adds the model's tensors to `weights`; they need memory before anything below is called. The device, which
 * must have layers, is borrowed for the model's life. */
struct dsp_gpt2 *dsp_gpt2_new(const struct dsp_gpt2_config *config, struct dsp_device *d,
                              struct dsp_weights *weights);
void dsp_gpt2_free(struct dsp_gpt2 *m); /* Takes NULL. */

/* Takes all the memory that passes over `max_tokens` need. It first gives back any that it took before. */
enum dsp_status dsp_gpt2_reserve(struct dsp_gpt2 *m, size_t max_tokens, struct dsp_error *err);

/* All in host memory. No sequence is longer than the model's positions, and every id is in its vocabulary. */
struct dsp_text_batch {
    size_t sequences;
    const uint32_t *starts; /* Each sequence's first token, then the number of tokens. */
    const int32_t *tokens;
    const int32_t *targets; /* What to predict from each token; negative for nothing. */
};

/* Allocates nothing. */
enum dsp_status dsp_gpt2_run(struct dsp_gpt2 *m, const struct dsp_text_batch *batch, struct dsp_pass pass,
                             struct dsp_marks *score, struct dsp_error *err);

/* Writes the vocab_size logits of the token after one sequence, to host memory. */
enum dsp_status dsp_gpt2_predict(struct dsp_gpt2 *m, const int32_t *tokens, uint32_t count, float *logits,
                                 struct dsp_error *err);
