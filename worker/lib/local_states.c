#include "worker/lib/local_states.h"

const Dsp__UserState *dsp_local_states_get(const struct dsp_local_states *s, const char *name)
{
    const Dsp__UserState *item = dsp_user_states_find(&s->committed, name, "");
    return item ? item : dsp_user_states_find(&s->initial, name, "");
}

/* From the caller. */

static bool same_bytes(const void *a, const void *b, size_t size)
{
    return size == 0 || memcmp(a, b, size) == 0;
}

static bool same_kind(const Dsp__UserState *a, const Dsp__UserState *b)
{
    return a->own == b->own && strcmp(a->type, b->type) == 0 && a->n_shape == b->n_shape &&
           same_bytes(a->shape, b->shape, a->n_shape * sizeof *a->shape);
}

enum dsp_status dsp_local_states_declare(struct dsp_local_states *s, const Dsp__UserState *item,
                                         const Dsp__Manifest *manifest, struct dsp_error *err)
{
    if (dsp_user_state_is_buffer(item) && manifest->update_on_workers)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "with the update on the workers, the buffer '%s' belongs in the training state",
                        item->name);
    for (size_t i = 0; dsp_user_state_is_buffer(item) && i < manifest->n_tensors; i++)
        if (strcmp(manifest->tensors[i]->name, item->name) == 0)
            return dsp_fail(err, DSP_ERR_INPUT, "the buffer '%s' has the name of a tensor", item->name);
    dsp_user_states_put(&s->initial, item);
    return DSP_OK;
}

enum dsp_status dsp_local_states_set(struct dsp_local_states *s, const Dsp__UserState *item,
                                     bool reproducible, struct dsp_error *err)
{
    const Dsp__UserState *before = dsp_local_states_get(s, item->name);
    if (before ? !same_kind(before, item) : dsp_user_state_is_buffer(item))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "the state '%s' is not of the kind, type and shape that it had on joining",
                        item->name);
    bool changed = !before || before->bytes.len != item->bytes.len ||
                   !same_bytes(before->bytes.data, item->bytes.data, item->bytes.len) ||
                   dsp_user_states_find(&s->staged, item->name, "") ||
                   dsp_user_states_find(&s->changed, item->name, "");
    if (changed && dsp_user_state_is_buffer(item) && reproducible)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the buffer '%s' has changed, which a reproducible job cannot have: its value would depend on "
            "which worker ran which micro-batch",
            item->name);
    s->is_withheld |= changed && s->session->is_guest;
    if (changed)
        item = dsp_user_states_put(item->at_once ? &s->committed : &s->staged, item);
    if (changed && item->at_once && s->dropped)
        dsp_user_states_put(&s->after_drop, item);
    if (changed && item->at_once && s->session->channel && !s->session->is_guest)
        dsp_user_state_send(s->session->channel, item, &s->session->stamp);
    return DSP_OK;
}

/* To the head. */

static void send_items(const struct dsp_session *session, const struct dsp_user_states *items, bool own,
                       bool buffers, struct dsp_stamp stamp)
{
    for (size_t i = 0; i < items->count && !session->is_guest; i++)
        if ((own || !items->items[i]->own) && (buffers || !dsp_user_state_is_buffer(items->items[i])))
            dsp_user_state_send(session->channel, items->items[i], &stamp);
}

void dsp_local_states_send_initial(const struct dsp_local_states *s)
{
    send_items(s->session, &s->initial, false, true, s->session->stamp);
}

void dsp_local_states_send_changed(const struct dsp_local_states *s, struct dsp_stamp stamp,
                                   bool with_buffers)
{
    send_items(s->session, &s->changed, true, with_buffers, stamp);
}

void dsp_local_states_on_report(struct dsp_local_states *s)
{
    dsp_user_states_move(&s->changed, &s->staged, NULL);
}

/* A buffer that has ever changed stays in `changed`, since the job's may be another worker's after any step.
 */
void dsp_local_states_on_commit(struct dsp_local_states *s)
{
    dsp_user_states_move(&s->committed, &s->changed, dsp_user_state_is_blob);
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

enum dsp_status dsp_local_states_match(const struct dsp_local_states *s, struct dsp_error *err)
{
    DSP_TRY(match_buffers(&s->arriving, &s->initial, "the worker", err));
    return match_buffers(&s->initial, &s->arriving, "the job", err);
}

void dsp_local_states_on_drop(struct dsp_local_states *s)
{
    s->dropped = true;
    dsp_user_states_move(&s->after_drop, &s->handover, NULL);
    dsp_user_states_move(&s->after_drop, &s->arriving, NULL);
}

bool dsp_local_states_take_after_drop(struct dsp_local_states *s)
{
    s->dropped = false;
    dsp_user_states_clear(&s->staged);
    dsp_user_states_clear(&s->changed);
    dsp_user_states_move(&s->committed, &s->after_drop, NULL);
    dsp_local_states_take_handover(s);
    return s->used;
}

void dsp_local_states_take_arrived(struct dsp_local_states *s)
{
    dsp_user_states_clear(&s->committed);
    dsp_user_states_clear(&s->after_drop);
    dsp_local_states_on_drop(s);
    dsp_local_states_take_after_drop(s);
}

static bool is_shared_blob(const Dsp__UserState *item)
{
    return dsp_user_state_is_blob(item) && !item->own;
}

void dsp_local_states_on_main(struct dsp_local_states *s)
{
    dsp_user_states_move(&s->handover, &s->arriving, is_shared_blob);
}

void dsp_local_states_take_handover(struct dsp_local_states *s)
{
    dsp_user_states_move(&s->committed, &s->handover, NULL);
}

void dsp_local_states_free(struct dsp_local_states *s)
{
    struct dsp_user_states *sets[] = {&s->initial,  &s->committed, &s->staged,    &s->changed,
                                      &s->arriving, &s->handover,  &s->after_drop};
    for (size_t i = 0; i < DSP_COUNT_OF(sets); i++)
        dsp_user_states_clear(sets[i]);
}
