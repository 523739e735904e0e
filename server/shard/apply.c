#include "server/shard/apply.h"

#include "server/shard/pull.h"

#define DSP_INLINE static inline
#include "common/rules.h"

struct pass {
    struct dsp_op op;
    struct dsp_update update;
    struct dsp_norms *norms;       /* Only in Lamb's first pass. */
    struct dsp_peer *recipients[]; /* The peers that `update.copies` belong to. */
};

static enum dsp_status run_pass(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct pass *pass = (struct pass *)op;
    return dsp_store_update(store, pass->update, pass->norms, err);
}

static void on_pass_done(struct dsp_op *op)
{
    struct pass *pass = (struct pass *)op;
    Dsp__Norms norms = {DSP_MESSAGE(norms), .n_squares = 2 * pass->update.span_count,
                        .squares = (double *)pass->norms};
    if (pass->norms)
        dsp_shard_notify(op->core, DSP_NOTICE(LAMB_NORMS, lamb_norms, &norms), op->packet.stamp);
    for (size_t i = 0; i < pass->update.copy_count; i++) {
        dsp_pull_on_written(pass->recipients[i]);
        dsp_peer_unref(pass->recipients[i]);
    }
    free((void *)pass->update.spans);
    free((void *)pass->update.copies);
    free(pass->norms);
    dsp_op_free(op);
}

/* The notice is an op of its own, so that workers do not wait for a reproducible job's digest. */

struct notice {
    struct dsp_op op;
    Dsp__Updated updated;
};

static enum dsp_status take_digest(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    return dsp_store_digest(store, op->extent.offset, &((struct notice *)op)->updated.digest, err);
}

static void notify_updated(struct dsp_op *op)
{
    dsp_shard_notify(op->core, DSP_NOTICE(UPDATED, updated, &((struct notice *)op)->updated),
                     op->packet.stamp);
    dsp_op_free(op);
}

static void make_next_version(struct dsp_shard_core *c, const struct dsp_peers *peers, struct pass *pass)
{
    float **copies = dsp_alloc(peers->count, sizeof *copies);
    pass->update.copies = copies;
    pass->update.copy_type = c->broadcast_type;
    c->version++;
    for (size_t n = 0; n < peers->count; n++) {
        struct dsp_peer *p = peers->by_worker[n];
        if (p && dsp_pull_take_for_update(p)) {
            copies[pass->update.copy_count] = p->memory.params;
            pass->recipients[pass->update.copy_count++] = dsp_peer_ref(p);
        }
    }
    dsp_op_run(&pass->op, run_pass, on_pass_done);
    for (size_t n = 0; n < peers->count; n++) /* Their reads are queued behind the update. */
        if (peers->by_worker[n])
            dsp_pull_serve(peers->by_worker[n]);

    struct notice *notice = dsp_op_new(c, NULL, sizeof *notice);
    dsp__updated__init(&notice->updated);
    notice->op.packet.stamp = pass->op.packet.stamp;
    notice->op.extent.offset = c->offset;
    dsp_op_run(&notice->op, c->shape.norm_block ? take_digest : NULL, notify_updated);
}

/* A device trusts its arguments, so they are checked here. */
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

enum dsp_status dsp_apply_update(struct dsp_shard_core *c, const struct dsp_peers *peers,
                                 const Dsp__Update *command, bool only_norms, struct dsp_stamp stamp,
                                 struct dsp_error *err)
{
    if (stamp.step != c->version + 1 || !spans_fit(command->spans, c->shape))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "an update does not fit the shard");
    struct pass *pass = dsp_op_new(c, NULL, sizeof *pass + peers->count * sizeof(struct dsp_peer *));
    pass->op.packet.stamp = stamp;
    pass->update = (struct dsp_update){
        .scale = command->scale,
        .spans = command->spans.len ? dsp_duplicate(command->spans.data, command->spans.len) : NULL,
        .span_count = command->spans.len / sizeof(struct dsp_span),
        .average_gain = command->average_gain,
    };
    if (only_norms) {
        pass->norms = dsp_alloc(pass->update.span_count, sizeof *pass->norms);
        dsp_op_run(&pass->op, run_pass, on_pass_done);
    } else {
        make_next_version(c, peers, pass);
    }
    return DSP_OK;
}
