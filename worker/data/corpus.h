/* Token sequences in memory, numbered from 0 in the order in which they were added. */
#pragma once

#include "worker/data/buffer.h"

#define DSP_NO_LABEL (-100)

struct dsp_corpus_limits {
    uint32_t vocab_size; /* An id at or past this is an error. */
    uint32_t max_length; /* Of a sample. */
};

/* What has been read into a corpus, including any samples that have since been removed. */
struct dsp_tally {
    uint64_t documents, tokens;
    uint64_t long_documents; /* Over max_length, and so cut or split. */
    uint64_t lost_tokens;    /* By cutting. */
    uint64_t empty_records;
    bool has_text; /* Some tokens are the bytes of text. */
};

struct dsp_corpus {
    size_t count;
    uint32_t *lengths; /* Each at least 1. */
    uint64_t token_count;
    uint32_t longest;
    uint64_t fingerprint; /* Of the tokens and labels. */
    struct dsp_tally tally;
    struct dsp_corpus_limits limits;
    struct dsp_buffer values, entries, length_bytes; /* Only store.c uses these. */
};

void dsp_corpus_free(struct dsp_corpus *c);

/* Writes a sample's first `length` tokens, from 1 to all, and for each the token to predict from it: the next
 * one's label, or DSP_NO_LABEL. Returns how many targets are not that. */
uint32_t dsp_corpus_get(const struct dsp_corpus *c, size_t sample, uint32_t length, int32_t *tokens,
                        int32_t *targets);
