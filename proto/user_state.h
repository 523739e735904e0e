/* User state: a model's buffers, and blobs that only the worker understands. Both ends keep sets of them.
 *
 * A stored item is one that a set has taken in. It is immutable, and lives for as long as any set or channel
 * refers to it. Sets that share items may be used and cleared on different threads. */
#pragma once

#include "proto/channel.h"

/* A shared blob whose name starts with this is exported as a file, under the rest of its name. */
#define DSP_EXPORT_FILE_PREFIX "dsparam.file."

/* Start it zeroed. It has a reference to each of its items, of which no two have the same name and owner. */
struct dsp_user_states {
    Dsp__UserState **items; /* Sorted by owner, then name. */
    size_t count, capacity;
    Dsp__UserState *partial; /* The item that is arriving, between its first and last pieces. */
};

/* Leaves it empty, and fit for use. */
void dsp_user_states_clear(struct dsp_user_states *s);

/* Returns NULL if there is none. `owner` is "" except at the head. */
const Dsp__UserState *dsp_user_states_find(const struct dsp_user_states *s, const char *name,
                                           const char *owner);

/* Stores a copy of the item, which replaces any of the same name and owner. Returns the stored item. */
const Dsp__UserState *dsp_user_states_put(struct dsp_user_states *s, const Dsp__UserState *item);

/* Likewise these add a stored item, or every item of `from`, but by reference: no bytes are copied. */
void dsp_user_states_add(struct dsp_user_states *to, const Dsp__UserState *stored);
void dsp_user_states_share(struct dsp_user_states *to, const struct dsp_user_states *from);

/* Likewise moves every item of `from` that `chosen` is true of, or all if that is NULL. */
void dsp_user_states_move(struct dsp_user_states *to, struct dsp_user_states *from,
                          bool (*chosen)(const Dsp__UserState *item));

/* Removes the item of that name that has no owner, if there is one. */
void dsp_user_states_remove(struct dsp_user_states *s, const char *name);

/* Takes what dsp_user_state_send() sent, a frame at a time. Items that are a worker's own get this `owner`.
 * It is NULL for the items of a commit record, which daemons take from each other as they are. */
enum dsp_status dsp_user_states_receive(struct dsp_user_states *s, const Dsp__UserState *piece,
                                        const char *owner, struct dsp_error *err);

/* Sends a stored item, and returns at once. The channel keeps a reference, and encodes one piece at a time as
 * the one before leaves. Later frames stay behind the last piece. */
void dsp_user_state_send(struct dsp_channel *channel, const Dsp__UserState *item,
                         const struct dsp_stamp *stamp);

/* `item` may come from anywhere. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_user_state_check(const Dsp__UserState *item, struct dsp_error *err);

static inline bool dsp_user_state_is_buffer(const Dsp__UserState *item)
{
    return item->type[0];
}

static inline bool dsp_user_state_is_blob(const Dsp__UserState *item)
{
    return !dsp_user_state_is_buffer(item);
}

/* Returns the name under which the item is exported as a file, or NULL. */
static inline const char *dsp_user_state_file_name(const Dsp__UserState *item)
{
    size_t size = strlen(DSP_EXPORT_FILE_PREFIX);
    bool is_file =
        dsp_user_state_is_blob(item) && !item->own && strncmp(item->name, DSP_EXPORT_FILE_PREFIX, size) == 0;
    return is_file ? item->name + size : NULL;
}
