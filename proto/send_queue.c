#include "proto/send_queue.h"

/* Either a source, or encoded frames that leave in one write. */
struct dsp_output {
    TAILQ_ENTRY(dsp_output) next;
    struct dsp_frame_source *source;
    uint8_t *bytes;
    size_t size, capacity;
};

struct write {
    uv_write_t request;
    uint8_t *bytes;
    size_t size;
};

void dsp_send_queue_init(struct dsp_send_queue *q, uv_stream_t *stream,
                         void (*on_written)(struct dsp_send_queue *q))
{
    *q = (struct dsp_send_queue){stream, .on_written = on_written};
    TAILQ_INIT(&q->ready);
    TAILQ_INIT(&q->corked);
}

static void free_output(struct dsp_output *o)
{
    if (o->source)
        o->source->release(o->source);
    free(o->bytes);
    free(o);
}

void dsp_send_queue_free(struct dsp_send_queue *q)
{
    dsp_send_queue_uncork(q);
    for (struct dsp_output *o = TAILQ_FIRST(&q->ready), *after; o; o = after) {
        after = TAILQ_NEXT(o, next);
        free_output(o);
    }
}

void dsp_send_queue_add(struct dsp_send_queue *q, uint8_t *bytes, size_t size, bool passes_cork)
{
    struct dsp_outputs *list = q->is_corked && !passes_cork ? &q->corked : &q->ready;
    struct dsp_output *o = TAILQ_LAST(list, dsp_outputs);
    if (o && !o->source) {
        o->bytes = dsp_reserve(o->bytes, &o->capacity, o->size + size, 1);
        memcpy(o->bytes + o->size, bytes, size);
        o->size += size;
        free(bytes);
    } else {
        o = DSP_NEW(struct dsp_output);
        *o = (struct dsp_output){.bytes = bytes, .size = size, .capacity = size};
        TAILQ_INSERT_TAIL(list, o, next);
    }
}

void dsp_send_queue_add_source(struct dsp_send_queue *q, struct dsp_frame_source *source)
{
    struct dsp_output *o = DSP_NEW(struct dsp_output);
    o->source = source;
    TAILQ_INSERT_TAIL(q->is_corked ? &q->corked : &q->ready, o, next);
}

void dsp_send_queue_uncork(struct dsp_send_queue *q)
{
    q->is_corked = false;
    TAILQ_CONCAT(&q->ready, &q->corked, next);
}

static void free_write(struct write *w)
{
    free(w->bytes);
    free(w);
}

/* The bytes of a failed write stay counted, so a source soon stops encoding. The failure is left for the
 * reading side to notice, since what the peer said before it went away is usually the better explanation. */
static void on_write_done(uv_write_t *request, int status)
{
    struct dsp_send_queue *q = request->data;
    struct write *w = DSP_OWNER_OF(request, struct write, request);
    q->unwritten -= status == 0 ? w->size : 0;
    free_write(w);
    if (status == 0 && !uv_is_closing((uv_handle_t *)q->stream))
        q->on_written(q);
}

void dsp_send_queue_write(struct dsp_send_queue *q, struct dsp_tls *tls, uint8_t *bytes, size_t size)
{
    if (tls) {
        DSP_AUTOFREE uint8_t *plain = bytes;
        bytes = dsp_tls_seal(tls, plain, size, &size);
    }
    struct write *w = DSP_NEW(struct write);
    *w = (struct write){.request.data = q, .bytes = bytes, .size = size};
    uv_buf_t buffer = {.base = (char *)bytes, .len = size};
    q->unwritten += size;
    if (size == 0 || uv_write(&w->request, q->stream, &buffer, 1, on_write_done) != 0)
        free_write(w);
}

void dsp_send_queue_flush(struct dsp_send_queue *q, struct dsp_tls *tls)
{
    for (struct dsp_output *o; (o = TAILQ_FIRST(&q->ready));) {
        if (o->source && dsp_send_queue_is_backlogged(q))
            return;
        bool more = o->source && o->source->encode_next(o->source, &o->bytes, &o->size);
        dsp_send_queue_write(q, tls, o->bytes, o->size);
        o->bytes = NULL;
        o->size = 0;
        if (!more) {
            TAILQ_REMOVE(&q->ready, o, next);
            free_output(o);
        }
    }
}
