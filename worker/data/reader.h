/* The samples of one text or JSON Lines file, one at a time. */
#pragma once

#include "worker/data/document.h"
#include "worker/data/lines.h"

enum dsp_format {
    DSP_FORMAT_TEXT,
    DSP_FORMAT_JSONL,
    DSP_FORMAT_BY_NAME,    /* Text that begins like JSON is refused. */
    DSP_FORMAT_BY_CONTENT, /* Unless the name says JSON Lines, the first line decides. */
};

struct dsp_text_layout {
    enum dsp_format format;
    const char *separator; /* The line between two samples of text; NULL for a sample per line. */
    bool split;            /* A long document makes several samples, and is not cut. */
};

struct dsp_reader {
    char *path;
    struct dsp_lines lines;
    enum dsp_format format;
    bool guessed; /* Nothing said which format it is. */
    char *separator;
    bool split;
    struct dsp_buffer record; /* The lines since the last separator, each with its newline. */
    struct dsp_document document;
};

/* Neither reads nor waits, and copies its arguments. */
enum dsp_status dsp_reader_open(struct dsp_reader *r, const char *path, struct dsp_text_layout layout,
                                struct dsp_error *err);
void dsp_reader_close(struct dsp_reader *r);

/* Adds one sample to a corpus that is being filled, or returns DSP_DONE. Errors name the path and the line.
 */
enum dsp_status dsp_reader_next(struct dsp_reader *r, struct dsp_corpus *c, struct dsp_error *err);
