#include "worker/data/jsonl.h"

#include <ctype.h>
#include <jansson.h>

/* As reals, integers past 64 bits in fields that we ignore are no error. */
#define DECODING (JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES)

/* Python writes NaN and Infinity, which JSON lacks. They become empty objects of the same width, so that
 * columns stay true and no field of ours accepts them. */
static void blank_out_non_finite(struct dsp_line line)
{
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    bool quoted = false;
    for (size_t at = 0; at < line.size; at++) {
        quoted ^= line.text[at] == '"';
        at += quoted && line.text[at] == '\\';
        for (size_t i = 0; !quoted && i < DSP_COUNT_OF(words); i++) {
            if (dsp_starts_with(line.text + at, line.size - at, words[i])) {
                memset(line.text + at, ' ', strlen(words[i]));
                line.text[at] = '{';
                line.text[at + 1] = '}';
            }
        }
    }
}

static enum dsp_status parse(struct dsp_line line, json_t **out, struct dsp_error *err)
{
    json_error_t fault;
    *out = json_loadb(line.text, line.size, DECODING, &fault);
    if (!*out) {
        blank_out_non_finite(line);
        *out = json_loadb(line.text, line.size, DECODING, &fault);
    }
    if (*out)
        return DSP_OK;
    /* Jansson leaves some failed allocations without a text. */
    if (!fault.text[0] || json_error_code(&fault) == json_error_out_of_memory)
        return dsp_fail(err, DSP_ERR_MEMORY, "no memory to parse a line of %zu bytes", line.size);
    bool unfinished = json_error_code(&fault) == json_error_premature_end_of_input;
    return dsp_fail(err, DSP_ERR_INPUT, "bad JSON at column %d: %s%s", fault.column, fault.text,
                    unfinished ? "; JSON Lines has one whole object on each line" : "");
}

/* Table writers fill a missing field with null. */
static json_t *field(const json_t *record, const char *name)
{
    json_t *value = json_object_get(record, name);
    return json_is_null(value) ? NULL : value;
}

struct range {
    size_t begin, end;
};

static enum dsp_status check_list(const json_t *record, const char *name, size_t size, struct dsp_error *err)
{
    json_t *list = field(record, name);
    if (list && !json_is_array(list))
        return dsp_fail(err, DSP_ERR_INPUT, "\"%s\" is not a list", name);
    if (list && json_array_size(list) != size)
        return dsp_fail(err, DSP_ERR_INPUT, "\"%s\" has %zu items, but \"input_ids\" has %zu", name,
                        json_array_size(list), size);
    return DSP_OK;
}

/* Narrows `kept` to the tokens that are not padding. Our models need none, and must not learn it. */
static enum dsp_status strip_padding(const json_t *mask, struct range *kept, struct dsp_error *err)
{
    *kept = (struct range){0};
    for (size_t i = 0; i < json_array_size(mask); i++) {
        json_t *item = json_array_get(mask, i);
        bool one = json_is_true(item) || json_number_value(item) == 1;
        if (!one && !json_is_false(item) && !(json_is_number(item) && json_number_value(item) == 0))
            return dsp_fail(err, DSP_ERR_INPUT, "attention_mask[%zu] is not 0 or 1", i);
        if (one && kept->end > 0 && kept->end < i)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "attention_mask[%zu] is a 0 between tokens; only padding at "
                            "either end is supported",
                            kept->end);
        if (one)
            *kept = (struct range){.begin = kept->end > 0 ? kept->begin : i, .end = i + 1};
    }
    return DSP_OK;
}

static enum dsp_status read_ids(const json_t *record, const char *name, struct range kept,
                                uint32_t vocab_size, int32_t *out, struct dsp_error *err)
{
    const json_t *list = field(record, name);
    bool may_mask = strcmp(name, "labels") == 0;
    for (size_t i = kept.begin; i < kept.end; i++) {
        json_t *item = json_array_get(list, i);
        double id = json_number_value(item);
        if (!json_is_number(item) || id != trunc(id))
            return dsp_fail(err, DSP_ERR_INPUT, "%s[%zu] is not a whole number", name, i);
        if ((id < 0 || id >= vocab_size || id > INT32_MAX) && !(may_mask && id == DSP_NO_LABEL))
            return dsp_fail(err, DSP_ERR_INPUT, "%s[%zu] is %.15g, outside the model's vocab_size of %u%s",
                            name, i, id, vocab_size, may_mask && id < 0 ? "; the mask is -100" : "");
        *out++ = (int32_t)id;
    }
    return DSP_OK;
}

static enum dsp_status read_tokens(const json_t *record, uint32_t vocab_size, struct dsp_document *d,
                                   struct dsp_error *err)
{
    struct range kept = {.end = json_array_size(field(record, "input_ids"))};
    DSP_TRY(check_list(record, "input_ids", kept.end, err));
    DSP_TRY(check_list(record, "labels", kept.end, err));
    DSP_TRY(check_list(record, "attention_mask", kept.end, err));
    if (field(record, "attention_mask"))
        DSP_TRY(strip_padding(field(record, "attention_mask"), &kept, err));

    size_t count = kept.end - kept.begin;
    bool labelled = field(record, "labels") != NULL;
    int32_t *ids;
    DSP_TRY(dsp_document_set_ids(d, count, labelled, &ids, err));
    DSP_TRY(read_ids(record, "input_ids", kept, vocab_size, ids, err));
    return labelled ? read_ids(record, "labels", kept, vocab_size, ids + count, err) : DSP_OK;
}

enum dsp_status dsp_jsonl_read(struct dsp_line line, uint32_t vocab_size, struct dsp_document *d,
                               struct dsp_error *err)
{
    json_auto_t *record = NULL;
    DSP_TRY(parse(line, &record, err));
    if (!json_is_object(record))
        return dsp_fail(err, DSP_ERR_INPUT, "not an object; JSON Lines has one whole object on each line");
    if (field(record, "input_ids")) /* A tokenized data set often keeps its text too. */
        return read_tokens(record, vocab_size, d, err);
    json_t *text = field(record, "text");
    if (!json_object_get(record, "text") && !json_object_get(record, "input_ids"))
        return dsp_fail(err, DSP_ERR_INPUT, "the object has neither \"text\" nor \"input_ids\"");
    if (text && !json_is_string(text))
        return dsp_fail(err, DSP_ERR_INPUT, "\"text\" is not a string");
    return dsp_document_set_text(d, json_string_value(text), json_string_length(text), err);
}

bool dsp_jsonl_is_record(struct dsp_line line)
{
    json_auto_t *record = json_loadb(line.text, line.size, DECODING, NULL);
    return field(record, "text") || field(record, "input_ids");
}

bool dsp_jsonl_recognises(struct dsp_line line)
{
    char start[4] = "";
    for (size_t at = 0, size = 0; at < line.size && size < sizeof start - 1; at++)
        if (!isspace((unsigned char)line.text[at]))
            start[size++] = line.text[at];
    /* It opens a list, an object or a list of objects, and then it either ends or opens a key. */
    const char *object = start[0] == '[' ? start + 1 : start;
    return strcmp(start, "[") == 0 || strcmp(object, "{") == 0 || strncmp(object, "{\"", 2) == 0;
}
