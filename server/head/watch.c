/* The main worker: one of those that offer to watch the job. It is shown every step's record, and the next
 * commit waits until it has dealt with that. So what it does about a step, such as validating it, setting the
 * rate or stopping, happens at that very step. */
#include <stdlib.h>

#include "server/head/internal.h"

/* Records wait for a main worker that is away, but not without bound. */
#define UNSEEN_LIMIT 10000

static uint64_t step_of(const json_t *record)
{
    return (uint64_t)json_integer_value(json_object_get(record, "step"));
}

static void show(struct dsp_member *m, const json_t *record)
{
    Dsp__Json message = DSP__JSON__INIT;
    message.text = dsp_json_line(record);
    dsp_member_send(m, DSP_FRAME(RECORD, record, &message), step_of(record), 0);
    free(message.text);
}

struct dsp_pace dsp_watch_pace(const struct dsp_member *m)
{
    const struct dsp_watch *w = &m->head->watch;
    uint64_t seen =
        json_array_size(w->unseen) ? step_of(json_array_get(w->unseen, 0)) - 1 : m->head->progress.step;
    return (struct dsp_pace){.main = m == w->main, .hold = m->hold, .seen = seen, .epochs = m->epochs};
}

static void tell_pace(struct dsp_member *m)
{
    if (m->stage == DSP_STAGE_WORKING && m->head->state == DSP_HEAD_LIVE)
        dsp_head_tell(m->head,
                      (struct dsp_event){DSP_EVENT_PACED, .worker = m->worker, .pace = dsp_watch_pace(m)});
}

void dsp_watch_send_epoch(struct dsp_member *m)
{
    Dsp__Epoch message = DSP__EPOCH__INIT;
    message.number = m->epoch_told = m->head->watch.epoch;
    dsp_member_send(m, DSP_FRAME(EPOCH, epoch, &message), 0, 0);
}

/* The others learn that an epoch has ended only once the main worker has gone on, so that if it is lost in
 * between, its successor is still there to do what it was doing. */
static void spread_epoch(struct dsp_head *h)
{
    const struct dsp_watch *w = &h->watch;
    bool main_rests =
        w->main && w->main->stage == DSP_STAGE_WORKING && w->main->epochs > 0 && w->main->epochs <= w->epoch;
    struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->stage >= DSP_STAGE_PREPARING && m->epoch_told != w->epoch && (m == w->main || !main_rests))
            dsp_watch_send_epoch(m);
}

void dsp_watch_elect(struct dsp_head *h)
{
    struct dsp_watch *w = &h->watch;
    if (w->main || h->telling || h->state >= DSP_HEAD_SAVING)
        return;
    w->vacant = false;
    struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->watches &&
            (!w->main || (m->stage == DSP_STAGE_WORKING && w->main->stage != DSP_STAGE_WORKING)))
            w->main = m;
    if (!w->main) {
        spread_epoch(h);
        return;
    }
    w->unseen = w->unseen ? w->unseen : json_array();
    if (w->main->stage == DSP_STAGE_WORKING) /* It goes on from its predecessor's blobs. */
        dsp_member_send_states(w->main);
    dsp_member_send(w->main, DSP_EMPTY_FRAME(MAIN, main), 0, 0);
    for (size_t i = 0; i < json_array_size(w->unseen); i++)
        show(w->main, json_array_get(w->unseen, i));
    spread_epoch(h);
    tell_pace(w->main);
}

static bool has_working_watcher(const struct dsp_head *h)
{
    const struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->watches && m->stage == DSP_STAGE_WORKING)
            return true;
    return false;
}

void dsp_watch_show(struct dsp_head *h, const json_t *record)
{
    struct dsp_watch *w = &h->watch;
    if (!w->unseen)
        return;
    if (json_array_size(w->unseen) == UNSEEN_LIMIT)
        json_array_remove(w->unseen, 0);
    json_array_append_new(w->unseen, json_deep_copy(record));
    json_decref(w->rates);
    w->rates = json_incref(h->rates);
    if (w->main && w->main->stage != DSP_STAGE_WORKING && has_working_watcher(h)) {
        /* The job has not waited for it to load, and it may never join. */
        dsp_member_send(w->main, DSP_EMPTY_FRAME(NOT_MAIN, not_main), 0, 0);
        w->main = NULL;
        dsp_watch_elect(h);
    } else if (w->main) {
        show(w->main, record);
    }
}

void dsp_watch_save(const struct dsp_head *h, struct dsp_checkpoint *c)
{
    const struct dsp_watch *w = &h->watch;
    size_t count = json_array_size(w->unseen);
    if (count > 0 && w->vouched != c->position.step)
        c->unseen = json_deep_copy(json_array_get(w->unseen, count - 1));
    c->rates = json_deep_copy(c->unseen ? w->rates : h->rates);
}

void dsp_watch_resume(struct dsp_head *h, const struct dsp_checkpoint *c)
{
    struct dsp_watch *w = &h->watch;
    w->vouched = 0;
    dsp_watch_set_epoch(h, c->position.epoch);
    if (!c->unseen)
        return;
    w->unseen = w->unseen ? w->unseen : json_array();
    dsp_watch_show(h, c->unseen);
}

void dsp_watch_take_pace(struct dsp_member *m, const Dsp__FlowControl *pace)
{
    struct dsp_watch *w = &m->head->watch;
    m->hold = pace->hold;
    bool moved = m->epochs != pace->epoch_limit;
    m->epochs = pace->epoch_limit;
    if (moved && m == w->main)
        spread_epoch(m->head);
    while (m == w->main && json_array_size(w->unseen) > 0 &&
           step_of(json_array_get(w->unseen, 0)) <= pace->acked_step)
        json_array_remove(w->unseen, 0);
    tell_pace(m);
}

void dsp_watch_set_epoch(struct dsp_head *h, uint64_t epoch)
{
    if (epoch == h->watch.epoch)
        return;
    h->watch.epoch = epoch;
    spread_epoch(h);
}
