/* The whole of the terminal on standard input and output, for as long as a view needs it. */
#pragma once

#include "common/base.h"

/* Other keys are their bytes. */
enum { DSP_KEY_NONE = 256, DSP_KEY_QUIT, DSP_KEY_UP, DSP_KEY_DOWN, DSP_KEY_PAGE_UP, DSP_KEY_PAGE_DOWN };

bool dsp_terminal_is_usable(void);

/* Between these two, signals that end or suspend a program come only inside dsp_terminal_wait(), which leaves
 * the terminal as it was first. Open it before starting threads. */
void dsp_terminal_open(void);
void dsp_terminal_close(void);

/* Leaves both values unchanged if the terminal reports no size. */
void dsp_terminal_size(int *columns, int *rows);

/* Returns a key, or DSP_KEY_NONE once `fd` is readable or the screen needs drawing again. */
int dsp_terminal_wait(int fd);
