#include "server/head/events.h"

static void append(struct dsp_events *e, struct dsp_head_event event)
{
    e->queue = dsp_reserve(e->queue, &e->capacity, e->count + 1, sizeof event);
    e->queue[e->count++] = event;
}

void dsp_events_post(struct dsp_events *e, struct dsp_head_event event)
{
    DSP_ASSERT(e->count > 0);
    append(e, event);
}

void dsp_events_deliver(struct dsp_events *e, struct dsp_head_event event)
{
    DSP_ASSERT(e->count == 0);
    append(e, event);
    size_t handled = 0;
    do {
        while (handled < e->count) {
            event = e->queue[handled++]; /* The handler may move the queue. */
            e->handle(e->owner, &event);
        }
    } while (e->advance(e->owner) || handled < e->count);
    e->count = 0;
}
