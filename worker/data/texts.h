/* The text that a config names: corpora in memory, and perhaps a stream to train on. */
#pragma once

#include "worker/data/catalog.h"
#include "worker/data/stream.h"

struct dsp_texts {
    struct dsp_corpus train, validation;
    struct dsp_stream *stream; /* Or NULL. If it is set, `train` is empty. */
    json_t *tokenizers;        /* A list of the folders that dsparam.prepare has left beside the files. */
};

/* Reads "dsparam.data", and fills in `catalog`, which then points into `t`. A bad line fails with
 * DSP_ERR_INPUT, and names its file and line. Both must start zeroed, and be freed whatever the outcome. */
enum dsp_status dsp_texts_open(struct dsp_texts *t, struct dsp_catalog *catalog,
                               const struct dsp_data_request *request, struct dsp_corpus_limits limits,
                               struct dsp_vocabulary vocabulary, struct dsp_error *err);
void dsp_texts_free(struct dsp_texts *t);

/* Returns the corpus that a micro-batch's samples are in. */
const struct dsp_corpus *dsp_texts_corpus(const struct dsp_texts *t, bool validation);
