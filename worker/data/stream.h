/* Text of unknown length, cut into micro-batches as it comes. Only one of them is in memory. */
#pragma once

#include "worker/data/reader.h"

struct dsp_stream_caps {
    uint32_t max_tokens;
    uint32_t micro_batch; /* 0 for none. */
};

struct dsp_stream {
    /* The current micro-batch is the first `count` samples of the window. One more may follow, which did not
     * fit. */
    struct dsp_corpus window;
    uint32_t count;
    uint64_t tokens;
    uint64_t passed;  /* Samples in earlier micro-batches. */
    uint64_t skipped; /* Samples over the cap. */

    bool skip_oversize;
    struct dsp_reader reader;
    struct dsp_prepare prepare; /* The stream owns it. If its opener sets it, faults give that command. */
    int lock;                   /* On a pipe; or -1. */
    struct dsp_error end;       /* Why there is no more to read: DSP_DONE, or a fault. */
};

/* Whether a path can only be read as a stream. */
bool dsp_stream_is_pipe(const char *path);

/* Neither reads nor waits. Refuses a pipe that another stream has open. If it sets `*out`, close that
 * whatever the outcome. */
enum dsp_status dsp_stream_open(const char *path, struct dsp_text_layout layout,
                                struct dsp_corpus_limits limits, bool skip_oversize, struct dsp_stream **out,
                                struct dsp_error *err);
void dsp_stream_close(struct dsp_stream *s); /* Takes NULL. */

/* Drops the current micro-batch, and waits until the next is full or the input ends. Returns DSP_DONE, or the
 * fault that ended the input, only once every sample before that has been in a micro-batch. */
enum dsp_status dsp_stream_next(struct dsp_stream *s, struct dsp_stream_caps caps, struct dsp_error *err);
