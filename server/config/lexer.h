/* The words of Hjson: blanks, comments, keys and scalars. hjson.c puts them together. */
#pragma once

#include <jansson.h>

#include "common/error.h"

struct dsp_spot {
    unsigned line, column; /* From 1, in characters. */
};

struct dsp_lexer {
    const char *name; /* Of the text, for errors. */
    const char *next; /* Well-formed UTF-8, up to a NUL. */
    struct dsp_spot spot;
    struct dsp_error *err;
};

/* Checks the encoding of `size` bytes, which a NUL must follow. All three pointers stay borrowed. */
enum dsp_status dsp_lexer_init(struct dsp_lexer *sc, const char *name, const char *text, size_t size,
                               struct dsp_error *err);

/* Sets the error to "name:line:column: ...", and returns DSP_ERR_INPUT. */
#define dsp_lexer_fail(sc, spot, format, ...)                                                       \
    dsp_fail((sc)->err, DSP_ERR_INPUT, "%s:%u:%u: " format, (sc)->name, (spot).line, (spot).column, \
             ##__VA_ARGS__)

/* Steps over `c` if that is next. */
bool dsp_lexer_take(struct dsp_lexer *sc, char c);

/* Steps over blanks, line ends and comments. */
enum dsp_status dsp_lexer_skip(struct dsp_lexer *sc);

/* Each reads the word that is next, quoted or bare, into a new reference. */
enum dsp_status dsp_lexer_key(struct dsp_lexer *sc, json_t **out);
enum dsp_status dsp_lexer_scalar(struct dsp_lexer *sc, bool in_list, json_t **out);

/* What bare UTF-8 stands for: a number, true, false, null, or else itself. */
json_t *dsp_bare_value(const char *text, size_t size);
