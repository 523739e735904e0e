/* Sets of user state, and its way over a channel. An item may be a gigabyte, and at the head the job, a
 * checkpoint and every joining worker need it at once. So a stored item never changes, and they all refer to
 * one copy of it, which the last of them frees. */
#include "proto/user_state.h"

#include <stdatomic.h>

#include "common/safetensors.h"
#include "common/text.h"

#define PIECE_BYTES DSP_CHANNEL_WINDOW

struct stored {
    Dsp__UserState item;
    atomic_size_t references;
    size_t capacity; /* Of its bytes, while they arrive. */
};

static struct stored *stored_of(const Dsp__UserState *item)
{
    return DSP_OWNER_OF(item, struct stored, item);
}

/* Returns a copy that has one reference. */
static Dsp__UserState *store(const Dsp__UserState *item)
{
    struct stored *s = DSP_NEW(struct stored);
    *s = (struct stored){*item, 1, item->bytes.len};
    s->item.base = (ProtobufCMessage)DSP_MESSAGE(user_state);
    s->item.name = dsp_strdup(item->name);
    s->item.type = dsp_strdup(item->type);
    s->item.owner = dsp_strdup(item->owner);
    s->item.shape = dsp_duplicate(item->shape, item->n_shape * sizeof *item->shape);
    s->item.bytes.data = dsp_duplicate(item->bytes.data, item->bytes.len);
    return &s->item;
}

static Dsp__UserState *ref(const Dsp__UserState *item)
{
    size_t before = atomic_fetch_add(&stored_of(item)->references, 1);
    DSP_ASSERT(before > 0);
    return &stored_of(item)->item;
}

static void unref(Dsp__UserState *item)
{
    if (!item || atomic_fetch_sub(&stored_of(item)->references, 1) > 1)
        return;
    void *parts[] = {item->name, item->type, item->owner, item->shape, item->bytes.data, stored_of(item)};
    for (size_t i = 0; i < DSP_COUNT_OF(parts); i++)
        free(parts[i]);
}

void dsp_user_states_clear(struct dsp_user_states *s)
{
    for (size_t i = 0; i < s->count; i++)
        unref(s->items[i]);
    unref(s->partial);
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

/* Takes over a reference to the item. */
static Dsp__UserState *adopt(struct dsp_user_states *s, Dsp__UserState *item)
{
    size_t place;
    if (locate(s, item->name, item->owner, &place)) {
        unref(s->items[place]);
    } else {
        s->items = dsp_reserve(s->items, &s->capacity, s->count + 1, sizeof(Dsp__UserState *));
        memmove(s->items + place + 1, s->items + place, (s->count++ - place) * sizeof(Dsp__UserState *));
    }
    return s->items[place] = item;
}

const Dsp__UserState *dsp_user_states_put(struct dsp_user_states *s, const Dsp__UserState *item)
{
    return adopt(s, store(item));
}

void dsp_user_states_remove(struct dsp_user_states *s, const char *name)
{
    size_t place;
    if (!locate(s, name, "", &place))
        return;
    unref(s->items[place]);
    memmove(s->items + place, s->items + place + 1, (--s->count - place) * sizeof(Dsp__UserState *));
}

void dsp_user_states_add(struct dsp_user_states *to, const Dsp__UserState *stored)
{
    adopt(to, ref(stored));
}

void dsp_user_states_share(struct dsp_user_states *to, const struct dsp_user_states *from)
{
    for (size_t i = 0; i < from->count; i++)
        dsp_user_states_add(to, from->items[i]);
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
        /* A later 0 would hide a huge dimension, and the checkpoint could then not be read back. */
        if (item->shape[i] > DSP_MAX_STATE_BYTES || size > DSP_MAX_STATE_BYTES)
            return dsp_fail(err, DSP_ERR_INPUT, "its shape has an impossible size");
    }
    if (size != (double)item->bytes.len)
        return dsp_fail(err, DSP_ERR_INPUT, "it has %zu bytes, and its shape needs %.0f", item->bytes.len,
                        size);
    return DSP_OK;
}

/* A file must stay inside the export, and leave the export's own files alone. */
static bool is_fit_for_export(const char *name)
{
    return name[0] && name[0] != '.' && strlen(name) <= 128 && !strchr(name, '/') &&
           strcmp(name, "ema") != 0 && strcmp(name, "config.json") != 0 &&
           strcmp(name, "model.safetensors") != 0;
}

enum dsp_status dsp_user_state_check(const Dsp__UserState *item, struct dsp_error *err)
{
    const char *file = dsp_user_state_file_name(item);
    if (file && !is_fit_for_export(file))
        return dsp_fail(err, DSP_ERR_INPUT, "the export cannot have a file named '%.200s'", file);
    return find_fault(item, err) == DSP_OK ? DSP_OK : dsp_wrap(err, "the state '%.200s'", item->name);
}

/* The capacity doubles, so each byte moves a bounded number of times. The spare pages are never touched. */
static enum dsp_status extend(struct stored *s, ProtobufCBinaryData more, struct dsp_error *err)
{
    ProtobufCBinaryData *bytes = &s->item.bytes;
    size_t size = bytes->len + more.len;
    if (size > s->capacity) {
        size_t capacity = DSP_MAX(size, DSP_MIN(2 * s->capacity, DSP_MAX_STATE_BYTES));
        uint8_t *data = bytes->len <= DSP_MAX_STATE_BYTES ? realloc(bytes->data, capacity) : NULL;
        if (!data)
            return dsp_fail(err, DSP_ERR_MEMORY, "there is no room for a state of over %zu bytes",
                            bytes->len);
        bytes->data = data;
        s->capacity = capacity;
    }
    if (more.len > 0)
        memcpy(bytes->data + bytes->len, more.data, more.len);
    bytes->len = size;
    return DSP_OK;
}

enum dsp_status dsp_user_states_receive(struct dsp_user_states *s, const Dsp__UserState *piece,
                                        const char *owner, struct dsp_error *err)
{
    Dsp__UserState first = *piece;
    first.owner = !owner ? piece->owner : first.own ? (char *)owner : "";
    first.more = first.at_once = false;
    if (s->partial)
        DSP_TRY(extend(stored_of(s->partial), piece->bytes, err));
    else
        s->partial = store(&first);
    if (piece->more)
        return DSP_OK;

    if (owner)
        DSP_TRY(dsp_user_state_check(s->partial, err));
    adopt(s, s->partial);
    s->partial = NULL;
    return DSP_OK;
}

struct sender {
    struct dsp_frame_source source;
    Dsp__UserState *item;
    size_t sent;
    struct dsp_stamp stamp;
};

static bool encode_piece(struct dsp_frame_source *source, uint8_t **bytes, size_t *size)
{
    struct sender *s = DSP_OWNER_OF(source, struct sender, source);
    Dsp__UserState piece = *s->item;
    size_t left = piece.bytes.len - s->sent;
    piece.more = left > PIECE_BYTES;
    piece.bytes = (ProtobufCBinaryData){DSP_MIN(left, PIECE_BYTES), piece.bytes.data + s->sent};
    s->sent += piece.bytes.len;
    *bytes = dsp_frame_encode(DSP_FRAME(USER_STATE, user_state, &piece), &s->stamp, size);
    return piece.more;
}

static void release_sender(struct dsp_frame_source *source)
{
    struct sender *s = DSP_OWNER_OF(source, struct sender, source);
    unref(s->item);
    free(s);
}

void dsp_user_state_send(struct dsp_channel *channel, const Dsp__UserState *item,
                         const struct dsp_stamp *stamp)
{
    struct sender *s = DSP_NEW(struct sender);
    *s = (struct sender){{encode_piece, release_sender}, ref(item), 0, *stamp};
    dsp_channel_send_source(channel, &s->source);
}
