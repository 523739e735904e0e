#include "server/io/work_queue.h"

#include <stdatomic.h>
#include <sys/queue.h>

struct item {
    dsp_work_fn *run, *done;
    void *context;
    STAILQ_ENTRY(item) next;
};
STAILQ_HEAD(list, item);

struct dsp_work_queue {
    uv_thread_t thread;
    uv_async_t wake_loop;
    uv_cond_t wake_thread;
    _Atomic uint64_t progress, unfinished;

    uv_mutex_t lock; /* Guards the rest. */
    struct list waiting, finished;
    bool closing;
};

static struct item *pop(struct list *list)
{
    struct item *item = STAILQ_FIRST(list);
    if (item)
        STAILQ_REMOVE_HEAD(list, next);
    return item;
}

static void work(void *context)
{
    struct dsp_work_queue *q = context;
    uv_mutex_lock(&q->lock);
    while (!q->closing || !STAILQ_EMPTY(&q->waiting)) {
        struct item *item = pop(&q->waiting);
        if (!item) {
            uv_cond_wait(&q->wake_thread, &q->lock);
            continue;
        }
        uv_mutex_unlock(&q->lock);
        if (item->run)
            item->run(item->context);
        q->progress++;
        q->unfinished--;
        uv_mutex_lock(&q->lock);
        STAILQ_INSERT_TAIL(&q->finished, item, next);
        uv_async_send(&q->wake_loop);
    }
    uv_mutex_unlock(&q->lock);
}

static void on_finished(uv_async_t *async)
{
    struct dsp_work_queue *q = async->data;
    for (;;) {
        uv_mutex_lock(&q->lock);
        struct item *item = pop(&q->finished);
        uv_mutex_unlock(&q->lock);
        if (!item)
            return;
        if (item->done)
            item->done(item->context);
        free(item);
    }
}

static void on_closed(uv_handle_t *handle)
{
    struct dsp_work_queue *q = handle->data;
    uv_cond_destroy(&q->wake_thread);
    uv_mutex_destroy(&q->lock);
    free(q);
}

enum dsp_status dsp_work_queue_open(uv_loop_t *loop, struct dsp_work_queue **out, struct dsp_error *err)
{
    struct dsp_work_queue *q = DSP_NEW(struct dsp_work_queue);
    STAILQ_INIT(&q->waiting);
    STAILQ_INIT(&q->finished);
    uv_mutex_init(&q->lock);
    uv_cond_init(&q->wake_thread);
    uv_async_init(loop, &q->wake_loop, on_finished);
    q->wake_loop.data = q;
    int fault = uv_thread_create(&q->thread, work, q);
    if (fault) {
        uv_close((uv_handle_t *)&q->wake_loop, on_closed);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot start a thread: %s", uv_strerror(fault));
    }
    *out = q;
    return DSP_OK;
}

void dsp_work_queue_submit(struct dsp_work_queue *q, dsp_work_fn *run, dsp_work_fn *done, void *context)
{
    struct item *item = dsp_duplicate(&(struct item){run, done, .context = context}, sizeof *item);
    q->unfinished++;
    uv_mutex_lock(&q->lock);
    STAILQ_INSERT_TAIL(&q->waiting, item, next);
    uv_mutex_unlock(&q->lock);
    uv_cond_signal(&q->wake_thread);
}

uint64_t dsp_work_queue_progress(struct dsp_work_queue *q)
{
    return q->progress;
}

bool dsp_work_queue_is_busy(struct dsp_work_queue *q)
{
    return q->unfinished > 0;
}

void dsp_work_queue_note_progress(struct dsp_work_queue *q)
{
    if (q)
        q->progress++;
}

void dsp_work_queue_close(struct dsp_work_queue *q)
{
    uv_mutex_lock(&q->lock);
    q->closing = true;
    uv_mutex_unlock(&q->lock);
    uv_cond_signal(&q->wake_thread);
    uv_thread_join(&q->thread);
    do {
        work(q);
        on_finished(&q->wake_loop);
    } while (!STAILQ_EMPTY(&q->waiting));
    uv_close((uv_handle_t *)&q->wake_loop, on_closed);
}
