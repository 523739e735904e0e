/* The bytes of a file or a pipe, unpacked if they are gzip. */
#pragma once

#include "worker/data/buffer.h"

#define DSP_STDIN "/dev/stdin"

/* While the reader waits, `go_on` is called whenever `fd` is readable. If it says no, the input has ended. */
struct dsp_interruption {
    int fd;
    bool (*go_on)(void *context);
    void *context;
};

struct dsp_input {
    int fd;
    struct dsp_interruption interruption; /* Its `fd` is -1 at first, for none. */
    bool exhausted;
    bool has_begun;
    struct dsp_gzip *gzip; /* NULL for a plain file. */
};

/* Takes a file, a FIFO or DSP_STDIN. Neither reads nor waits. Errors name the path. */
enum dsp_status dsp_input_open(struct dsp_input *in, const char *path, struct dsp_error *err);
void dsp_input_close(struct dsp_input *in);

/* Waits for more bytes and appends up to 64 KiB of them, or sets `exhausted`. Returns DSP_DONE if it was
 * interrupted. Errors leave the path to the caller. */
enum dsp_status dsp_input_read(struct dsp_input *in, struct dsp_buffer *to, struct dsp_error *err);
