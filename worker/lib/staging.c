#include "worker/lib/staging.h"

#include "common/device_copies.h"
#include "cpu/convert.h"

static struct dsp_staging_buffer *make_buffer(struct dsp_staging *s)
{
    struct dsp_session *session = s->vectors->session;
    struct dsp_device *gpu = s->vectors->gpu;
    struct dsp_staging_buffer made = {0};
    struct dsp_error why;
    if (dsp_ucx_alloc(session->ucx, DSP_CHUNK_BYTES, &made.bytes, &why) != DSP_OK) {
        dsp_session_end(session, &why);
        return NULL;
    }
    made.pinned = gpu && gpu->sharing->pin(gpu, made.bytes, DSP_CHUNK_BYTES, &why) == DSP_OK;
    if (gpu && !made.pinned && !s->is_slow) {
        s->is_slow = true;
        dsp_error_prefix(&why, "copies to and from the GPU will be slower");
        dsp_session_log(session, why.text);
    }
    return dsp_duplicate(&made, sizeof made);
}

void dsp_staging_await(struct dsp_staging *s, struct dsp_staging_buffer *b)
{
    struct dsp_device *gpu = s->vectors->gpu;
    struct dsp_error err;
    if (b->event && gpu->ops->wait(gpu, b->event, &err) != DSP_OK)
        dsp_session_end(s->vectors->session, &err);
    b->event = NULL;
}

static struct dsp_staging_buffer *take_spare(struct dsp_staging *s)
{
    struct dsp_staging_buffer *b = STAILQ_FIRST(&s->spare);
    STAILQ_REMOVE_HEAD(&s->spare, next);
    s->spare_count--;
    dsp_staging_await(s, b);
    return b;
}

struct dsp_staging_buffer *dsp_staging_take(struct dsp_staging *s)
{
    const struct dsp_staging_buffer *first = STAILQ_FIRST(&s->spare);
    return first && (!first->event || s->spare_count >= DSP_PACKET_WINDOW) ? take_spare(s) : make_buffer(s);
}

void dsp_staging_give_back(struct dsp_staging *s, struct dsp_staging_buffer *b)
{
    if (!b)
        return;
    STAILQ_INSERT_TAIL(&s->spare, b, next);
    s->spare_count++;
}

static void record(struct dsp_staging *s, struct dsp_staging_buffer *b)
{
    struct dsp_device *gpu = s->vectors->gpu;
    struct dsp_error err;
    if (gpu->ops->record(gpu, &b->event, &err) != DSP_OK)
        dsp_session_end(s->vectors->session, &err);
}

void dsp_staging_fill(struct dsp_staging *s, struct dsp_staging_buffer *b, enum dsp_dtype type,
                      const void *from, size_t count, float scale)
{
    struct dsp_device *gpu = s->vectors->gpu;
    if (!gpu) {
        dsp_narrow(b->bytes, type, from, count, scale);
        return;
    }
    if (type == DSP_BINNED)
        gpu->ops->download(gpu, b->bytes, from, count * dsp_dtype_size(type));
    else
        gpu->ops->download_as(gpu, b->bytes, type, from, count, scale);
    record(s, b);
}

void dsp_staging_empty(struct dsp_staging *s, struct dsp_staging_buffer *b, enum dsp_dtype type, float *to,
                       size_t count)
{
    if (!s->vectors->gpu) {
        dsp_widen(to, b->bytes, type, count);
        return;
    }
    dsp_device_upload_from(s->vectors->gpu, to, b->bytes, type, count);
    record(s, b);
}

void dsp_staging_clear(struct dsp_staging *s)
{
    struct dsp_device *gpu = s->vectors->gpu;
    while (s->spare_count > 0) {
        struct dsp_staging_buffer *b = take_spare(s);
        if (b->pinned)
            gpu->sharing->unpin(gpu, b->bytes);
        dsp_ucx_deregister(s->vectors->session->ucx, b->bytes);
        free(b);
    }
}
