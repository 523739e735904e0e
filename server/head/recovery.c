#include "server/head/recovery.h"

#include "common/fsm.h"
#include "common/log.h"
#include "proto/locator.h"
#include "server/exit.h"
#include "server/head/replicas.h"
#include "server/head/update.h"
#include "server/io/json.h"

#define GRACE_S (2 * DSP_LONGEST_RETRY_S)
#define TAKE_OVER_GRACE_S 3 /* By then, a head that is running has found its successor and exited. */

#define TO(state) DSP_TO(DSP_RECOVERY_##state)
#define AGAIN (TO(SURVEYING) | TO(IDLE))
static const struct dsp_fsm_state states[] = {
    [DSP_RECOVERY_IDLE] = {"idle", TO(SURVEYING)},
    [DSP_RECOVERY_SURVEYING] = {"surveying", TO(RECALLING) | TO(SECURING) | TO(IDLE)},
    [DSP_RECOVERY_RECALLING] = {"recalling", AGAIN},
    [DSP_RECOVERY_SECURING] = {"securing", TO(UPDATING) | AGAIN},
    [DSP_RECOVERY_UPDATING] = {"updating", TO(MENDING) | AGAIN},
    [DSP_RECOVERY_MENDING] = {"mending the logs", TO(MENDED)},
    [DSP_RECOVERY_MENDED] = {"mended", AGAIN},
};

static struct dsp_steps *steps_of(const struct dsp_recovery *r)
{
    return r->replication->steps;
}

static uint64_t step_of(const struct dsp_recovery *r)
{
    return r->contents.checkpoint.position.step;
}

static void forget_holdings(struct dsp_recovery *r)
{
    struct dsp_shards *s = steps_of(r)->shards;
    dsp_user_states_clear(&r->arriving);
    for (struct dsp_shard_slot *slot = s->slots; slot < s->slots + s->count; slot++) {
        dsp_message_free(slot->holdings);
        slot->holdings = NULL;
        slot->is_surveyed = false;
    }
}

static void survey_again(struct dsp_recovery *r)
{
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_SURVEYING);
    forget_holdings(r);
    r->serial++;
}

void dsp_recovery_begin(struct dsp_recovery *r)
{
    r->since_s = dsp_now_s();
    double grace_s = r->replication->in_sync.dir->has_taken_over ? TAKE_OVER_GRACE_S : GRACE_S;
    r->grace_until_s = steps_of(r)->record.id ? 0 : r->since_s + grace_s;
    r->missing_shard = 0;
    bool follows_crash = r->grace_until_s > 0 && !steps_of(r)->spec->setup->resume_is_checked;
    r->may_lack_steps = follows_crash || r->bootstrap->reached_step > r->bootstrap->checkpointer->saved_step;
    survey_again(r);
}

void dsp_recovery_end(struct dsp_recovery *r)
{
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_IDLE);
    forget_holdings(r);
    dsp_commit_contents_free(&r->contents);
}

/* 1. The survey. */

void dsp_recovery_on_holdings(struct dsp_recovery *r, size_t daemon, const Dsp__Holdings *holdings,
                              struct dsp_stamp stamp)
{
    struct dsp_shard_slot *slot = &steps_of(r)->shards->slots[daemon];
    if (slot->is_surveyed && !slot->holdings && stamp.attempt == r->serial)
        slot->holdings = dsp_message_copy(holdings);
}

/* A head that is started with another config or number of shards may need other vectors. */
static bool fits(const Dsp__Init *copy, const Dsp__Init *model)
{
    return model->update_on_workers ||
           (copy->shard_count == model->shard_count && copy->total == model->total &&
            copy->stripe == model->stripe && copy->moments == model->moments &&
            copy->averaged == model->averaged && copy->norm_block == model->norm_block);
}

/* That daemon's copy of the shard, if it can be believed; or NULL. */
static const Dsp__Holding *find_holding(const struct dsp_recovery *r, size_t daemon, size_t shard,
                                        const Dsp__Init *model)
{
    const Dsp__Holdings *all = steps_of(r)->shards->slots[daemon].holdings;
    for (size_t i = 0; all && i < all->n_copies; i++) {
        const Dsp__Holding *h = all->copies[i];
        if (h->init && h->init->shard == shard && fits(h->init, model) &&
            (!r->contents.decision || h->version == step_of(r) ||
             h->version + r->contents.decision->steps == step_of(r)) &&
            dsp_in_sync_has_copy(&r->replication->in_sync, shard, h->init->id))
            return h;
    }
    return NULL;
}

struct found {
    struct dsp_copy copy;
    const Dsp__Holding *holding; /* NULL if there is no such copy. */
};

/* The first is to be the primary. That is the copy on the shard's own daemon, or else the one that was. */
static void find_copies(const struct dsp_recovery *r, size_t shard, const Dsp__Init *model,
                        struct found out[DSP_MAX_REPLICAS])
{
    out[0] = out[1] = (struct found){0};
    for (uint32_t daemon = 0; daemon < steps_of(r)->shards->count; daemon++) {
        const Dsp__Holding *h = find_holding(r, daemon, shard, model);
        if (!h)
            continue;
        bool is_first =
            !out[0].holding || daemon == shard || (out[0].copy.daemon != shard && !h->init->is_replica);
        out[1] = is_first ? out[0] : out[1];
        out[!is_first] = (struct found){{daemon, h->copy, h->init->id}, h};
    }
}

bool dsp_recovery_awaits(const struct dsp_recovery *r, size_t daemon)
{
    const struct dsp_shards *s = steps_of(r)->shards;
    if (r->state == DSP_RECOVERY_RECALLING)
        return daemon == r->source.daemon;
    return r->state == DSP_RECOVERY_SURVEYING && daemon < s->count && !s->slots[daemon].holdings &&
           r->missing_shard != DSP_NOT_A_SHARD &&
           dsp_in_sync_has_daemon(&r->replication->in_sync, r->missing_shard, daemon);
}

/* Going on without a daemon that is about to answer would leave its shards with one copy for no reason. */
static bool may_hear_more(const struct dsp_recovery *r)
{
    const struct dsp_shards *s = steps_of(r)->shards;
    for (const struct dsp_shard_slot *slot = s->slots; slot < s->slots + s->count; slot++)
        if (!slot->holdings &&
            (slot->join ? !slot->silent : !dsp_shards_is_optional(s, slot) && dsp_now_s() < r->grace_until_s))
            return true;
    return false;
}

/* The head exits as if it had died, so that the daemons keep their copies for one that can use them. */
static void refuse_other_cut(const struct dsp_recovery *r, const Dsp__Init *model)
{
    const struct dsp_shards *s = steps_of(r)->shards;
    for (const struct dsp_shard_slot *slot = s->slots; slot < s->slots + s->count; slot++) {
        for (size_t i = 0; slot->holdings && i < slot->holdings->n_copies; i++) {
            const Dsp__Holding *h = slot->holdings->copies[i];
            if (h->init && !fits(h->init, model) && h->version > r->bootstrap->checkpointer->saved_step &&
                dsp_in_sync_has_copy(&r->replication->in_sync, h->init->shard, h->init->id))
                _Exit(dsp_daemon_exit_status(
                    DSP_ERR_INPUT,
                    DSP_ERROR(DSP_ERR_INPUT,
                              "the daemons have step %" PRIu64
                              ", which no checkpoint has, for --shards %u and the last head's "
                              "config; give those, or remove %s/" DSP_IN_SYNC_FILE
                              " to go back to the checkpoint",
                              h->version, h->init->shard_count, r->replication->in_sync.dir->path)));
        }
    }
}

/* A copy is lost only when another daemon has come in its place. The one before may yet be serving the last
 * head, which only taking a copy from it would stop at once. */
static enum dsp_recovery_outcome await_shard(struct dsp_recovery *r, size_t shard, const Dsp__Init *model)
{
    refuse_other_cut(r, model);
    r->missing_shard = shard;
    for (size_t daemon = 0; r->may_lack_steps && daemon < steps_of(r)->shards->count; daemon++)
        if (dsp_recovery_awaits(r, daemon))
            return DSP_RECOVERY_WAITS;
    bool may_have_rival = r->replication->in_sync.dir->has_taken_over && dsp_now_s() < r->grace_until_s;
    return may_have_rival || may_hear_more(r) ? DSP_RECOVERY_WAITS : DSP_RECOVERY_FAILED;
}

/* 2. The commit record, if the head is new. */

static enum dsp_recovery_outcome find_record(struct dsp_recovery *r, const Dsp__Init *model)
{
    struct found copies[DSP_MAX_REPLICAS];
    find_copies(r, 0, model, copies);
    const struct found *source = copies[1].holding && !copies[0].holding->record ? &copies[1] : &copies[0];
    if (!source->holding)
        return await_shard(r, 0, model);
    /* The job has made no step since it was loaded, or its workers have its state. */
    if (!source->holding->record || model->update_on_workers) {
        r->missing_shard = DSP_NOT_A_SHARD;
        return DSP_RECOVERY_FAILED;
    }
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_RECALLING);
    r->source = source->copy;
    dsp_shards_send_copy(steps_of(r)->shards, r->source, DSP_EMPTY_COMMAND(RECALL, recall),
                         (struct dsp_stamp){.attempt = r->serial});
    return DSP_RECOVERY_WAITS;
}

enum dsp_status dsp_recovery_on_item(struct dsp_recovery *r, const Dsp__UserState *piece,
                                     struct dsp_stamp stamp, struct dsp_error *err)
{
    bool is_wanted = r->state == DSP_RECOVERY_RECALLING && stamp.attempt == r->serial;
    return is_wanted ? dsp_user_states_receive(&r->arriving, piece, NULL, err) : DSP_OK;
}

void dsp_recovery_on_recalled(struct dsp_recovery *r, const Dsp__Hold *record, struct dsp_stamp stamp)
{
    if (r->state != DSP_RECOVERY_RECALLING || stamp.attempt != r->serial)
        return;
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_SURVEYING);
    steps_of(r)->record.id = record->id;
    dsp_user_states_move(&steps_of(r)->record.items, &r->arriving, NULL);
}

/* 3. A new incarnation, with the copies that there are. */

static void keep_copies(struct dsp_recovery *r, size_t shard, const Dsp__Init *model)
{
    struct dsp_shards *s = steps_of(r)->shards;
    struct found copies[DSP_MAX_REPLICAS];
    find_copies(r, shard, model, copies);
    DSP_ASSERT(copies[0].holding);
    s->primaries[shard].copy = copies[0].copy;
    dsp_shards_init_copy(s, shard, &s->primaries[shard].copy, 0);
    if (copies[0].holding->init->is_replica)
        dsp_log("daemon %u serves shard %zu from now on", copies[0].copy.daemon, shard);
    if (copies[1].holding)
        dsp_replica_keep(s, &s->replicas[shard], copies[1].copy);
    for (size_t i = 0; i < DSP_COUNT_OF(copies) && copies[i].holding; i++) {
        uint64_t record = copies[i].holding->record;
        r->has_laggard |= copies[i].holding->version < step_of(r);
        if (shard == 0)
            steps_of(r)->record.holders[i] = (struct dsp_record_holder){copies[i].copy.id, record, record};
    }
}

static enum dsp_recovery_outcome finish_survey(struct dsp_recovery *r)
{
    struct dsp_steps *steps = steps_of(r);
    Dsp__Init model = dsp_bootstrap_describe_model(steps);
    struct dsp_error err;
    if (!steps->record.id)
        return find_record(r, &model);
    if (!r->contents.decision && dsp_commit_record_read(&steps->record, &r->contents, &err) != DSP_OK) {
        dsp_warn("the daemons' copies cannot be used: %s", err.text);
        return DSP_RECOVERY_FAILED;
    }

    r->may_lack_steps |= step_of(r) > r->bootstrap->checkpointer->saved_step;
    enum dsp_recovery_outcome outcome = DSP_RECOVERY_MOVED;
    for (size_t shard = 0; shard < model.shard_count && outcome != DSP_RECOVERY_FAILED; shard++) {
        struct found copies[DSP_MAX_REPLICAS];
        find_copies(r, shard, &model, copies);
        outcome = copies[0].holding ? outcome : await_shard(r, shard, &model);
    }
    if (outcome != DSP_RECOVERY_MOVED)
        return outcome;
    r->missing_shard = DSP_NOT_A_SHARD;
    if (may_hear_more(r))
        return DSP_RECOVERY_WAITS;

    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_SECURING);
    r->has_laggard = false;
    dsp_shards_begin_incarnation(steps->shards, model);
    steps->shards->does_without = true;
    for (size_t shard = 0; shard < model.shard_count; shard++)
        keep_copies(r, shard, &model);
    for (size_t daemon = steps->shards->count; daemon < steps->shards->daemon_count; daemon++)
        dsp_shards_drop_earlier(steps->shards, daemon);
    return DSP_RECOVERY_MOVED;
}

static enum dsp_recovery_outcome advance_survey(struct dsp_recovery *r)
{
    struct dsp_shards *s = steps_of(r)->shards;
    for (size_t daemon = 0; daemon < s->count; daemon++) {
        if (s->slots[daemon].join && !s->slots[daemon].is_surveyed)
            dsp_shards_send_daemon(s, daemon, DSP_EMPTY_COMMAND(SURVEY, survey),
                                   (struct dsp_stamp){.attempt = r->serial});
        s->slots[daemon].is_surveyed = s->slots[daemon].join != NULL;
    }
    return finish_survey(r);
}

/* 4. The record's update. A copy that has made it only answers, which gives the digest of its parameters. */

static struct dsp_update_order order_of(const struct dsp_recovery *r)
{
    return (struct dsp_update_order){step_of(r), r->contents.decision->scale,
                                     r->contents.decision->average_gain, r->contents.decision->steps};
}

static void begin_update(struct dsp_recovery *r)
{
    struct dsp_spec *spec = steps_of(r)->spec;
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_UPDATING);
    r->bootstrap->reached_step =
        DSP_MAX(r->bootstrap->reached_step, step_of(r)); /* Status may show it now. */
    for (size_t i = 0; i < spec->layout.tensor_count; i++) {
        spec->tensors[i].rule = (struct dsp_rule){.kind = DSP_RULE_KEEP};
        if (r->has_laggard)
            memcpy(&spec->tensors[i].rule, r->contents.decision->rules.data + i * sizeof(struct dsp_rule),
                   sizeof(struct dsp_rule));
    }
    dsp_update_send(spec, steps_of(r)->shards, order_of(r));
}

/* 5. The logs, and the head itself. */

static void mend_logs(void *recovery)
{
    struct dsp_recovery *r = recovery;
    struct dsp_logs *logs = steps_of(r)->log.logs;
    const struct dsp_commit_contents *c = &r->contents;
    r->validated = dsp_logs_mend(logs, step_of(r), c->checkpoint.spec->data->n_sets, c->steps, c->scores);
    dsp_logs_sync(logs, &(struct dsp_error){0}); /* No later record would have that step's scores. */
}

static void on_mended(void *recovery)
{
    struct dsp_recovery *r = recovery;
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_MENDED);
    dsp_events_deliver(steps_of(r)->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static json_t *last_line(const struct dsp_recovery *r)
{
    return json_array_get(r->contents.steps, json_array_size(r->contents.steps) - 1);
}

void dsp_recovery_on_answered(struct dsp_recovery *r, Dsp__Notice__WhatCase what)
{
    struct dsp_steps *steps = steps_of(r);
    DSP_ASSERT(r->state == DSP_RECOVERY_UPDATING);
    if (what == DSP__NOTICE__WHAT_LAMB_NORMS) {
        dsp_update_on_lamb_norms(steps->spec, steps->shards, order_of(r));
        return;
    }
    dsp_step_log_add_digest(last_line(r), steps->shards);
    DSP_FSM_MOVE(states, r->state, DSP_RECOVERY_MENDING);
    dsp_work_queue_submit(steps->log.logs->disk, mend_logs, on_mended, r);
}

/* The main worker may have dealt with the step's record, but nothing that it has done since is held. */
static enum dsp_recovery_outcome restore_head(struct dsp_recovery *r)
{
    struct dsp_commit_record *record = &steps_of(r)->record;
    struct dsp_checkpoint *c = &r->contents.checkpoint;
    uint64_t step = step_of(r);
    dsp_commit_record_stage_step(record, step, dsp_json_line(last_line(r)));
    c->unacked = r->contents.decision->for_main ? json_copy(last_line(r)) : NULL;
    json_object_del(c->unacked, "sample_ids");
    struct dsp_error err;
    if (dsp_bootstrap_recover(r->bootstrap, c, r->validated, &err) != DSP_OK) {
        dsp_warn("the daemons' copies cannot be used: %s", err.text);
        return DSP_RECOVERY_FAILED;
    }
    dsp_log("going on after step %" PRIu64 ", from the daemons' copies", step);
    r->replication->hurries = false;
    return DSP_RECOVERY_DONE;
}

/* The whole. */

static bool has_lost_ground(const struct dsp_recovery *r)
{
    const struct dsp_shards *s = steps_of(r)->shards;
    const struct dsp_shard_slot *source = &s->slots[r->source.daemon];
    if (r->state == DSP_RECOVERY_RECALLING)
        return !source->holdings || source->silent;
    return r->state >= DSP_RECOVERY_SECURING && r->state != DSP_RECOVERY_MENDING && !s->incarnation;
}

enum dsp_recovery_outcome dsp_recovery_advance(struct dsp_recovery *r)
{
    if (has_lost_ground(r))
        survey_again(r);
    if (r->state == DSP_RECOVERY_SURVEYING)
        return advance_survey(r);
    if (r->state == DSP_RECOVERY_SECURING && dsp_replication_secure(r->replication))
        begin_update(r);
    return r->state == DSP_RECOVERY_MENDED ? restore_head(r) : DSP_RECOVERY_WAITS;
}
