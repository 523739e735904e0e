/* The lines of a text file, as its author meant them: without their ends (LF, CRLF, or CR in a file that has
 * no LF) and without byte-order marks. */
#pragma once

#include "worker/data/input.h"

struct dsp_line {
    char *text; /* Not terminated. The caller may change it, until it asks for the next line. */
    size_t size;
};

struct dsp_lines {
    size_t number; /* Of the latest line, from 1. */
    struct dsp_input input;
    struct dsp_buffer buffer;
    size_t start;  /* Of what is unread in the buffer. */
    char line_end; /* 0 until the first line is asked for. */
};

/* As dsp_input_open(). */
enum dsp_status dsp_lines_open(struct dsp_lines *l, const char *path, struct dsp_error *err);
void dsp_lines_close(struct dsp_lines *l);

/* Waits for a line, and returns DSP_DONE after the last. Refuses a file that is plainly not text, and says
 * what it is; `number` then stays 0. Errors leave the path and the number to the caller. */
enum dsp_status dsp_lines_next(struct dsp_lines *l, struct dsp_line *line, struct dsp_error *err);

/* The size of `text` without the white space at its end; 0 if it is blank. */
size_t dsp_trimmed_size(const char *text, size_t size);
