#include "worker/data/reader.h"

#include <fnmatch.h>

#include "worker/data/jsonl.h"

#define PREAMBLE_LINES 16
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
    bool is_named_jsonl = fnmatch("*.@(jsonl|ndjson|json)?(.gz)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
    *r = (struct dsp_reader){
        .path = dsp_strdup(path),
        .lines = lines,
        .format = is_undecided(layout.format) && is_named_jsonl ? DSP_FORMAT_JSONL : layout.format,
        .separator = layout.separator ? dsp_strdup(layout.separator) : NULL,
        .split = layout.split,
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

/* The first line that is not blank decides, but a comment or a title must not turn JSON Lines into text. */
static enum dsp_status guess_format(struct dsp_reader *r, struct dsp_line line, struct dsp_error *err)
{
    if (is_undecided(r->format) && dsp_trimmed_size(line.text, line.size) > 0) {
        bool jsonl = dsp_jsonl_recognises(line);
        if (jsonl && r->format == DSP_FORMAT_BY_NAME)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "this looks like JSON Lines, but the file's name does not; " SET_FORMAT);
        r->format = jsonl ? DSP_FORMAT_JSONL : DSP_FORMAT_TEXT;
        r->guessed = true;
    }
    if (r->guessed && r->format == DSP_FORMAT_TEXT && r->lines.number <= PREAMBLE_LINES &&
        dsp_jsonl_is_record(line))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "this looks like JSON Lines, but the first line does not; " SET_FORMAT);
    return DSP_OK;
}

static enum dsp_status read_json(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_line line,
                                 struct dsp_error *err)
{
    if (dsp_trimmed_size(line.text, line.size) == 0)
        return DSP_OK;
    DSP_TRY(dsp_jsonl_read(line, c->limits.vocab_size, &r->document, err));
    c->tally.empty_records += r->document.length == 0;
    return DSP_OK;
}

/* Fills the document, if the line ends one. */
static enum dsp_status read_line(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err)
{
    struct dsp_line line;
    enum dsp_status status = dsp_lines_next(&r->lines, &line, err);
    if (status != DSP_OK)
        return status == DSP_DONE ? end_last_record(r, err) : status;
    DSP_TRY(guess_format(r, line, err));
    return r->format == DSP_FORMAT_JSONL ? read_json(r, c, line, err) : read_text(r, line, err);
}

enum dsp_status dsp_reader_next(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err)
{
    enum dsp_status status = DSP_OK;
    for (size_t before = c->count; status == DSP_OK && c->count == before;)
        status = r->document.length > 0 ? dsp_document_add_sample(&r->document, r->split, c, err)
                                        : read_line(r, c, err);
    if (status == DSP_OK || status == DSP_DONE)
        return status;
    if (r->lines.number == 0)
        return dsp_fail(err, status, "%s %s", r->path, err->text);
    return dsp_wrap(err, "%s:%zu", r->path, r->lines.number);
}
