#include "server/head/main_role.h"

#include "server/io/json.h"

#define MAX_UNACKED 10000 /* Records wait for a main worker that is away, but not without bound. */

static uint64_t step_of(const json_t *record)
{
    return (uint64_t)json_integer_value(json_object_get(record, "step"));
}

/* Epochs. */

void dsp_main_role_send_epoch(const struct dsp_main_role *m, struct dsp_worker_entry *w)
{
    Dsp__Epoch message = {DSP_MESSAGE(epoch), .number = w->epoch_sent = m->epoch};
    if (m->epoch != DSP_UNKNOWN_EPOCH)
        dsp_worker_entry_send(w, DSP_FRAME(EPOCH, epoch, &message), 0, 0);
}

/* The other workers learn that an epoch has ended only once the main worker has entered the next. If it is
 * lost in between, its successor is then still at the epoch's end, and does what it was doing. */
static void announce_epoch(const struct dsp_main_role *m)
{
    const struct dsp_worker_entry *main_worker = m->worker;
    bool main_is_behind = main_worker && main_worker->state == DSP_ENTRY_WORKING &&
                          dsp_main_role_is_at_epoch_end(m, main_worker);
    DSP_EACH_WORKER(w, m->workers)
        if (w->epoch_sent != m->epoch && (w == m->worker || !main_is_behind))
            dsp_main_role_send_epoch(m, w);
}

void dsp_main_role_set_epoch(struct dsp_main_role *m, uint64_t epoch)
{
    if (epoch != m->epoch) {
        m->epoch = epoch;
        announce_epoch(m);
    }
}

/* The role. */

static void send_record(const struct dsp_worker_entry *w, const json_t *record)
{
    Dsp__Json message = {DSP_MESSAGE(json), .text = dsp_json_line(record)};
    dsp_worker_entry_send(w, DSP_FRAME(RECORD, record, &message), step_of(record), 0);
    free(message.text);
}

/* The oldest candidate that is working, or else the oldest of any. */
static struct dsp_worker_entry *best_candidate(const struct dsp_main_role *m)
{
    struct dsp_worker_entry *best = NULL;
    DSP_EACH_WORKER(w, m->workers)
        if (w->can_be_main && w->conn->channel &&
            (!best || (w->state == DSP_ENTRY_WORKING && best->state != DSP_ENTRY_WORKING)))
            best = w;
    return best;
}

struct dsp_worker_entry *dsp_main_role_elect(struct dsp_main_role *m)
{
    if (m->worker)
        return NULL;
    struct dsp_worker_entry *w = m->worker = best_candidate(m);
    if (w) {
        m->unacked = m->unacked ? m->unacked : json_array();
        if (w->state >= DSP_ENTRY_NEWCOMER) /* Any other gets them when it joins. */
            dsp_workers_send_user_states(m->workers, w);
        dsp_worker_entry_send(w, DSP_EMPTY_FRAME(MAIN, main), 0, 0);
        for (size_t i = 0; i < json_array_size(m->unacked); i++)
            send_record(w, json_array_get(m->unacked, i));
    }
    announce_epoch(m);
    return w;
}

struct dsp_worker_entry *dsp_main_role_publish(struct dsp_main_role *m, const json_t *record, json_t *rates)
{
    m->last_step = step_of(record);
    if (!m->unacked)
        return NULL;
    if (json_array_size(m->unacked) == MAX_UNACKED)
        json_array_remove(m->unacked, 0);
    json_array_append_new(m->unacked, json_deep_copy(record));
    json_decref(m->rates_before);
    m->rates_before = json_incref(rates);

    /* The job has not waited for a main worker that is still loading, and that one may never join. */
    const struct dsp_worker_entry *best =
        m->worker && m->worker->state != DSP_ENTRY_WORKING ? best_candidate(m) : NULL;
    if (best && best->state == DSP_ENTRY_WORKING) {
        dsp_worker_entry_send(m->worker, DSP_EMPTY_FRAME(NOT_MAIN, not_main), 0, 0);
        m->worker = NULL;
    } else if (m->worker) {
        send_record(m->worker, record);
    }
    return best ? dsp_main_role_elect(m) : NULL;
}

const json_t *dsp_main_role_last_unacked(const struct dsp_main_role *m)
{
    size_t count = json_array_size(m->unacked);
    return count > 0 && m->finished_step != m->last_step ? json_array_get(m->unacked, count - 1) : NULL;
}

void dsp_main_role_resume(struct dsp_main_role *m, uint64_t step, const json_t *unacked, json_t *rates)
{
    m->finished_step = 0;
    m->last_step = step;
    if (unacked) {
        m->unacked = m->unacked ? m->unacked : json_array();
        dsp_main_role_publish(m, unacked, rates);
    }
}

/* A main worker that has not joined yet outlives the rollback, and drops its records by losing the role for a
 * moment. */
void dsp_main_role_undo_records(struct dsp_main_role *m)
{
    json_array_clear(m->unacked);
    if (m->worker) {
        dsp_worker_entry_send(m->worker, DSP_EMPTY_FRAME(NOT_MAIN, not_main), 0, 0);
        dsp_worker_entry_send(m->worker, DSP_EMPTY_FRAME(MAIN, main), 0, 0);
    }
}

/* Flow control. */

void dsp_main_role_take_flow_control(struct dsp_main_role *m, struct dsp_worker_entry *w,
                                     const Dsp__FlowControl *flow)
{
    bool entered_epoch = w->flow.epoch_limit != flow->epoch_limit;
    w->flow = (struct dsp_flow_control){.hold = flow->hold, .epoch_limit = flow->epoch_limit};
    if (w != m->worker)
        return;
    if (entered_epoch)
        announce_epoch(m);
    while (json_array_size(m->unacked) > 0 && step_of(json_array_get(m->unacked, 0)) <= flow->acked_step)
        json_array_remove(m->unacked, 0);
}

struct dsp_flow_control dsp_main_role_flow_of(const struct dsp_main_role *m, const struct dsp_worker_entry *w)
{
    uint64_t acked = json_array_size(m->unacked) ? step_of(json_array_get(m->unacked, 0)) - 1 : m->last_step;
    return (struct dsp_flow_control){w == m->worker, w->flow.hold, acked, w->flow.epoch_limit};
}
