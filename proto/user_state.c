#include "proto/user_state.h"

#include <stdlib.h>
#include <string.h>

#include "common/safetensors.h"
#include "common/text.h"

#define PIECE_BYTES (DSP_FRAME_LIMIT / 2)

void dsp_user_states_clear(struct dsp_user_states *s)
{
    for (size_t i = 0; i < s->count; i++)
        dsp_message_free(s->items[i]);
    dsp_message_free(s->partial);
    free(s->items);
    *s = (struct dsp_user_states){0};
}

/* Gives the place where the item is, or else where it would go. */
static bool locate(const struct dsp_user_states *s, const char *name, const char *owner, size_t *place)
{
    for (size_t low = 0, high = s->count;;) {
        *place = (low + high) / 2;
        if (low == high)
            return false;
        int order = strcmp(owner, s->items[*place]->owner);
        order = order ? order : strcmp(name, s->items[*place]->name);
        if (order == 0)
            return true;
        low = order > 0 ? *place + 1 : low;
        high = order < 0 ? *place : high;
    }
}

const Dsp__UserState *dsp_user_states_find(const struct dsp_user_states *s, const char *name,
                                           const char *owner)
{
    size_t place;
    return locate(s, name, owner, &place) ? s->items[place] : NULL;
}

static void adopt(struct dsp_user_states *s, Dsp__UserState *item)
{
    size_t place;
    if (locate(s, item->name, item->owner, &place)) {
        dsp_message_free(s->items[place]);
    } else {
        s->items = dsp_reserve(s->items, &s->capacity, s->count + 1, sizeof(Dsp__UserState *));
        memmove(s->items + place + 1, s->items + place, (s->count++ - place) * sizeof(Dsp__UserState *));
    }
    s->items[place] = item;
}

void dsp_user_states_put(struct dsp_user_states *s, const Dsp__UserState *item)
{
    adopt(s, dsp_message_copy(item));
}

void dsp_user_states_move(struct dsp_user_states *to, struct dsp_user_states *from,
                          bool (*chosen)(const Dsp__UserState *item))
{
    size_t kept = 0;
    for (size_t i = 0; i < from->count; i++) {
        if (!chosen || chosen(from->items[i]))
            adopt(to, from->items[i]);
        else
            from->items[kept++] = from->items[i];
    }
    from->count = kept;
}

static enum dsp_status find_fault(const Dsp__UserState *item, struct dsp_error *err)
{
    if (!item->name[0] || strlen(item->name) > 1024 || !dsp_text_is_plain(item->name) ||
        strchr(item->name, '@') || strcmp(item->name, "__metadata__") == 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a name is 1 to 1024 bytes of plain text, without an @, and not __metadata__");
    if (item->bytes.len > DSP_MAX_STATE_BYTES)
        return dsp_fail(err, DSP_ERR_INPUT, "it has more than %d bytes", DSP_MAX_STATE_BYTES);
    if (!dsp_user_state_is_buffer(item))
        return item->n_shape ? dsp_fail(err, DSP_ERR_INPUT, "it has a shape and no type") : DSP_OK;

    double size = (double)dsp_safetensors_type_size(item->type);
    if (size == 0 || item->own || item->n_shape > DSP_MAX_RANK)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a buffer is shared, and has a type of safetensors' and up to %d dimensions",
                        DSP_MAX_RANK);
    for (size_t i = 0; i < item->n_shape; i++) {
        size *= (double)item->shape[i];
        /* A 0 among the sizes would hide it, until a checkpoint could not be read back. */
        if (item->shape[i] > DSP_MAX_STATE_BYTES || size > DSP_MAX_STATE_BYTES)
            return dsp_fail(err, DSP_ERR_INPUT, "its shape has an impossible size");
    }
    if (size != (double)item->bytes.len)
        return dsp_fail(err, DSP_ERR_INPUT, "it has %zu bytes, and its shape needs %.0f", item->bytes.len,
                        size);
    return DSP_OK;
}

enum dsp_status dsp_user_state_check(const Dsp__UserState *item, struct dsp_error *err)
{
    return find_fault(item, err) == DSP_OK ? DSP_OK : dsp_wrap(err, "the state '%.200s'", item->name);
}

static enum dsp_status extend(ProtobufCBinaryData *bytes, ProtobufCBinaryData more, struct dsp_error *err)
{
    uint8_t *data =
        bytes->len <= DSP_MAX_STATE_BYTES ? realloc(bytes->data, bytes->len + more.len + 1) : NULL;
    if (!data)
        return dsp_fail(err, DSP_ERR_MEMORY, "there is no room for a state of over %zu bytes", bytes->len);
    if (more.len > 0)
        memcpy(data + bytes->len, more.data, more.len);
    *bytes = (ProtobufCBinaryData){bytes->len + more.len, data};
    return DSP_OK;
}

enum dsp_status dsp_user_states_receive(struct dsp_user_states *s, const Dsp__UserState *piece,
                                        const char *owner, struct dsp_error *err)
{
    Dsp__UserState first = *piece;
    first.owner = (char *)(first.own ? owner : "");
    first.more = first.at_once = false;
    if (s->partial)
        DSP_TRY(extend(&s->partial->bytes, piece->bytes, err));
    else
        s->partial = dsp_message_copy(&first);
    if (piece->more)
        return DSP_OK;

    DSP_TRY(dsp_user_state_check(s->partial, err));
    adopt(s, s->partial);
    s->partial = NULL;
    return DSP_OK;
}

void dsp_user_state_send(struct dsp_channel *channel, const Dsp__UserState *item,
                         const struct dsp_stamp *stamp)
{
    Dsp__UserState piece = *item;
    for (size_t left = item->bytes.len;; left -= PIECE_BYTES, piece.bytes.data += PIECE_BYTES) {
        piece.more = left > PIECE_BYTES;
        piece.bytes.len = DSP_MIN(left, PIECE_BYTES);
        dsp_channel_send(channel, DSP_FRAME(USER_STATE, user_state, &piece), stamp);
        if (!piece.more)
            return;
    }
}
