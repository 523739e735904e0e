/* Filling a corpus, one sample at a time. store.c also reads it back and frees it, as corpus.h declares. */
#pragma once

#include "worker/data/corpus.h"

void dsp_corpus_init(struct dsp_corpus *c, struct dsp_corpus_limits limits);

/* Each adds a sample of 1 to max_length tokens: the bytes of text, or ids. Those must be in the vocabulary;
 * labels too, or DSP_NO_LABEL. */
enum dsp_status dsp_corpus_add_text(struct dsp_corpus *c, const char *text, uint32_t length,
                                    struct dsp_error *err);
enum dsp_status dsp_corpus_add_ids(struct dsp_corpus *c, const int32_t *ids, const int32_t *labels,
                                   uint32_t length, struct dsp_error *err);

/* Takes out `count` samples from `first` on, and moves the later ones down. */
void dsp_corpus_remove(struct dsp_corpus *c, size_t first, size_t count);

/* Takes the fingerprint, after the last sample. */
void dsp_corpus_seal(struct dsp_corpus *c);
