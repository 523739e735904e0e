#include "worker/data/document.h"

#include "common/log.h"
#include "worker/data/lines.h"
#include "worker/data/store.h"

enum dsp_status dsp_document_set_text(struct dsp_document *d, const char *text, size_t size,
                                      struct dsp_error *err)
{
    d->kind = DSP_DOCUMENT_TEXT;
    d->values.size = d->length = d->next = 0;
    if (dsp_trimmed_size(text, size) == 0)
        return DSP_OK;
    DSP_TRY(dsp_buffer_append(&d->values, text, size, err));
    d->length = size;
    return DSP_OK;
}

enum dsp_status dsp_document_set_ids(struct dsp_document *d, size_t length, bool labelled, int32_t **ids,
                                     struct dsp_error *err)
{
    d->kind = labelled ? DSP_DOCUMENT_LABELLED : DSP_DOCUMENT_IDS;
    d->values.size = d->length = d->next = 0;
    DSP_TRY(dsp_buffer_reserve(&d->values, (labelled ? 2 : 1) * length * sizeof **ids, err));
    d->length = length;
    *ids = (int32_t *)d->values.bytes;
    return DSP_OK;
}

static bool has_target(const int32_t *labels, uint32_t length)
{
    for (uint32_t i = 1; i < length; i++)
        if (labels[i] != DSP_NO_LABEL)
            return true;
    return false;
}

static enum dsp_status add_range(const struct dsp_document *d, uint32_t length, bool is_split,
                                 struct dsp_corpus *c, struct dsp_error *err)
{
    if (d->kind == DSP_DOCUMENT_TEXT)
        return dsp_corpus_add_text(c, d->values.bytes + d->next, length, err);
    const int32_t *ids = (const int32_t *)d->values.bytes + d->next;
    const int32_t *labels = d->kind == DSP_DOCUMENT_LABELLED ? ids + d->length : ids;
    return is_split && !has_target(labels, length) ? DSP_OK : dsp_corpus_add_ids(c, ids, labels, length, err);
}

enum dsp_status dsp_document_add_sample(struct dsp_document *d, bool split, struct dsp_corpus *c,
                                        struct dsp_error *err)
{
    uint32_t most = c->limits.max_length, length = (uint32_t)DSP_MIN(d->length - d->next, most);
    bool is_long = d->length > most;
    DSP_ASSERT(d->length > 0 && (!split || most > 1));
    if (d->next == 0) {
        c->tally.documents++;
        c->tally.tokens += d->length;
        c->tally.long_documents += is_long;
        c->tally.lost_tokens += split ? 0 : d->length - length;
        c->tally.has_text |= d->kind == DSP_DOCUMENT_TEXT;
    }
    DSP_TRY(add_range(d, length, split && is_long, c, err));
    if (split && d->next + length < d->length)
        d->next += length - 1;
    else
        d->length = 0;
    return DSP_OK;
}

void dsp_corpus_report(const struct dsp_corpus *c, const char *what)
{
    const struct dsp_tally *t = &c->tally;
    if (t->empty_records > 0)
        dsp_warn("skipped %" PRIu64 " empty record%s in %s", t->empty_records,
                 t->empty_records > 1 ? "s" : "", what);
    if (t->lost_tokens > 0)
        dsp_warn("cut %" PRIu64 " of %" PRIu64
                 " samples to the model's n_positions, %u tokens, which loses %" PRIu64 " of the %" PRIu64
                 " tokens (%.3g%%) in %s; to keep them, set dsparam.data.long to \"split\"",
                 t->long_documents, t->documents, c->limits.max_length, t->lost_tokens, t->tokens,
                 100.0 * (double)t->lost_tokens / (double)t->tokens, what);
    else if (t->long_documents > 0)
        dsp_log("split %" PRIu64 " of the %" PRIu64 " documents in %s into samples of at most %u tokens",
                t->long_documents, t->documents, what, c->limits.max_length);
}
