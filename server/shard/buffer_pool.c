#include "server/shard/buffer_pool.h"

#include "common/log.h"
#include "proto/loop.h"
#include "proto/packet.h"

#define STALL_MS 100
#define POOL_BYTES (DSP_SHARD_BUFFERS * DSP_CHUNK_BYTES)

static void put(struct dsp_spare_buffers *s, void *bytes)
{
    s->items = dsp_reserve(s->items, &s->capacity, s->count + 1, sizeof *s->items);
    s->items[s->count++] = bytes;
}

/* If the memory is pinned, a GPU works on one chunk where it lies while the network fills the next. */
struct dsp_buffer_pool *dsp_buffer_pool_open(uv_loop_t *loop, struct dsp_device *d, struct dsp_ucx *ucx,
                                             const size_t *device_work)
{
    struct dsp_buffer_pool *p = DSP_NEW(struct dsp_buffer_pool);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    *p = (struct dsp_buffer_pool){aligned_alloc(page, dsp_round_up(POOL_BYTES, page)), .ucx = ucx,
                                  .waiting = STAILQ_HEAD_INITIALIZER(p->waiting), .device_work = device_work};
    DSP_ASSERT(p->memory);
    for (size_t i = 0; i < DSP_SHARD_BUFFERS; i++)
        put(&p->spare, p->memory[i]);
    uv_timer_init(loop, &p->stall_timer);
    p->stall_timer.data = p;
    struct dsp_error why;
    if (d->sharing && d->sharing->pin(d, p->memory, POOL_BYTES, &why) == DSP_OK)
        p->pinned_by = d;
    else if (d->sharing)
        dsp_log("messages will reach the GPU more slowly: %s", why.text);
    return p;
}

enum dsp_status dsp_buffer_pool_register(struct dsp_buffer_pool *p, struct dsp_error *err)
{
    return dsp_ucx_register(p->ucx, p->memory, POOL_BYTES, UCS_MEMORY_TYPE_HOST, err);
}

void dsp_buffer_pool_close(struct dsp_buffer_pool *p)
{
    dsp_ucx_deregister(p->ucx, p->memory);
    if (p->pinned_by)
        p->pinned_by->sharing->unpin(p->pinned_by, p->memory);
    free(p->memory);
    free(p->spare.items);
    free(p->spare_extra.items);
    uv_close((uv_handle_t *)&p->stall_timer, dsp_handle_free_data);
}

static void count(struct dsp_buffer_pool *p, struct dsp_buffer_user *user, int change)
{
    user->count += change;
    p->granted += user->written_off ? 0 : change;
    DSP_ASSERT(user->count >= 0 && p->granted >= 0);
}

static void grant_waiting(struct dsp_buffer_pool *p);

void dsp_buffer_write_off(struct dsp_buffer_pool *p, struct dsp_buffer_user *user)
{
    p->granted -= user->count;
    user->written_off = true;
    grant_waiting(p);
}

/* A frozen worker keeps its buffers until it is evicted, and must not make the others look late meanwhile. So
 * if nothing has moved for a while and the device is not the cause, the pool grows for as long as that lasts.
 */
static void on_stalled(uv_timer_t *timer)
{
    struct dsp_buffer_pool *p = DSP_OWNER_OF(timer, struct dsp_buffer_pool, stall_timer);
    if (*p->device_work == 0)
        p->extra += DSP_PACKET_WINDOW;
    grant_waiting(p);
}

/* Returns NULL if there is no memory for one more. The request then waits for a buffer or the next stall. */
static void *take(struct dsp_buffer_pool *p)
{
    struct dsp_spare_buffers *s = p->spare.count > 0 ? &p->spare : &p->spare_extra;
    void *bytes = NULL;
    if (s->count > 0)
        return s->items[--s->count];
    struct dsp_error why;
    if (dsp_ucx_alloc(p->ucx, sizeof *p->memory, &bytes, &why) != DSP_OK && !p->was_refused) {
        p->was_refused = true;
        dsp_warn("messages will wait for the buffers of slow workers: %s", why.text);
    }
    return bytes;
}

/* Extra buffers are kept, and so stay registered, for as long as the pool would be short without them. */
static void free_surplus(struct dsp_buffer_pool *p)
{
    while (p->spare_extra.count > 0 &&
           p->granted + (int)(p->spare.count + p->spare_extra.count) > DSP_SHARD_BUFFERS + p->extra)
        dsp_ucx_deregister(p->ucx, p->spare_extra.items[--p->spare_extra.count]);
}

/* A buffer may be released from inside its grant, so only the outermost call loops. */
static void grant_waiting(struct dsp_buffer_pool *p)
{
    if (p->granting)
        return;
    p->granting = true;
    struct dsp_buffer *b;
    while ((b = STAILQ_FIRST(&p->waiting)) && p->granted < DSP_SHARD_BUFFERS + p->extra &&
           (b->bytes = take(p))) {
        STAILQ_REMOVE_HEAD(&p->waiting, next);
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
    free_surplus(p);
}

void dsp_buffer_request(struct dsp_buffer *b)
{
    STAILQ_INSERT_TAIL(&b->pool->waiting, b, next);
    grant_waiting(b->pool);
}

void dsp_buffer_cancel(struct dsp_buffer_pool *p, const struct dsp_buffer_user *user)
{
    for (struct dsp_buffer *b = STAILQ_FIRST(&p->waiting); b;) {
        if (b->user != user) {
            b = STAILQ_NEXT(b, next);
            continue;
        }
        STAILQ_REMOVE(&p->waiting, b, dsp_buffer, next);
        b->granted(b->context);
        b = STAILQ_FIRST(&p->waiting);
    }
}

void dsp_buffer_release(struct dsp_buffer b)
{
    struct dsp_buffer_pool *p = b.pool;
    if (!b.bytes)
        return;
    count(p, b.user, -1);
    put((uintptr_t)b.bytes - (uintptr_t)p->memory < POOL_BYTES ? &p->spare : &p->spare_extra, b.bytes);
    grant_waiting(p);
}
