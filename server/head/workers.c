#include "server/head/workers.h"

#include "common/bounds.h"
#include "common/fsm.h"
#include "common/text.h"

static const struct dsp_fsm_state states[] = {
    [DSP_ENTRY_PREPARING] = {"preparing", DSP_TO(DSP_ENTRY_QUEUED)},
    [DSP_ENTRY_QUEUED] = {"queued", DSP_TO(DSP_ENTRY_ADMITTING) | DSP_TO(DSP_ENTRY_PREPARING)},
    [DSP_ENTRY_ADMITTING] = {"admitting", DSP_TO(DSP_ENTRY_PROVING)},
    [DSP_ENTRY_PROVING] = {"proving", DSP_TO(DSP_ENTRY_WORKING) | DSP_TO(DSP_ENTRY_NEWCOMER)},
    [DSP_ENTRY_NEWCOMER] = {"a newcomer", DSP_TO(DSP_ENTRY_WORKING)},
    [DSP_ENTRY_WORKING] = {"working", 0},
};

void dsp_workers_move(struct dsp_workers *all, struct dsp_worker_entry *w, enum dsp_entry_state state)
{
    all->queued += (state == DSP_ENTRY_QUEUED) - (w->state == DSP_ENTRY_QUEUED);
    DSP_FSM_MOVE(states, w->state, state);
    w->since_s = dsp_now_s();
}

enum dsp_status dsp_workers_add(struct dsp_workers *all, struct dsp_conn *conn, uint64_t former_credential,
                                struct dsp_error *err)
{
    uint32_t number = dsp_credential_worker(former_credential);
    if (number >= DSP_MAX_WORKERS || all->by_number[number])
        for (number = 0; number < DSP_MAX_WORKERS && all->by_number[number];)
            number++;
    if (number == DSP_MAX_WORKERS)
        return dsp_fail(err, DSP_ERR_SYSTEM, "the job has %d workers, which is the limit", DSP_MAX_WORKERS);
    struct dsp_worker_entry *w = conn->worker = all->by_number[number] = DSP_NEW(struct dsp_worker_entry);
    *w = (struct dsp_worker_entry){conn, .number = number, .metrics = DSP__METRICS__INIT};
    TAILQ_INSERT_TAIL(&all->list, w, next);
    conn->role = DSP_ROLE_WORKER;
    return DSP_OK;
}

void dsp_workers_remove(struct dsp_workers *all, struct dsp_worker_entry *w)
{
    TAILQ_REMOVE(&all->list, w, next);
    all->by_number[w->number] = NULL;
    all->queued -= w->state == DSP_ENTRY_QUEUED;
    dsp_message_free(w->join);
    dsp_user_states_clear(&w->pushed);
    dsp_user_states_clear(&w->at_once);
    dsp_metrics_clear(&w->metrics);
    dsp_message_free(w->room_request);
    free(w->data_paths);
    free(w->relay_paths);
    free(w->fallback_reason);
    free(w);
}

struct dsp_worker_entry *dsp_workers_find_name(const struct dsp_workers *all, const char *name)
{
    DSP_EACH_WORKER(w, all)
        if (w->state >= DSP_ENTRY_ADMITTING && strcmp(w->name, name) == 0)
            return w;
    return NULL;
}

struct dsp_worker_entry *dsp_workers_find_credential(const struct dsp_workers *all, uint64_t credential)
{
    size_t number = dsp_credential_worker(credential);
    struct dsp_worker_entry *w = number < DSP_MAX_WORKERS ? all->by_number[number] : NULL;
    return w && credential && w->stamp.credential == credential ? w : NULL;
}

/* A worker that joins again asks for the name that it was given, which begins with its guest's already. */
static char *name_under(const char *guest, const char *own)
{
    size_t size = strlen(guest);
    if (size == 0 || (strncmp(own, guest, size) == 0 && strchr("/.", own[size])))
        return dsp_format("%.*s", DSP_NAME_SIZE, own);
    return dsp_format("%s%s%.*s", guest, own[0] ? "/" : "", DSP_NAME_SIZE, own);
}

struct dsp_name dsp_workers_name_of(const struct dsp_workers *all, const struct dsp_worker_entry *w)
{
    struct dsp_name name;
    if (w->state >= DSP_ENTRY_ADMITTING) {
        memcpy(name.text, w->name, sizeof name.text);
        return name;
    }
    char base[DSP_NAME_SIZE - 16];
    DSP_AUTOFREE char *asked = name_under(w->conn->guest.name, w->join->name);
    if (asked[0])
        dsp_text_escape(base, sizeof base, asked);
    else
        snprintf(base, sizeof base, "worker-%u", w->number);
    snprintf(name.text, sizeof name.text, "%s", base);
    for (unsigned copy = 2; dsp_workers_find_name(all, name.text); copy++)
        snprintf(name.text, sizeof name.text, "%s.%u", base, copy);
    return name;
}

void dsp_workers_close(struct dsp_workers *all, enum dsp_entry_state at_least, const struct dsp_error *why)
{
    DSP_EACH_WORKER(w, all)
        if (w->state >= at_least)
            dsp_conn_close(w->conn, why);
}

void dsp_workers_cork(struct dsp_workers *all, bool corked)
{
    DSP_EACH_WORKER(w, all)
        if (w->conn->channel)
            (corked ? dsp_channel_cork : dsp_channel_uncork)(w->conn->channel);
}

void dsp_worker_entry_send(const struct dsp_worker_entry *w, const Dsp__Frame *frame, uint64_t step,
                           uint32_t attempt)
{
    dsp_conn_send(w->conn, frame,
                  &(struct dsp_stamp){w->stamp.incarnation, step, attempt, w->stamp.credential});
}

void dsp_workers_send_user_states(const struct dsp_workers *all, const struct dsp_worker_entry *w)
{
    for (size_t i = 0; i < all->user_states.count && w->conn->channel; i++) {
        const Dsp__UserState *item = all->user_states.items[i];
        if (!item->own || (strcmp(item->owner, w->name) == 0 && !dsp_worker_entry_is_guest(w)))
            dsp_user_state_send(w->conn->channel, item, &w->stamp);
    }
}

bool dsp_workers_have_own_state(const struct dsp_workers *all)
{
    const struct dsp_user_states *s = &all->user_states;
    return s->count > 0 && s->items[s->count - 1]->own; /* Shared items sort first. */
}

size_t dsp_worker_entry_paths(const struct dsp_worker_entry *w, size_t shard_count, Dsp__DataPath path)
{
    size_t count = 0;
    for (size_t shard = 0; shard < shard_count; shard++)
        count += w->data_paths[shard] == path;
    return count;
}
