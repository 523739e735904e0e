#include "worker/data/reader.h"

#include <ctype.h>

#include "worker/data/jsonl.h"
#include "worker/data/names.h"

#define PREAMBLE_LINES 16
#define TABLE "a table, whose raw lines are read only if dsparam.data.format is \"text\""
#define SET_FORMAT "set dsparam.data.format to \"jsonl\" or \"text\""

static bool is_undecided(enum dsp_format format)
{
    return format == DSP_FORMAT_BY_NAME || format == DSP_FORMAT_BY_CONTENT;
}

enum dsp_status dsp_reader_open(struct dsp_reader *r, const char *path, struct dsp_text_layout layout,
                                struct dsp_error *err)
{
    struct dsp_lines lines;
    DSP_TRY(dsp_lines_open(&lines, path, err));
    bool is_named_jsonl = dsp_is_named(path, DSP_JSON_NAMES);
    *r = (struct dsp_reader){
        .path = dsp_strdup(path),
        .lines = lines,
        .format = is_undecided(layout.format) && is_named_jsonl ? DSP_FORMAT_JSONL : layout.format,
        .separator = layout.separator ? dsp_strdup(layout.separator) : NULL,
        .split = layout.split,
        .refuses_text = layout.refuses_text,
    };
    return DSP_OK;
}

void dsp_reader_close(struct dsp_reader *r)
{
    free(r->document.values.bytes);
    free(r->record.bytes);
    free(r->separator);
    dsp_lines_close(&r->lines);
    free(r->path);
}

static enum dsp_status end_record(struct dsp_reader *r, struct dsp_error *err)
{
    size_t size = r->record.size;
    r->record.size = 0;
    return size > 0 ? dsp_document_set_text(&r->document, r->record.bytes, size - 1, err) : DSP_OK;
}

/* Editors leave blank lines at the end of a file, so these are not part of the last record. */
static enum dsp_status end_last_record(struct dsp_reader *r, struct dsp_error *err)
{
    size_t size = dsp_trimmed_size(r->record.bytes, r->record.size);
    while (size > 0 && r->record.bytes[size - 1] != '\n')
        size++;
    r->record.size = size;
    return size > 0 ? end_record(r, err) : DSP_DONE;
}

static enum dsp_status read_text(struct dsp_reader *r, struct dsp_line line, struct dsp_error *err)
{
    if (!r->separator)
        return dsp_document_set_text(&r->document, line.text, line.size, err);
    size_t size = dsp_trimmed_size(r->separator, strlen(r->separator));
    if (dsp_trimmed_size(line.text, line.size) == size && memcmp(line.text, r->separator, size) == 0)
        return end_record(r, err);
    DSP_TRY(dsp_buffer_append(&r->record, line.text, line.size, err));
    return dsp_buffer_append(&r->record, "\n", 1, err);
}

/* Whether a line is a few names with commas, tabs or semicolons between them, of which one is "text" or
 * "completion". Prose would have spaces. */
static bool is_header(struct dsp_line line)
{
    for (size_t i = 0; i < line.size; i++)
        if (!isalnum((unsigned char)line.text[i]) && !strchr(",;\t\"_-.", line.text[i]))
            return false;
    DSP_AUTOFREE char *names = dsp_format("%.*s", (int)DSP_MIN(line.size, 1024), line.text);
    return strpbrk(names, ",;\t") && dsp_is_named(names, "?(*[,;\t])?(\")@(text|completion)?(\")?([,;\t]*)");
}

static bool opens_array(struct dsp_line line)
{
    const char *bracket = memchr(line.text, '[', line.size);
    return bracket && dsp_trimmed_size(line.text, (size_t)(bracket - line.text)) == 0;
}

/* Takes the first line that is not blank. */
static enum dsp_status settle_format(struct dsp_reader *r, struct dsp_line line, struct dsp_error *err)
{
    bool json = r->format != DSP_FORMAT_TEXT && dsp_jsonl_recognises(line);
    if (json && opens_array(line)) {
        r->conversion = (struct dsp_conversion){true, .is_chat = true};
        r->format = DSP_FORMAT_JSONL;
        return dsp_fail(err, DSP_ERR_INPUT, "this is a JSON array, not JSON Lines");
    }
    if (!is_undecided(r->format))
        return DSP_OK;
    if (json && r->format == DSP_FORMAT_BY_NAME)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "this looks like JSON Lines, but the file's name does not; " SET_FORMAT);
    if (is_header(line)) {
        r->conversion = (struct dsp_conversion){true, .format = "csv"};
        return dsp_fail(err, DSP_ERR_INPUT, "this is the header of " TABLE);
    }
    r->format = json ? DSP_FORMAT_JSONL : DSP_FORMAT_TEXT;
    r->guessed = true;
    return DSP_OK;
}

/* The first line that is not blank decides, but a comment or a title must not turn JSON Lines into text. */
static enum dsp_status check_format(struct dsp_reader *r, struct dsp_line line, struct dsp_error *err)
{
    if (!r->has_begun && dsp_trimmed_size(line.text, line.size) > 0) {
        r->has_begun = true;
        DSP_TRY(settle_format(r, line, err));
    }
    if (r->guessed && r->format == DSP_FORMAT_TEXT && r->lines.number <= PREAMBLE_LINES &&
        dsp_jsonl_is_record(line))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "this looks like JSON Lines, but the first line does not; " SET_FORMAT);
    return DSP_OK;
}

/* These have no mark that their content could be known by. */
static enum dsp_status check_name(struct dsp_reader *r, struct dsp_error *err)
{
    static const struct {
        const char *pattern, *objection;
    } kinds[] = {
        {"*.csv?(.gz)", "is CSV, " TABLE},
        {"*.tsv?(.gz)", "is TSV, " TABLE},
        {"*.arrow", "is an Arrow file"},
        {"*.bin", "is named like nanoGPT's binary token ids"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(kinds); i++) {
        if (dsp_is_named(r->path, kinds[i].pattern)) {
            r->conversion = (struct dsp_conversion){true, .is_unbroken = dsp_is_named(r->path, "*.bin")};
            return dsp_fail(err, DSP_ERR_INPUT, "%s", kinds[i].objection);
        }
    }
    return DSP_OK;
}

static enum dsp_status read_json(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_line line,
                                 struct dsp_error *err)
{
    if (dsp_trimmed_size(line.text, line.size) == 0)
        return DSP_OK;
    DSP_TRY(dsp_jsonl_read(line, c->limits.vocab_size, &r->document, &r->conversion, err));
    c->tally.empty_records += r->document.length == 0;
    return DSP_OK;
}

/* Fills the document, if the line ends one. */
static enum dsp_status read_line(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err)
{
    if (r->lines.number == 0 && is_undecided(r->format))
        DSP_TRY(check_name(r, err));
    struct dsp_line line;
    enum dsp_status status = dsp_lines_next(&r->lines, &line, err);
    if (r->lines.is_parquet)
        r->conversion = (struct dsp_conversion){
            true, .format = dsp_is_named(r->path, "*.parquet") ? NULL : "parquet", .is_chat = true};
    if (status != DSP_OK)
        return status == DSP_DONE ? end_last_record(r, err) : status;
    DSP_TRY(check_format(r, line, err));
    return r->format == DSP_FORMAT_JSONL ? read_json(r, c, line, err) : read_text(r, line, err);
}

static enum dsp_status add_sample(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err)
{
    if (!r->refuses_text || r->document.kind != DSP_DOCUMENT_TEXT)
        return dsp_document_add_sample(&r->document, r->split, c, err);
    r->conversion =
        (struct dsp_conversion){true, .format = r->format == DSP_FORMAT_TEXT && !r->guessed ? "text" : NULL};
    return dsp_fail(err, DSP_ERR_INPUT, "this is text, but the model takes the ids of its own tokenizer");
}

enum dsp_status dsp_reader_next(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err)
{
    enum dsp_status status = DSP_OK;
    for (size_t before = c->count; status == DSP_OK && c->count == before;)
        status = r->document.length > 0 ? add_sample(r, c, err) : read_line(r, c, err);
    if (status == DSP_OK || status == DSP_DONE)
        return status;
    if (r->format == DSP_FORMAT_JSONL && !dsp_is_named(r->path, DSP_JSON_NAMES) && !r->conversion.format)
        r->conversion.format = "json";
    if (r->conversion.needed && r->format == DSP_FORMAT_TEXT && !r->guessed)
        dsp_error_set(err, status, "%s; take out dsparam.data.format", err->text);
    if (r->lines.number == 0)
        return dsp_fail(err, status, "%s %s", r->path, err->text);
    return dsp_wrap(err, "%s:%zu", r->path, r->lines.number);
}
