/* The workers that a shard takes packets from. The head welcomes one only after every shard has admitted it,
 * so a credential that is not known here never will be. */
#include <stdlib.h>

#include "server/shard/internal.h"

struct dsp_peer *dsp_peer_hold(struct dsp_peer *p)
{
    p->references++;
    return p;
}

void dsp_peer_release(struct dsp_peer *p)
{
    if (--p->references > 0)
        return;
    free(p->offered);
    free(p);
}

struct dsp_peer *dsp_peers_find(const struct dsp_shard *s, uint64_t credential)
{
    size_t worker = dsp_credential_worker(credential);
    struct dsp_peer *p = worker < s->peer_count ? s->peers[worker] : NULL;
    return p && p->credential == credential ? p : NULL;
}

static enum dsp_status close_reach(struct dsp_errand *e, DSP_UNUSED struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    dsp_reach_close(&e->peer->reach, e->shard->setup.device);
    return DSP_OK;
}

/* All the work that will ever touch its vectors is on the lane by now. */
void dsp_peer_revoke(struct dsp_peer *p)
{
    p->shard->peers[dsp_credential_worker(p->credential)] = NULL;
    dsp_link_close(p->link);
    p->link = NULL;
    p->shard->buffers_out -= p->buffers_out;
    dsp_errand_run(dsp_errand_new(p->shard, p, sizeof(struct dsp_errand)), close_reach, dsp_errand_free);
    dsp_peer_release(p);
}

void dsp_shard_revoke_all(struct dsp_shard *s)
{
    for (size_t w = 0; w < s->peer_count; w++)
        if (s->peers[w])
            dsp_peer_revoke(s->peers[w]);
}

static Dsp__Reason explain(const struct dsp_error *why)
{
    Dsp__Reason farewell = DSP__REASON__INIT;
    farewell.code = why->code;
    farewell.text = (char *)why->text;
    return farewell;
}

static void tell_of_loss(struct dsp_shard *s, struct dsp_stamp stamp, const struct dsp_error *why)
{
    Dsp__Reason farewell = explain(why);
    dsp_shard_notify(s, DSP_NOTICE(LOST, lost, &farewell), stamp);
}

void dsp_peer_cut_off(void *peer, const struct dsp_error *why)
{
    const struct dsp_peer *p = peer;
    Dsp__Reason farewell = explain(why);
    dsp_shard_notify(p->shard, DSP_NOTICE(LINK_DOWN, link_down, &farewell),
                     (struct dsp_stamp){p->shard->incarnation, .credential = p->credential});
}

void dsp_peers_packet(void *shard, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_shard *s = shard;
    struct dsp_peer *p = dsp_peers_find(s, packet->stamp.credential);
    struct dsp_error err;
    if (!p || packet->stamp.incarnation != s->incarnation) {
        dsp_transport_decline(s->transport, payload);
    } else if (packet->kind == DSP_PACKET_PULL) {
        dsp_transport_decline(s->transport, payload);
        p->pull = *packet;
        p->pull_waiting = true;
        dsp_outlet_serve(p);
    } else if (dsp_intake_packet(p, packet, payload, &err) != DSP_OK) {
        dsp_transport_decline(s->transport, payload);
        dsp_peer_revoke(p);
        tell_of_loss(s, packet->stamp, &err);
    }
}

/* Even a refusal goes by the lane, since the answer must not come from inside the order. */
struct admission {
    struct dsp_errand errand;
    Dsp__Region *offer; /* NULL unless it is of this machine. */
    size_t total;
    bool binned;
    Dsp__DataPath place;
    struct dsp_error refusal, remark;
};

static enum dsp_status open_reach(struct dsp_errand *e, DSP_UNUSED struct dsp_store *store,
                                  DSP_UNUSED struct dsp_error *err)
{
    struct admission *a = (struct admission *)e;
    dsp_reach_open(&e->peer->reach, e->shard->setup.device, a->offer, a->total, a->binned, e->extent,
                   &a->remark);
    a->place = e->peer->reach.place;
    return DSP_OK;
}

static void on_admission_done(struct dsp_errand *e)
{
    struct admission *a = (struct admission *)e;
    Dsp__Admitted admitted = DSP__ADMITTED__INIT;
    admitted.data_path = a->place;
    admitted.fallback_reason = a->remark.text;
    if (e->peer)
        dsp_shard_notify(e->shard, DSP_NOTICE(ADMITTED, admitted, &admitted), e->packet.stamp);
    else
        tell_of_loss(e->shard, e->packet.stamp, &a->refusal);
    dsp_message_free(a->offer);
    dsp_errand_free(e);
}

enum dsp_status dsp_peers_admit(struct dsp_shard *s, const Dsp__Admit *admit, struct dsp_stamp stamp,
                                struct dsp_error *err)
{
    size_t worker = dsp_credential_worker(stamp.credential);
    s->peers = dsp_reserve(s->peers, &s->peer_capacity, worker + 1, sizeof(struct dsp_peer *));
    while (s->peer_count <= worker)
        s->peers[s->peer_count++] = NULL;
    if (s->peers[worker])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "worker %zu is admitted twice", worker);

    struct admission *a = dsp_errand_new(s, NULL, sizeof *a);
    struct dsp_peer *p = DSP_NEW(struct dsp_peer);
    *p = (struct dsp_peer){
        .shard = s, .references = 1, .credential = stamp.credential, .supplying = admit->init_push};
    if (dsp_link_open(s->transport, admit->ucx_address, dsp_peer_cut_off, p, &p->link, &a->refusal) ==
        DSP_OK) {
        if (admit->region && dsp_machine_is(&s->setup.machine, admit->region->machine))
            a->offer = dsp_message_copy(admit->region);
        else if (admit->region && admit->region->gpu)
            dsp_error_set(&a->remark, DSP_ERR_DEVICE,
                          "shard %u is on another machine, or takes only messages", s->index);
        p->offered = dsp_alloc(dsp_shard_most_chunks(s), 1);
        s->peers[worker] = p;
        a->errand.peer = dsp_peer_hold(p);
    } else {
        free(p);
    }
    a->errand.packet.stamp = stamp;
    a->errand.extent = (struct dsp_extent){s->offset, s->shape.count};
    a->total = s->total;
    a->binned = s->shape.norm_block > 0;
    dsp_errand_run(&a->errand, a->offer ? open_reach : NULL, on_admission_done);
    return DSP_OK;
}
