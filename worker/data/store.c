/* Each sample takes the fewest bytes per token that fit its values, and has labels only if they differ from
 * its tokens. So equal samples are stored alike whatever file they came from, and hash alike. */
#include "worker/data/store.h"

#include "common/bounds.h"
#include "worker/data/digest.h"

struct entry {
    uint64_t offset : 60;
    uint64_t width : 3; /* Bytes per value, from 1 to 4, lowest first. */
    /* The tokens are followed by all labels but the first, as stored_label() has them. */
    uint64_t labelled : 1;
};

void dsp_corpus_init(struct dsp_corpus *c, struct dsp_corpus_limits limits)
{
    DSP_ASSERT(limits.vocab_size > 0 && limits.max_length > 0);
    *c =
        (struct dsp_corpus){.limits = {limits.vocab_size, DSP_MIN(limits.max_length, DSP_MAX_SAMPLE_LENGTH)}};
}

void dsp_corpus_free(struct dsp_corpus *c)
{
    free(c->values.bytes);
    free(c->entries.bytes);
    free(c->length_bytes.bytes);
    *c = (struct dsp_corpus){0};
}

/* Lists a sample whose values are about to be appended. */
static enum dsp_status add_entry(struct dsp_corpus *c, uint32_t length, unsigned width, bool labelled,
                                 struct dsp_error *err)
{
    DSP_ASSERT(length > 0 && length <= c->limits.max_length);
    if (c->count == DSP_MAX_SAMPLES)
        return dsp_fail(err, DSP_ERR_INPUT, "more than the limit of %d samples", DSP_MAX_SAMPLES);
    struct entry entry = {.offset = c->values.size, .width = width, .labelled = labelled};
    DSP_TRY(dsp_buffer_append(&c->entries, &entry, sizeof entry, err));
    DSP_TRY(dsp_buffer_append(&c->length_bytes, &length, sizeof length, err));
    c->lengths = (uint32_t *)c->length_bytes.bytes;
    c->count++;
    c->token_count += length;
    c->longest = DSP_MAX(c->longest, length);
    return DSP_OK;
}

enum dsp_status dsp_corpus_add_text(struct dsp_corpus *c, const char *text, uint32_t length,
                                    struct dsp_error *err)
{
    uint32_t vocab_size = c->limits.vocab_size;
    for (uint32_t i = 0; vocab_size <= UINT8_MAX && i < length; i++)
        if ((unsigned char)text[i] >= vocab_size)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "the byte %u is past the model's vocab_size of %u; text needs 256",
                            (unsigned char)text[i], vocab_size);
    DSP_TRY(add_entry(c, length, 1, false, err));
    return dsp_buffer_append(&c->values, text, length, err);
}

static uint32_t stored_label(int32_t label)
{
    return label == DSP_NO_LABEL ? 0 : (uint32_t)label + 1;
}

static void put(struct dsp_buffer *values, uint32_t value, unsigned width)
{
    for (unsigned i = 0; i < width; i++)
        values->bytes[values->size++] = (char)(value >> 8 * i);
}

static uint32_t get(const unsigned char *values, size_t index, unsigned width)
{
    uint32_t value = 0;
    for (unsigned i = 0; i < width; i++)
        value |= (uint32_t)values[index * width + i] << 8 * i;
    return value;
}

enum dsp_status dsp_corpus_add_ids(struct dsp_corpus *c, const int32_t *ids, const int32_t *labels,
                                   uint32_t length, struct dsp_error *err)
{
    uint32_t bits = 0;
    bool labelled = memcmp(ids + 1, labels + 1, (length - 1) * sizeof *ids) != 0;
    for (uint32_t i = 0; i < length; i++)
        bits |= (uint32_t)ids[i] | (labelled && i > 0 ? stored_label(labels[i]) : 0);
    unsigned width = 1 + (bits > 0xff) + (bits > 0xffff) + (bits > 0xffffff);

    DSP_TRY(add_entry(c, length, width, labelled, err));
    DSP_TRY(dsp_buffer_reserve(&c->values, (size_t)2 * length * width, err));
    for (uint32_t i = 0; i < length; i++)
        put(&c->values, (uint32_t)ids[i], width);
    for (uint32_t i = 1; labelled && i < length; i++)
        put(&c->values, stored_label(labels[i]), width);
    return DSP_OK;
}

static void excise(struct dsp_buffer *b, size_t at, size_t size)
{
    memmove(b->bytes + at, b->bytes + at + size, b->size - at - size);
    b->size -= size;
}

void dsp_corpus_remove(struct dsp_corpus *c, size_t first, size_t count)
{
    if (count == 0)
        return;
    struct entry *entries = (struct entry *)c->entries.bytes;
    size_t end = first + count, at = entries[first].offset;
    size_t size = (end < c->count ? (size_t)entries[end].offset : c->values.size) - at;
    for (size_t i = first; i < end; i++)
        c->token_count -= c->lengths[i];
    for (size_t i = end; i < c->count; i++)
        entries[i].offset -= size;
    excise(&c->values, at, size);
    excise(&c->entries, first * sizeof *entries, count * sizeof *entries);
    excise(&c->length_bytes, first * sizeof *c->lengths, count * sizeof *c->lengths);
    c->count -= count;
}

void dsp_corpus_seal(struct dsp_corpus *c)
{
    const struct dsp_buffer *parts[] = {&c->length_bytes, &c->entries, &c->values};
    crypto_generichash_state digest;
    dsp_digest_start(&digest);
    for (size_t i = 0; i < DSP_COUNT_OF(parts); i++)
        dsp_digest_add(&digest, parts[i]->bytes, parts[i]->size);
    c->fingerprint = dsp_digest_end(&digest);
}

uint32_t dsp_corpus_get(const struct dsp_corpus *c, size_t sample, uint32_t length, int32_t *tokens,
                        int32_t *targets)
{
    DSP_ASSERT(sample < c->count && length > 0 && length <= c->lengths[sample]);
    struct entry entry = ((const struct entry *)c->entries.bytes)[sample];
    const unsigned char *values = (const unsigned char *)c->values.bytes + entry.offset;
    uint32_t labels_at = c->lengths[sample], target_count = 0;
    for (uint32_t i = 0; i < length; i++)
        tokens[i] = (int32_t)get(values, i, entry.width);
    for (uint32_t i = 0; i + 1 < length; i++) {
        uint32_t label =
            entry.labelled ? get(values, labels_at + i, entry.width) : stored_label(tokens[i + 1]);
        targets[i] = label ? (int32_t)(label - 1) : DSP_NO_LABEL;
        target_count += label != 0;
    }
    targets[length - 1] = DSP_NO_LABEL;
    return target_count;
}
