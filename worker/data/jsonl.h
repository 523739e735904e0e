/* JSON Lines: an object per line, with "text", or "input_ids" and perhaps "labels". */
#pragma once

#include "worker/data/document.h"
#include "worker/data/lines.h"

/* Reads a line that is not blank. A record with no tokens, or with null in their place, leaves `d` empty. */
enum dsp_status dsp_jsonl_read(struct dsp_line line, uint32_t vocab_size, struct dsp_document *d,
                               struct dsp_error *err);

/* Whether a line is such an object. */
bool dsp_jsonl_is_record(struct dsp_line line);

/* Whether a file whose first line is this is meant as JSON, be it good or bad. */
bool dsp_jsonl_recognises(struct dsp_line line);
