#include "cpu/pool.h"

#include <pthread.h>
#include <stdatomic.h>

#include "common/cpus.h"

struct dsp_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    unsigned wanted; /* How many more helpers may join the current run. */
    unsigned busy;   /* How many are in it. */
    bool closing;

    /* The current run. Only `next` changes while a helper is in it. */
    dsp_tile_fn *run;
    void *context;
    size_t tiles;
    atomic_size_t next;

    unsigned helper_count;
    pthread_t helpers[];
};

static void take_tiles(struct dsp_pool *p)
{
    for (size_t tile; (tile = atomic_fetch_add_explicit(&p->next, 1, memory_order_relaxed)) < p->tiles;)
        p->run(p->context, tile);
}

static void *help(void *argument)
{
    struct dsp_pool *p = argument;
    pthread_setname_np(pthread_self(), "dsp-pool");

    pthread_mutex_lock(&p->lock);
    while (!p->closing) {
        if (p->wanted == 0) {
            pthread_cond_wait(&p->posted, &p->lock);
            continue;
        }
        p->wanted--;
        p->busy++;
        pthread_mutex_unlock(&p->lock);
        take_tiles(p);
        pthread_mutex_lock(&p->lock);
        if (--p->busy == 0)
            pthread_cond_signal(&p->finished);
    }
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

/* Returns 0 or an errno. Helpers inherit a full signal mask, which leaves signals to the program's threads.
 */
static int start_helpers(struct dsp_pool *p, unsigned count)
{
    sigset_t before = dsp_signals_block();
    int fault = 0;
    while (!fault && p->helper_count < count) {
        fault = pthread_create(&p->helpers[p->helper_count], NULL, help, p);
        p->helper_count += !fault;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return fault;
}

enum dsp_status dsp_pool_open(unsigned threads, struct dsp_pool **out, struct dsp_error *err)
{
    unsigned helpers = (threads ? threads : dsp_cpus_usable()) - 1;
    struct dsp_pool *p = dsp_alloc(1, sizeof *p + helpers * sizeof *p->helpers);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->posted, NULL);
    pthread_cond_init(&p->finished, NULL);

    int fault = start_helpers(p, helpers);
    if (fault) {
        dsp_pool_close(p);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot start %u threads: %s", helpers + 1, strerror(fault));
    }
    *out = p;
    return DSP_OK;
}

void dsp_pool_close(struct dsp_pool *p)
{
    pthread_mutex_lock(&p->lock);
    p->closing = true;
    pthread_cond_broadcast(&p->posted);
    pthread_mutex_unlock(&p->lock);
    for (unsigned i = 0; i < p->helper_count; i++)
        pthread_join(p->helpers[i], NULL);

    pthread_cond_destroy(&p->finished);
    pthread_cond_destroy(&p->posted);
    pthread_mutex_destroy(&p->lock);
    free(p);
}

unsigned dsp_pool_threads(const struct dsp_pool *p)
{
    return p->helper_count + 1;
}

void dsp_pool_run(struct dsp_pool *p, size_t tiles, dsp_tile_fn *run, void *context)
{
    if (tiles == 0)
        return;
    p->run = run;
    p->context = context;
    p->tiles = tiles;
    atomic_store_explicit(&p->next, 0, memory_order_relaxed);

    unsigned helpers = (unsigned)DSP_MIN(tiles - 1, p->helper_count);
    pthread_mutex_lock(&p->lock);
    p->wanted = helpers;
    pthread_mutex_unlock(&p->lock);
    for (unsigned i = 0; i < helpers; i++)
        pthread_cond_signal(&p->posted);

    take_tiles(p);

    /* On a crowded machine a helper may not have woken yet. It has nothing left to do, so do not wait for it.
     */
    pthread_mutex_lock(&p->lock);
    p->wanted = 0;
    while (p->busy > 0)
        pthread_cond_wait(&p->finished, &p->lock);
    pthread_mutex_unlock(&p->lock);
}
