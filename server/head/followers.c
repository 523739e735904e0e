#include "server/head/followers.h"

#include "server/io/json.h"

static bool follows(const struct dsp_worker_entry *w)
{
    return w->state == DSP_ENTRY_WORKING && w->join->follows;
}

enum dsp_status dsp_followers_on_layout_request(struct dsp_followers *f, const struct dsp_worker_entry *w,
                                                uint64_t count, struct dsp_error *err)
{
    if (dsp_worker_entry_is_guest(w)) {
        if (f->guests_request.invitation == w->conn->guest.invitation && f->guests_request.count == count &&
            f->guests_request.step < f->ledger->committed)
            return dsp_fail(
                err, DSP_ERR_MISMATCH,
                "this guest trains a tensor that the job's other workers keep frozen; give it the "
                "same script as theirs");
        f->guests_request.invitation = w->conn->guest.invitation;
        f->guests_request.step = f->ledger->committed;
        f->guests_request.count = count;
    }
    f->layout_requested = true;
    return DSP_OK;
}

/* Positions. */

void dsp_followers_on_saved(struct dsp_followers *f, const struct dsp_checkpoint *c)
{
    dsp_user_states_clear(&f->saved_states);
    f->saved_step = c ? c->position.step : DSP_NO_VERSION;
    if (c && c->spec->manifest->update_on_workers)
        dsp_user_states_share(&f->saved_states, &c->states);
}

/* A stored item never changes, so one that is not the checkpoint's own has been set since. */
static void add_blobs(const struct dsp_followers *f, Dsp__Position *p, size_t most_bytes)
{
    const struct dsp_user_states *all = &f->workers->user_states;
    size_t bytes = 0;
    for (size_t i = 0; i < all->count; i++) {
        Dsp__UserState *item = all->items[i];
        if (item != dsp_user_states_find(&f->saved_states, item->name, item->owner)) {
            p->blobs[p->n_blobs++] = item;
            bytes += dsp__user_state__get_packed_size(item);
        }
    }
    p->n_blobs = bytes <= most_bytes ? p->n_blobs : 0;
    p->checkpoint = bytes <= most_bytes ? DSP_MIN(f->saved_step, p->step) : p->step;
}

Dsp__Position *dsp_followers_position(const struct dsp_followers *f, size_t blob_bytes)
{
    struct dsp_checkpoint c = {dsp_ledger_position(f->ledger), f->log->tokens, .samples = f->log->samples};
    const json_t *record = dsp_main_role_last_unacked(f->main_role);
    DSP_AUTOFREE char *text = dsp_checkpoint_encode_position(&c);
    DSP_AUTOFREE char *unacked = record ? dsp_json_line(record) : NULL;
    DSP_AUTOFREE Dsp__UserState **blobs = dsp_alloc(f->workers->user_states.count, sizeof(Dsp__UserState *));
    Dsp__Position p = {DSP_MESSAGE(position),
                       f->origin,
                       c.position.step,
                       (uint32_t)dsp_ledger_key_holders(f->ledger),
                       text,
                       .blobs = blobs,
                       .unacked = unacked,
                       .resumed_at_ms = f->resumed_at_ms};
    add_blobs(f, &p, blob_bytes);
    return dsp_message_copy(&p);
}

bool dsp_followers_is_current(const struct dsp_followers *f, const struct dsp_worker_entry *w)
{
    const Dsp__Position *p = w->join->position;
    return p && p->origin == f->origin && p->step == f->ledger->committed;
}

bool dsp_followers_are_returning(const struct dsp_followers *f)
{
    DSP_EACH_WORKER(w, f->workers)
        if (w->is_returning && w->state < DSP_ENTRY_NEWCOMER)
            return true;
    return false;
}

/* Steps. */

void dsp_followers_send_begin(const struct dsp_followers *f, const struct dsp_worker_entry *only)
{
    DSP_EACH_WORKER(w, f->workers)
        if (follows(w) && (!only || w == only))
            dsp_worker_entry_send(w, DSP_EMPTY_FRAME(STEP_BEGIN, step_begin), f->ledger->committed + 1, 0);
}

void dsp_followers_send_end(struct dsp_followers *f, bool wants_digests)
{
    const struct dsp_ledger *l = f->ledger;
    DSP_AUTOFREE uint8_t *unused = dsp_alloc(l->setup.tensor_count, 1);
    Dsp__StepEnd news = {DSP_MESSAGE(step_end), .epoch = l->commit.plan.epoch, .update = l->commit.update,
                         .send_digest = wants_digests};
    if (l->config->update_on_workers) {
        news.position = dsp_followers_position(f, DSP_POSITION_BLOB_BYTES);
        news.used = (ProtobufCBinaryData){l->setup.tensor_count,
                                          l->commit.verdict == DSP_VERDICT_APPLY ? l->commit.used : unused};
    }
    DSP_EACH_WORKER(w, f->workers) {
        if (follows(w)) {
            news.record = news.record ? news.record : dsp_json_line(f->log->record);
            dsp_worker_entry_send(w, DSP_FRAME(STEP_END, step_end, &news), l->committed, 0);
        }
    }
    free(news.record);
    dsp_message_free(news.position);
}
