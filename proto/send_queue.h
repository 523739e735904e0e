/* What a channel has yet to send, in order.
 *
 * Encoded frames pass straight on to libuv. A frame source stays in the queue and is asked for its next frame
 * only when the socket has caught up, so that sending a gigabyte costs neither a gigabyte of memory nor a
 * stall of the event loop. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "proto/tls.h"

/* A queue is backlogged when so many bytes wait for the socket. */
#define DSP_CHANNEL_WINDOW (1 << 20)

/* A run of frames that are encoded one at a time. Neither function may call the channel. */
struct dsp_frame_source {
    /* Gives the bytes of one frame, from dsp_frame_encode(). Returns whether another follows. */
    bool (*encode_next)(struct dsp_frame_source *source, uint8_t **bytes, size_t *size);
    /* Called once: after the last frame, or when the channel ends before that. */
    void (*release)(struct dsp_frame_source *source);
};

struct dsp_send_queue {
    uv_stream_t *stream;
    void (*on_written)(struct dsp_send_queue *q); /* The socket has taken a write. */
    TAILQ_HEAD(dsp_outputs, dsp_output) ready, corked;
    bool is_corked;
    size_t unwritten; /* Bytes that libuv has been given and the socket has not taken. */
};

void dsp_send_queue_init(struct dsp_send_queue *q, uv_stream_t *stream,
                         void (*on_written)(struct dsp_send_queue *q));
void dsp_send_queue_free(struct dsp_send_queue *q); /* Once the stream has closed. */

/* These take over the bytes, and the source. */
void dsp_send_queue_add(struct dsp_send_queue *q, uint8_t *bytes, size_t size, bool passes_cork);
void dsp_send_queue_add_source(struct dsp_send_queue *q, struct dsp_frame_source *source);

void dsp_send_queue_uncork(struct dsp_send_queue *q);

/* Gives libuv all that is ready, up to a source that has to wait. `tls` is NULL if bytes pass as they are. */
void dsp_send_queue_flush(struct dsp_send_queue *q, struct dsp_tls *tls);

/* Takes over the bytes, and gives them to libuv at once. With none, it sends what TLS itself has to say. */
void dsp_send_queue_write(struct dsp_send_queue *q, struct dsp_tls *tls, uint8_t *bytes, size_t size);

/* What is corked does not count. */
static inline bool dsp_send_queue_is_empty(const struct dsp_send_queue *q)
{
    return TAILQ_EMPTY(&q->ready);
}

static inline bool dsp_send_queue_is_backlogged(const struct dsp_send_queue *q)
{
    return q->unwritten >= DSP_CHANNEL_WINDOW;
}
