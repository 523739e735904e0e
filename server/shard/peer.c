#include "server/shard/peer.h"

/* How many peers have a lower number. */
static size_t place_of(const struct dsp_peers *all, uint64_t credential)
{
    size_t low = 0;
    for (size_t high = all->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (dsp_credential_worker(all->items[middle]->credential) < dsp_credential_worker(credential))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool dsp_peers_have_number(const struct dsp_peers *all, uint64_t credential)
{
    size_t at = place_of(all, credential);
    return at < all->count &&
           dsp_credential_worker(all->items[at]->credential) == dsp_credential_worker(credential);
}

void dsp_peers_add(struct dsp_peers *all, struct dsp_peer *p)
{
    size_t at = place_of(all, p->credential);
    all->items = dsp_reserve(all->items, &all->capacity, all->count + 1, sizeof(struct dsp_peer *));
    memmove(all->items + at + 1, all->items + at, (all->count++ - at) * sizeof(struct dsp_peer *));
    all->items[at] = p;
}

void dsp_peers_remove(struct dsp_peers *all, const struct dsp_peer *p)
{
    size_t at = place_of(all, p->credential);
    DSP_ASSERT(at < all->count && all->items[at] == p);
    memmove(all->items + at, all->items + at + 1, (--all->count - at) * sizeof(struct dsp_peer *));
}

struct dsp_peer *dsp_peers_find(const struct dsp_peers *all, uint64_t credential)
{
    size_t at = place_of(all, credential);
    return at < all->count && all->items[at]->credential == credential ? all->items[at] : NULL;
}

struct dsp_peer *dsp_peer_ref(struct dsp_peer *p)
{
    p->references++;
    return p;
}

void dsp_peer_unref(struct dsp_peer *p)
{
    if (--p->references > 0)
        return;
    DSP_ASSERT(!p->link && p->buffers.count == 0);
    free(p->push.started);
    free(p);
}

void dsp_peer_notify_link_down(void *peer, const struct dsp_error *why)
{
    const struct dsp_peer *p = peer;
    dsp_shard_notify(p->core, DSP_NOTICE(LINK_DOWN, link_down, DSP_REASON(why)),
                     (struct dsp_stamp){p->core->incarnation, .credential = p->credential});
}
