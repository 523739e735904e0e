#include "server/shard/peer.h"

struct dsp_peer *dsp_peers_find(const struct dsp_peers *all, uint64_t credential)
{
    size_t worker = dsp_credential_worker(credential);
    struct dsp_peer *p = worker < all->count ? all->by_worker[worker] : NULL;
    return p && p->credential == credential ? p : NULL;
}

struct dsp_peer *dsp_peers_after(const struct dsp_peers *all, const struct dsp_peer *p)
{
    for (size_t n = p ? dsp_credential_worker(p->credential) + 1U : 0; n < all->count; n++)
        if (all->by_worker[n])
            return all->by_worker[n];
    return NULL;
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
