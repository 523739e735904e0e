#include "server/shard/apply.h"

#include "server/shard/delta.h"
#include "server/shard/pull.h"

#define DSP_INLINE static inline
#include "common/rules.h"

#define PARTS 16 /* Of an update, if its beginning can be sent while the rest is being made. */

static struct dsp_update read_update(const Dsp__Update *command)
{
    return (struct dsp_update){
        .scale = command->scale,
        .spans = command->spans.len ? dsp_duplicate(command->spans.data, command->spans.len) : NULL,
        .span_count = command->spans.len / sizeof(struct dsp_span),
        .average_gain = command->average_gain,
    };
}

/* Lamb's first pass. */

struct lamb_pass {
    struct dsp_op op;
    struct dsp_update update;
    struct dsp_norms *norms; /* NULL if the pass has been made before. */
};

static enum dsp_status take_lamb_norms(struct dsp_op *op, struct dsp_store *store,
                                       DSP_UNUSED struct dsp_error *err)
{
    struct lamb_pass *pass = (struct lamb_pass *)op;
    dsp_store_update(store, pass->update, pass->norms);
    return DSP_OK;
}

static void on_lamb_norms(struct dsp_op *op)
{
    struct lamb_pass *pass = (struct lamb_pass *)op;
    struct dsp_shard_core *c = op->core;
    if (pass->norms) {
        free(c->lamb.norms);
        c->lamb.norms = pass->norms;
        c->lamb.count = pass->update.span_count;
    }
    Dsp__Norms norms = {DSP_MESSAGE(norms), .n_squares = 2 * c->lamb.count,
                        .squares = (double *)c->lamb.norms};
    dsp_shard_notify(c, DSP_NOTICE(LAMB_NORMS, lamb_norms, &norms), op->packet.stamp);
    free((void *)pass->update.spans);
    dsp_op_free(op);
}

static void make_lamb_pass(struct dsp_shard_core *c, const Dsp__Update *command, struct dsp_stamp stamp)
{
    struct lamb_pass *pass = dsp_op_new(c, NULL, sizeof *pass);
    pass->op.packet.stamp = stamp;
    if (stamp.step > c->version && stamp.step != c->lamb.step) {
        pass->update = read_update(command);
        pass->norms = dsp_alloc(pass->update.span_count, sizeof *pass->norms);
        c->lamb.step = stamp.step;
    }
    dsp_op_run(&pass->op, pass->norms ? take_lamb_norms : NULL, on_lamb_norms);
}

/* The update itself. It is made in parts, none of which spans two stripes, and the last part frees it. */

struct pass {
    struct dsp_update update;
    size_t next_span;              /* Only the work queue touches it. */
    struct dsp_peer *recipients[]; /* There are `update.copy_count`. */
};

struct part {
    struct dsp_op op;
    struct pass *pass;
    bool is_last;
};

/* Returns the spans of the next part, cut to fit it. Release them with free(). */
static struct dsp_span *take_spans(struct pass *pass, struct dsp_stretch at, size_t *count)
{
    const struct dsp_span *rest = pass->update.spans + pass->next_span;
    size_t end = at.in_slice + at.count;
    for (*count = 0; pass->next_span + *count < pass->update.span_count && rest[*count].offset < end;)
        ++*count;
    struct dsp_span *spans = dsp_alloc(*count, sizeof *spans);
    for (size_t i = 0; i < *count; i++) {
        size_t first = DSP_MAX(rest[i].offset, at.in_slice), last = rest[i].offset + rest[i].count;
        spans[i] = (struct dsp_span){first, DSP_MIN(last, end) - first, rest[i].rule};
        pass->next_span += last <= end;
    }
    return spans;
}

static enum dsp_status update_part(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct pass *pass = ((struct part *)op)->pass;
    struct dsp_update update = pass->update;
    DSP_AUTOFREE struct dsp_span *spans = take_spans(pass, op->at, &update.span_count);
    DSP_AUTOFREE float **copies = dsp_alloc(update.copy_count, sizeof *copies);
    for (size_t i = 0; i < update.copy_count; i++)
        copies[i] = pass->recipients[i]->memory.params + (op->at.in_vector - op->at.in_slice);
    update.spans = spans;
    update.copies = copies;
    if (dsp_dtype_is_quantized(op->packet.type))
        return dsp_delta_update(store, update, op->packet.type, op->packet.chunk, op->at, err);
    dsp_store_update(store, update, NULL);
    return DSP_OK;
}

static void on_part_done(struct dsp_op *op)
{
    struct pass *pass = ((struct part *)op)->pass;
    if (((struct part *)op)->is_last) {
        for (size_t i = 0; i < pass->update.copy_count; i++) {
            dsp_pull_on_written(pass->recipients[i]);
            dsp_peer_unref(pass->recipients[i]);
        }
        free((void *)pass->update.spans);
        free(pass);
    }
    dsp_op_free(op);
}

/* A delta is made a chunk at a time. */
static void defer_parts(struct dsp_shard_core *c, struct pass *pass, size_t length)
{
    for (size_t done = 0, number = 0; done < c->slice.count; number++) {
        struct part *part = dsp_op_new(c, NULL, sizeof *part);
        part->op.at = dsp_slice_stretch(&c->slice, done);
        part->op.at.count = DSP_MIN(part->op.at.count, length);
        if (dsp_dtype_is_quantized(c->broadcast_type))
            part->op.at = dsp_slice_chunk(&c->slice, c->broadcast_type, number);
        part->op.packet = (struct dsp_packet){.chunk = (uint32_t)number, .type = c->broadcast_type};
        part->pass = pass;
        done += part->op.at.count;
        part->is_last = done == c->slice.count;
        dsp_op_defer(&part->op, update_part, on_part_done);
    }
}

/* The notice is an op of its own, so that workers do not wait for a reproducible job's digest. */

struct notice {
    struct dsp_op op;
    struct dsp_slice slice;
    Dsp__Updated updated;
};

static enum dsp_status take_digest(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct notice *notice = (struct notice *)op;
    return dsp_store_digest(store, &notice->slice, &notice->updated.digest, err);
}

static void notify_updated(struct dsp_op *op)
{
    dsp_shard_notify(op->core, DSP_NOTICE(UPDATED, updated, &((struct notice *)op)->updated),
                     op->packet.stamp);
    dsp_op_free(op);
}

static void queue_notice(struct dsp_shard_core *c, struct dsp_stamp stamp, bool is_deferred)
{
    struct notice *notice = dsp_op_new(c, NULL, sizeof *notice);
    dsp__updated__init(&notice->updated);
    notice->slice = c->slice;
    notice->op.packet.stamp = stamp;
    notice->op.at.in_slice = c->slice.count;
    bool has_digest = c->shape.norm_block && !c->is_replica;
    (is_deferred ? dsp_op_defer : dsp_op_run)(&notice->op, has_digest ? take_digest : NULL, notify_updated);
}

static void make_next_version(struct dsp_shard_core *c, const struct dsp_peers *peers,
                              struct dsp_update update, struct dsp_stamp stamp)
{
    struct pass *pass = dsp_alloc(1, sizeof *pass + peers->count * sizeof(struct dsp_peer *));
    pass->update = update;
    bool has_delta = dsp_dtype_is_quantized(c->broadcast_type);
    pass->update.copy_type = has_delta ? DSP_F32 : c->broadcast_type;
    c->delta_base = has_delta ? c->version : DSP_NO_VERSION;
    c->version = stamp.step;
    bool sends = false;
    DSP_EACH_PEER(p, peers) {
        if (!has_delta && dsp_pull_take_for_update(p))
            pass->recipients[pass->update.copy_count++] = dsp_peer_ref(p);
        sends |= p->pull.waiting && !p->memory.params;
    }
    defer_parts(c, pass,
                sends ? dsp_round_up(dsp_ceil_div(c->slice.count, PARTS), DSP_CHUNK_ELEMENTS) : SIZE_MAX);
    DSP_EACH_PEER(p, peers)
        dsp_pull_serve(p);
    queue_notice(c, stamp, sends);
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
    bool follows = stamp.step == c->version || stamp.step == c->version + command->steps;
    if (!follows || c->slice.count == 0 || !spans_fit(command->spans, c->shape))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "an update does not fit the shard");
    if (only_norms)
        make_lamb_pass(c, command, stamp);
    else if (stamp.step > c->version)
        make_next_version(c, peers, read_update(command), stamp);
    else
        queue_notice(c, stamp, false);
    return DSP_OK;
}
