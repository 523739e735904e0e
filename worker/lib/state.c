/* The caller's state. A value is staged until the next report, since it describes a batch that has not been
 * run until then. It travels with the push, and becomes the job's with the commit. */
#include <string.h>

#include "worker/lib/worker.h"

/* What the job holds, as far as this worker knows. */
static const Dsp__UserState *settled(const struct dsp_worker *w, const char *name)
{
    const Dsp__UserState *item = dsp_user_states_find(&w->state.settled, name, "");
    return item ? item : dsp_user_states_find(&w->state.initial, name, "");
}

static bool same_bytes(const void *a, const void *b, size_t size)
{
    return size == 0 || memcmp(a, b, size) == 0;
}

static bool same_kind(const Dsp__UserState *a, const Dsp__UserState *b)
{
    return a->own == b->own && strcmp(a->type, b->type) == 0 && a->n_shape == b->n_shape &&
           same_bytes(a->shape, b->shape, a->n_shape * sizeof *a->shape);
}

static enum dsp_status declare_item(struct dsp_worker *w, const Dsp__UserState *item, struct dsp_error *err)
{
    for (size_t i = 0; dsp_user_state_is_buffer(item) && i < w->manifest->n_tensors; i++)
        if (strcmp(w->manifest->tensors[i]->name, item->name) == 0)
            return dsp_fail(err, DSP_ERR_INPUT, "the buffer '%s' has the name of a tensor", item->name);
    dsp_user_states_put(&w->state.initial, item);
    return DSP_OK;
}

static enum dsp_status stage_item(struct dsp_worker *w, const Dsp__UserState *item, struct dsp_error *err)
{
    const Dsp__UserState *before = settled(w, item->name);
    if (before ? !same_kind(before, item) : dsp_user_state_is_buffer(item))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "the state '%s' is not of the kind, type and shape that it had on joining",
                        item->name);
    bool changed = !before || before->bytes.len != item->bytes.len ||
                   !same_bytes(before->bytes.data, item->bytes.data, item->bytes.len) ||
                   dsp_user_states_find(&w->state.staged, item->name, "") ||
                   dsp_user_states_find(&w->state.changed, item->name, "");
    if (changed && dsp_user_state_is_buffer(item) && w->job.reproducible)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the buffer '%s' has changed, which a reproducible job cannot have: its value would depend on "
            "which worker ran which micro-batch",
            item->name);
    if (changed)
        item = dsp_user_states_put(item->at_once ? &w->state.settled : &w->state.staged, item);
    if (changed && item->at_once && w->channel)
        dsp_user_state_send(w->channel, item, &w->identity);
    return DSP_OK;
}

enum dsp_status dsp_worker_set_state(struct dsp_worker *w, const struct dsp_state *state,
                                     struct dsp_error *err)
{
    struct dsp_state given;
    DSP_TRY(dsp_read_sized(&given, sizeof given, state, "dsp_state", err));
    if (!given.name || (given.byte_count > 0 && !given.bytes) || (given.rank > 0 && !given.shape))
        return dsp_fail(err, DSP_ERR_INPUT, "a state lacks its name, its bytes or its shape");
    Dsp__UserState item = DSP__USER_STATE__INIT;
    item.name = (char *)given.name;
    item.own = given.own;
    item.at_once = given.at_once && !given.type && w->stage == DSP_WORKER_JOINED;
    item.type = given.type ? (char *)given.type : "";
    item.n_shape = given.rank;
    item.shape = (uint64_t *)given.shape;
    item.bytes = (ProtobufCBinaryData){given.byte_count, (uint8_t *)given.bytes};
    DSP_TRY(dsp_user_state_check(&item, err));

    dsp_pump_enter(&w->pump);
    enum dsp_status status = dsp_worker_outcome(w, err);
    if (status == DSP_OK && w->stage < DSP_WORKER_DECLARED)
        status = dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_set_state() comes after declaring the model");
    if (status == DSP_OK)
        status = (w->stage == DSP_WORKER_DECLARED ? declare_item : stage_item)(w, &item, err);
    w->state.used |= status == DSP_OK;
    w->state.has_own |= status == DSP_OK && item.own;
    dsp_pump_leave(&w->pump);
    return status;
}

const void *dsp_worker_get_state(struct dsp_worker *w, const char *name, size_t *byte_count)
{
    dsp_pump_enter(&w->pump);
    const Dsp__UserState *item = settled(w, name);
    dsp_pump_leave(&w->pump);
    if (byte_count)
        *byte_count = item ? item->bytes.len : 0;
    return !item ? NULL : item->bytes.len ? (const void *)item->bytes.data : "";
}

/* To the head. */

static void send_items(struct dsp_worker *w, const struct dsp_user_states *items, bool own, bool buffers,
                       struct dsp_stamp stamp)
{
    for (size_t i = 0; i < items->count; i++)
        if ((own || !items->items[i]->own) && (buffers || !dsp_user_state_is_buffer(items->items[i])))
            dsp_user_state_send(w->channel, items->items[i], &stamp);
    dsp_channel_send(w->channel, DSP_EMPTY_FRAME(PUSHED, pushed), &stamp);
}

void dsp_state_supply(struct dsp_worker *w)
{
    send_items(w, &w->state.initial, false, true, w->identity);
}

void dsp_state_push(struct dsp_worker *w, struct dsp_stamp stamp, bool with_buffers)
{
    send_items(w, &w->state.changed, true, with_buffers, stamp);
}

void dsp_state_on_report(struct dsp_worker *w)
{
    dsp_user_states_move(&w->state.changed, &w->state.staged, NULL);
}

static bool is_blob(const Dsp__UserState *item)
{
    return !dsp_user_state_is_buffer(item);
}

/* A buffer that has ever changed stays so: in any later step, the job's may be another worker's. */
void dsp_state_on_commit(struct dsp_worker *w)
{
    dsp_user_states_move(&w->state.settled, &w->state.changed, is_blob);
}

/* From the head. */

static enum dsp_status match_buffers(const struct dsp_user_states *these, const struct dsp_user_states *those,
                                     const char *whose, struct dsp_error *err)
{
    for (size_t i = 0; i < these->count; i++) {
        const Dsp__UserState *item = these->items[i], *other = dsp_user_states_find(those, item->name, "");
        if (dsp_user_state_is_buffer(item) && !(other && same_kind(item, other)))
            return dsp_fail(
                err, DSP_ERR_MISMATCH,
                "the worker's model is not the job's: %s has no buffer '%s' of that type and shape", whose,
                item->name);
    }
    return DSP_OK;
}

enum dsp_status dsp_state_match(const struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(match_buffers(&w->state.arriving, &w->state.initial, "the worker", err));
    return match_buffers(&w->state.initial, &w->state.arriving, "the job", err);
}

void dsp_state_take(struct dsp_worker *w)
{
    struct dsp_worker_states *s = &w->state;
    dsp_user_states_clear(&s->settled);
    dsp_user_states_clear(&s->staged);
    dsp_user_states_clear(&s->changed);
    dsp_state_take_bequest(w);
    dsp_user_states_move(&s->settled, &s->arriving, NULL);
}

static bool is_shared_blob(const Dsp__UserState *item)
{
    return is_blob(item) && !item->own;
}

void dsp_state_on_elected(struct dsp_worker *w)
{
    dsp_user_states_move(&w->state.bequest, &w->state.arriving, is_shared_blob);
}

void dsp_state_take_bequest(struct dsp_worker *w)
{
    dsp_user_states_move(&w->state.settled, &w->state.bequest, NULL);
}

void dsp_state_free(struct dsp_worker *w)
{
    struct dsp_worker_states *s = &w->state;
    struct dsp_user_states *sets[] = {&s->initial, &s->arriving, &s->bequest,
                                      &s->settled, &s->staged,   &s->changed};
    for (size_t i = 0; i < DSP_COUNT_OF(sets); i++)
        dsp_user_states_clear(sets[i]);
}
