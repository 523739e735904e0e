#include "server/shard/buffer_pool.h"

#include "common/log.h"
#include "proto/packet.h"

#define STALL_MS 100
#define POOL_BYTES (DSP_SHARD_BUFFERS * DSP_CHUNK_ELEMENTS * sizeof(float))

/* If the memory is pinned, a GPU works on one chunk where it lies while the network fills the next. */
void dsp_buffer_pool_open(struct dsp_buffer_pool *p, uv_loop_t *loop, struct dsp_device *d)
{
    *p = (struct dsp_buffer_pool){dsp_alloc(1, POOL_BYTES), .waiting = STAILQ_HEAD_INITIALIZER(p->waiting)};
    for (; p->spare_count < DSP_SHARD_BUFFERS; p->spare_count++)
        p->spare[p->spare_count] = p->memory[p->spare_count];
    uv_timer_init(loop, &p->stall_timer);
    struct dsp_error why;
    if (d->sharing && d->sharing->pin(d, p->memory, POOL_BYTES, &why) == DSP_OK)
        p->pinned_by = d;
    else if (d->sharing)
        dsp_log("messages will reach the GPU more slowly: %s", why.text);
}

void dsp_buffer_pool_close(struct dsp_buffer_pool *p, uv_close_cb closed)
{
    if (p->pinned_by)
        p->pinned_by->sharing->unpin(p->pinned_by, p->memory);
    free(p->memory);
    uv_close((uv_handle_t *)&p->stall_timer, closed);
}

static void count(struct dsp_buffer_pool *p, struct dsp_buffer_user *user, int change)
{
    user->count += change;
    p->granted += user->written_off ? 0 : change;
    DSP_ASSERT(user->count >= 0 && p->granted >= 0);
}

void dsp_buffer_write_off(struct dsp_buffer_pool *p, struct dsp_buffer_user *user)
{
    p->granted -= user->count;
    user->written_off = true;
}

static void grant_waiting(struct dsp_buffer_pool *p);

/* A frozen worker keeps its buffers until it is evicted, and must not make the others look late meanwhile. So
 * if nothing has moved for a while and the device is not the cause, the pool grows for as long as that lasts.
 */
static void on_stalled(uv_timer_t *timer)
{
    struct dsp_buffer_pool *p = DSP_OWNER_OF(timer, struct dsp_buffer_pool, stall_timer);
    if (p->device_work == 0)
        p->extra += DSP_PACKET_WINDOW;
    grant_waiting(p);
}

/* A buffer may be released from inside its grant, so only the outermost call loops. */
static void grant_waiting(struct dsp_buffer_pool *p)
{
    if (p->granting)
        return;
    p->granting = true;
    struct dsp_buffer *b;
    while ((b = STAILQ_FIRST(&p->waiting)) && p->granted < DSP_SHARD_BUFFERS + p->extra) {
        STAILQ_REMOVE_HEAD(&p->waiting, next);
        b->bytes = p->spare_count > 0 ? p->spare[--p->spare_count] : dsp_alloc(1, sizeof *p->memory);
        count(p, b->user, 1);
        b->granted(b->context);
    }
    p->granting = false;

    if (b)
        uv_timer_start(&p->stall_timer, on_stalled, STALL_MS, 0);
    else
        uv_timer_stop(&p->stall_timer);
    if (p->granted < DSP_SHARD_BUFFERS)
        p->extra = 0;
}

void dsp_buffer_request(struct dsp_buffer_pool *p, struct dsp_buffer *b)
{
    STAILQ_INSERT_TAIL(&p->waiting, b, next);
    grant_waiting(p);
}

void dsp_buffer_release(struct dsp_buffer_pool *p, struct dsp_buffer b)
{
    if (b.bytes)
        count(p, b.user, -1);
    if ((uintptr_t)b.bytes - (uintptr_t)p->memory < POOL_BYTES)
        p->spare[p->spare_count++] = b.bytes;
    else
        free(b.bytes);
    grant_waiting(p);
}
