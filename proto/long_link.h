/* The settings of a TCP socket that carries payloads over a long or slow link, between urgent frames.
 *
 * Its buffers must hold all that is in flight, which Linux's own limits do not allow at a gigabit across a
 * continent. Yet little may wait in them unsent, since an urgent frame would wait behind that. A setting that
 * the system refuses only makes the link slower. */
#pragma once

/* This much may be on its way in each direction. It fills a gigabit up to a round trip of 250 ms. */
#define DSP_LONG_LINK_WINDOW (32 << 20)

struct dsp_long_link {
    int fd;
    double due_s; /* When the limit on unsent bytes is next to be set. */
};

struct dsp_long_link dsp_long_link_tune(int fd);

/* Call it before each write of payload. It keeps the unsent bytes to what the link carries in a moment. */
void dsp_long_link_adapt(struct dsp_long_link *link);
