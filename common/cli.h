/* Command lines. One table per program feeds both the parser and --help. */
#pragma once

#include "common/error.h"

struct dsp_words {
    const char **items; /* Point into argv. Release the array with free(). */
    size_t count, capacity;
};

/* Exactly one of the four targets is set. A target keeps its value if the option is absent. */
struct dsp_option {
    const char *name;  /* Without the dashes. */
    const char *value; /* What --help calls the value; NULL for a flag. */
    const char *help;
    bool *flag;
    const char **text;
    struct dsp_words *each; /* For an option that may be repeated. */
    uint32_t *number;
    uint32_t min, max; /* Of `number`. */
};

struct dsp_program {
    const char *name;
    const char *usage; /* Printed above the options. */
    const struct dsp_option *options;
    size_t option_count;
    struct dsp_words *operands; /* Gets the other words, and all after "--". NULL if none is allowed. */
    const char *script_suffix;  /* A first operand that ends in this also ends the options. May be NULL. */
    bool *has_script;           /* Set if one has. */
    const char *const (
        *other_names)[2]; /* Other programs' options and ours for them, up to a NULL. May be NULL. */
    const char *examples; /* Whole lines, printed below the options. */
};

/* Returns DSP_DONE after answering --help or --version. Also names the log, takes --log-level, ignores
 * SIGPIPE, and opens /dev/null for any standard descriptor that is closed. */
enum dsp_status dsp_cli_parse(const struct dsp_program *program, int argc, char **argv,
                              struct dsp_error *err);

/* Reads a whole number in a range. `what` names it in the error. */
enum dsp_status dsp_cli_number(const char *what, const char *text, uint32_t min, uint32_t max, uint32_t *out,
                               struct dsp_error *err);

/* Prints a failure as one line, and returns the exit status: 0, 2 for bad input, or 1. */
int dsp_cli_exit(const char *program, enum dsp_status status, const struct dsp_error *err);
