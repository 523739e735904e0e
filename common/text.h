/* Text from users and peers, made safe to show; and numbers, made easy to read. */
#pragma once

#include "common/base.h"

/* The size of the well-formed UTF-8 character at the start of `text`, or 0 if there is none. */
size_t dsp_utf8_size(const char *text, size_t available);

/* True for UTF-8 without control characters: such text cannot break a line or steer a terminal. */
bool dsp_text_is_plain(const char *text);

/* Copies `from` with every byte that is not plain written as \xNN. Cuts at a character to fit `size`. */
void dsp_text_escape(char *to, size_t size, const char *from);

/* The text as one word of a shell's command, in quotes if it needs them. Release it with free(). */
char *dsp_text_shell_word(const char *text);

/* How many bytes must be added, removed or replaced to make one text the other. */
size_t dsp_text_distance(const char *a, const char *b);

/* Returned by value, so that `dsp_text_count(n).text` can be an argument of printf(). */
struct dsp_short_text {
    char text[32];
};
struct dsp_short_text dsp_text_count(double count);      /* 950, 12.3k, 124M */
struct dsp_short_text dsp_text_duration(double seconds); /* 42s, 3m07s, 5h12m */
