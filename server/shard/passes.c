/* The passes over the whole slice, which read from or write to the vectors of some peers as they go. */
#include <stdlib.h>

#include "server/shard/internal.h"

#define DSP_INLINE static inline
#include "common/rules.h"

struct pass {
    struct dsp_errand errand;
    struct dsp_peer **peers;
    size_t peer_count;
    struct dsp_part *parts; /* Measuring. */
    double *squared_norms;
    size_t norm_count;
    struct dsp_update update;
    struct dsp_norms *norms; /* Weighing. */
    uint64_t version;        /* Updating. */
    Dsp__Updated updated;
};

static struct pass *new_pass(struct dsp_shard *s, struct dsp_stamp stamp)
{
    struct pass *pass = dsp_errand_new(s, NULL, sizeof *pass);
    pass->errand.packet.stamp = stamp;
    pass->errand.extent.count = s->shape.count;
    pass->peers = dsp_alloc(s->peer_count, sizeof(struct dsp_peer *));
    return pass;
}

static void finish(struct pass *pass, const Dsp__Notice *notice)
{
    if (notice)
        dsp_shard_notify(pass->errand.shard, notice, pass->errand.packet.stamp);
    for (size_t i = 0; i < pass->peer_count; i++)
        dsp_peer_release(pass->peers[i]);
    free(pass->peers);
    free(pass->parts);
    free(pass->squared_norms);
    free((void *)pass->update.spans);
    free((void *)pass->update.copies);
    free(pass->norms);
    dsp_errand_free(&pass->errand);
}

static enum dsp_status measure(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    struct pass *pass = (struct pass *)e;
    return dsp_store_add(store, e->extent, e->keep, pass->parts, pass->peer_count, pass->squared_norms, err);
}

static void on_measured(struct dsp_errand *e)
{
    struct pass *pass = (struct pass *)e;
    Dsp__Norms norms = DSP__NORMS__INIT;
    norms.n_squares = pass->norm_count;
    norms.squares = pass->squared_norms;
    finish(pass, DSP_NOTICE(REDUCED, reduced, &norms));
}

void dsp_pass_measure(struct dsp_shard *s, struct dsp_stamp stamp)
{
    if (!s->gathering || stamp.step != s->attempt.step || stamp.attempt != s->attempt.attempt)
        return;
    s->gathering = false;
    struct pass *pass = new_pass(s, stamp);
    pass->parts = dsp_alloc(s->peer_count, sizeof *pass->parts);
    pass->norm_count = dsp_store_norm_count(s->shape);
    pass->squared_norms = dsp_alloc(pass->norm_count, sizeof *pass->squared_norms);
    for (size_t w = 0; w < s->peer_count; w++) {
        struct dsp_peer *p = s->peers[w];
        if (p && p->in_place.values) {
            pass->parts[pass->peer_count] = p->in_place;
            pass->peers[pass->peer_count++] = dsp_peer_hold(p);
        }
    }
    pass->errand.keep = s->summed[0]; /* A push covers every chunk, so one speaks for all. */
    dsp_errand_run(&pass->errand, measure, on_measured);
}

static enum dsp_status update(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    struct pass *pass = (struct pass *)e;
    return dsp_store_update(store, pass->update, pass->norms, err);
}

static void on_weighed(struct dsp_errand *e)
{
    struct pass *pass = (struct pass *)e;
    Dsp__Norms norms = DSP__NORMS__INIT;
    norms.n_squares = 2 * pass->update.span_count;
    norms.squares = (double *)pass->norms;
    finish(pass, DSP_NOTICE(LAMB_NORMS, lamb_norms, &norms));
}

static void on_updated(struct dsp_errand *e)
{
    struct pass *pass = (struct pass *)e;
    for (size_t i = 0; i < pass->peer_count; i++)
        dsp_outlet_written(pass->peers[i], pass->version);
    finish(pass, NULL);
}

static enum dsp_status digest(struct dsp_errand *e, struct dsp_store *store, struct dsp_error *err)
{
    return dsp_store_digest(store, e->extent.offset, &((struct pass *)e)->updated.digest, err);
}

static void on_digested(struct dsp_errand *e)
{
    struct pass *pass = (struct pass *)e;
    finish(pass, DSP_NOTICE(UPDATED, updated, &pass->updated));
}

/* A pass of its own, so that workers do not wait for the digest. */
static void announce_version(struct dsp_shard *s, struct dsp_stamp stamp)
{
    struct pass *pass = new_pass(s, stamp);
    dsp__updated__init(&pass->updated);
    pass->errand.extent.offset = s->offset;
    dsp_errand_run(&pass->errand, s->shape.norm_block ? digest : NULL, on_digested);
}

static void make_next_version(struct dsp_shard *s, struct pass *pass)
{
    float **copies = dsp_alloc(s->peer_count, sizeof *copies);
    pass->version = ++s->version;
    for (size_t w = 0; w < s->peer_count; w++) {
        struct dsp_peer *p = s->peers[w];
        if (p && dsp_outlet_claim(p)) {
            copies[pass->peer_count] = p->reach.params;
            pass->peers[pass->peer_count++] = dsp_peer_hold(p);
        }
    }
    pass->update.copies = copies;
    pass->update.copy_count = pass->peer_count;
    pass->update.copy_type = s->broadcast_type;
    dsp_errand_run(&pass->errand, update, on_updated);
    for (size_t w = 0; w < s->peer_count; w++)
        if (s->peers[w])
            dsp_outlet_serve(s->peers[w]);
}

/* A device trusts its arguments. */
static bool spans_fit(ProtobufCBinaryData bytes, struct dsp_store_shape shape)
{
    const struct dsp_span *spans = (const void *)bytes.data;
    for (size_t i = 0, end = 0; i < bytes.len / sizeof *spans; i++) {
        const struct dsp_span *span = &spans[i];
        if (span->offset < end || span->offset > shape.count || span->count > shape.count - span->offset ||
            span->rule.kind > DSP_RULE_LAMB || dsp_rule_moments(span->rule.kind) > shape.moments)
            return false;
        end = span->offset + span->count;
    }
    return bytes.len % sizeof *spans == 0;
}

enum dsp_status dsp_pass_update(struct dsp_shard *s, const Dsp__Update *order, bool only_lamb_norms,
                                struct dsp_stamp stamp, struct dsp_error *err)
{
    if (stamp.step != s->version + 1 || !spans_fit(order->spans, s->shape))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "an update does not fit the shard");
    struct pass *pass = new_pass(s, stamp);
    pass->update = (struct dsp_update){
        .scale = order->scale,
        .spans = order->spans.len ? dsp_duplicate(order->spans.data, order->spans.len) : NULL,
        .span_count = order->spans.len / sizeof(struct dsp_span),
        .average_gain = order->average_gain,
    };
    if (only_lamb_norms) {
        pass->norms = dsp_alloc(pass->update.span_count, sizeof *pass->norms);
        dsp_errand_run(&pass->errand, update, on_weighed);
    } else {
        make_next_version(s, pass);
        announce_version(s, stamp);
    }
    return DSP_OK;
}
