/* One record of a file, on its way into a corpus. If it is longer than the model takes, it is cut, or it is
 * split into several samples. */
#pragma once

#include "worker/data/corpus.h"

struct dsp_document {
    enum { DSP_DOCUMENT_TEXT, DSP_DOCUMENT_IDS, DSP_DOCUMENT_LABELLED } kind;
    struct dsp_buffer values; /* Its bytes; or its ids as int32_t, followed by any labels. */
    size_t length;            /* In tokens. It is 0 once there is nothing left to add. */
    size_t next;              /* The token at which the next sample starts. */
};

/* Makes it a copy of the text, or empty if that is blank. */
enum dsp_status dsp_document_set_text(struct dsp_document *d, const char *text, size_t size,
                                      struct dsp_error *err);

/* Makes room for the caller to write `length` ids and, if `labelled`, as many labels after them. */
enum dsp_status dsp_document_set_ids(struct dsp_document *d, size_t length, bool labelled, int32_t **ids,
                                     struct dsp_error *err);

/* Adds the next sample of a document that is not empty, and counts it in the corpus's tally. The samples of a
 * split document overlap by one token, so that each target is in exactly one; one that would have no target
 * is left out. Splitting needs a `max_length` of at least 2. */
enum dsp_status dsp_document_add_sample(struct dsp_document *d, bool split, struct dsp_corpus *c,
                                        struct dsp_error *err);

/* Logs what the tally has to tell. `what` names the corpus, as "the training data" does. */
void dsp_corpus_report(const struct dsp_corpus *c, const char *what);
