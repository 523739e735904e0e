/* What the name of a file or a folder says about the data in it. Case is ignored. */
#pragma once

#include <fnmatch.h>

#include "common/base.h"

/* dsparam.prepare saves the tokenizer of FILE in the folder FILE.tokenizer. */
#define DSP_TOKENIZER_SUFFIX ".tokenizer"

/* Patterns for dsp_is_named(). */
#define DSP_JSON_NAMES "*.@(jsonl|ndjson|json)?(.gz)"
#define DSP_TRAIN_NAMES "?(*[-_.])train?(ing)*([0-9])?([-_.]*)"
#define DSP_HELD_OUT_NAMES "?(*[-_.])@(val|valid|validation|dev|eval|test|testing)*([0-9])?([-_.]*)"

static inline bool dsp_is_named(const char *name, const char *pattern)
{
    return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}
