#include "server/head/shards.h"

#include "common/bounds.h"

static void on_own_notice(void *events, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    dsp_events_deliver(events, (struct dsp_head_event){DSP_HEAD_NOTICE, .notice = notice, .stamp = stamp});
}

static void on_own_failure(void *events, const struct dsp_error *why)
{
    dsp_events_deliver(events, (struct dsp_head_event){DSP_HEAD_SHARD_FAILED, .error = why});
}

enum dsp_status dsp_shards_open(struct dsp_shards *s, size_t wanted, size_t replicas,
                                struct dsp_daemon_setup setup, struct dsp_error *err)
{
    setup.notice = on_own_notice;
    setup.failed = on_own_failure;
    setup.owner = s->events;
    DSP_TRY(dsp_daemon_open(&setup, &s->own, err));
    s->has_replicas = replicas > 1;
    s->wanted = wanted;
    s->expected = DSP_MAX(wanted, replicas);
    s->count = s->daemon_count = s->expected + (s->has_replicas ? DSP_EXTRA_DAEMONS : 0);
    s->present = 1;
    s->slots = dsp_alloc(DSP_MAX_DAEMONS, sizeof *s->slots);
    s->primaries = dsp_alloc(wanted, sizeof *s->primaries);
    s->replicas = dsp_alloc(wanted, sizeof *s->replicas);
    for (size_t daemon = 0; daemon < s->count; daemon++)
        s->slots[daemon].empty_s = dsp_now_s();
    s->slots[0].join = dsp_daemon_describe(s->own);
    return DSP_OK;
}

static void forget_copies(struct dsp_shards *s)
{
    for (size_t shard = 0; shard < s->wanted; shard++) {
        dsp_message_free(s->primaries[shard].admitted);
        dsp_message_free(s->primaries[shard].answer);
        s->primaries[shard] = (struct dsp_primary){0};
        s->replicas[shard] = (struct dsp_replica){.failed_daemon = DSP_NO_DAEMON};
    }
}

void dsp_shards_close(struct dsp_shards *s)
{
    if (!s->own)
        return;
    dsp_daemon_close(s->own);
    dsp_shards_remove(s, &s->slots[0]);
    DSP_ASSERT(s->present == 0);
    forget_copies(s);
    free(s->slots);
    free(s->primaries);
    free(s->replicas);
}

struct dsp_daemon_name dsp_shard_slot_name(const struct dsp_shard_slot *slot)
{
    struct dsp_daemon_name name;
    snprintf(name.text, sizeof name.text, "%s %u", slot->join->only_relays ? "relay" : "shard",
             slot->join->shard);
    return name;
}

void dsp_shards_add(struct dsp_shards *s, struct dsp_conn *conn, const Dsp__ShardJoin *join)
{
    conn->slot = &s->slots[join->shard];
    DSP_ASSERT(!conn->slot->join && join->only_relays == dsp_shards_only_relays(s, conn->slot));
    *conn->slot = (struct dsp_shard_slot){dsp_message_copy(join), .conn = conn};
    s->daemon_count = DSP_MAX(s->daemon_count, join->shard + 1);
    s->present += !dsp_shards_is_optional(s, conn->slot);
    s->has_changed = true;
    if (join->only_relays && s->incarnation)
        dsp_shards_drop_earlier(s, join->shard);
}

bool dsp_shards_need(const struct dsp_shards *s, size_t daemon)
{
    bool is_needed = daemon < s->expected && (!s->has_replicas || !s->incarnation);
    for (size_t shard = 0; shard < s->used; shard++)
        is_needed |= s->primaries[shard].copy.daemon == daemon;
    return is_needed;
}

void dsp_shards_remove(struct dsp_shards *s, struct dsp_shard_slot *slot)
{
    s->draining -= slot->draining;
    dsp_message_free(slot->join);
    dsp_message_free(slot->holdings);
    *slot = (struct dsp_shard_slot){.empty_s = dsp_now_s()};
    s->present -= !dsp_shards_is_optional(s, slot);
    s->does_without |= !dsp_shards_is_optional(s, slot);
    if (dsp_shards_need(s, (size_t)(slot - s->slots)))
        dsp_shards_lose_model(s);
}

void dsp_shards_lose_model(struct dsp_shards *s)
{
    s->incarnation = 0;
    s->answers_due = 0;
    s->does_without = false;
    for (size_t shard = 0; shard < s->used; shard++)
        s->primaries[shard].awaited = false;
}

size_t dsp_shards_served_by(const struct dsp_shards *s, size_t daemon, uint32_t number)
{
    size_t shard = number > 0 ? number - 1 : daemon;
    bool is_primary = shard < s->used && s->primaries[shard].copy.daemon == daemon &&
                      s->primaries[shard].copy.number == number;
    return is_primary ? shard : DSP_NOT_A_SHARD;
}

bool dsp_shards_are_near(const struct dsp_shards *s, const char *machine)
{
    if (!machine[0] || !s->slots[0].join->machine[0])
        return false;
    bool near = false;
    for (const struct dsp_shard_slot *slot = s->slots; slot < s->slots + s->count; slot++)
        near |= slot->join ? strcmp(slot->join->machine, machine) == 0 : !dsp_shards_is_optional(s, slot);
    return near;
}

Dsp__Region *dsp_shards_region(const struct dsp_shards *s, const Dsp__Join *join)
{
    return s->slots[0].join->machine[0] ? join->region : NULL;
}

Dsp__Route dsp_shards_route(const struct dsp_shards *s, size_t shard, Dsp__DataPath path)
{
    return (Dsp__Route){DSP_MESSAGE(route), s->primaries[shard].admitted->ucx_address, path, (uint32_t)shard};
}

Dsp__Route dsp_shards_relay_route(const struct dsp_shards *s, size_t daemon, Dsp__DataPath path)
{
    return (Dsp__Route){DSP_MESSAGE(route), s->slots[daemon].join->ucx_address, path, (uint32_t)daemon};
}

/* Commands. */

/* Only a replica's transport can fail to open, which is as bad as a failure of the head's device. */
void dsp_shards_send_copy(struct dsp_shards *s, struct dsp_copy to, const Dsp__Command *command,
                          struct dsp_stamp stamp)
{
    Dsp__Command addressed = *command;
    addressed.copy = to.number;
    stamp.incarnation = stamp.incarnation ? stamp.incarnation : s->incarnation;
    if (to.daemon == 0 && dsp_daemon_execute(s->own, &addressed, stamp, &s->own_error) != DSP_OK) {
        DSP_ASSERT(s->own_error.code != DSP_ERR_PROTOCOL);
        dsp_events_post(s->events, (struct dsp_head_event){DSP_HEAD_SHARD_FAILED, .error = &s->own_error});
    } else if (s->slots[to.daemon].conn) {
        dsp_conn_send(s->slots[to.daemon].conn, DSP_FRAME(COMMAND, command, &addressed), &stamp);
    }
}

void dsp_shards_send_daemon(struct dsp_shards *s, size_t daemon, const Dsp__Command *command,
                            struct dsp_stamp stamp)
{
    dsp_shards_send_copy(s, (struct dsp_copy){.daemon = (uint32_t)daemon}, command, stamp);
}

void dsp_shards_send(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp)
{
    dsp_shards_send_copy(s, s->primaries[shard].copy, command, stamp);
}

void dsp_shards_send_all(struct dsp_shards *s, const Dsp__Command *command, struct dsp_stamp stamp)
{
    for (size_t shard = 0; shard < s->used; shard++)
        dsp_shards_send(s, shard, command, stamp);
}

Dsp__Init dsp_shards_describe_model(const struct dsp_shards *s, const struct dsp_layout *layout,
                                    struct dsp_store_shape shape)
{
    return (Dsp__Init){DSP_MESSAGE(init),
                       .shard_count = (uint32_t)dsp_shards_to_use(s, layout),
                       .total = layout->count,
                       .stripe = dsp_layout_slice(layout, 0, dsp_shards_to_use(s, layout)).stripe,
                       .moments = shape.moments,
                       .averaged = shape.averaged,
                       .norm_block = layout->norm_block,
                       .update_on_workers = shape.sum_only};
}

void dsp_shards_begin_incarnation(struct dsp_shards *s, Dsp__Init model)
{
    forget_copies(s);
    s->incarnation = dsp_secret_number();
    s->model = model;
    s->used = model.shard_count;
    s->has_changed = true;
    for (size_t shard = 0; shard < s->used; shard++)
        s->primaries[shard].slice =
            dsp_slice_of((struct dsp_slice){model.total, model.stripe, .shard_count = s->used}, shard);
}

void dsp_shards_init_copy(struct dsp_shards *s, size_t shard, struct dsp_copy *copy, uint64_t step)
{
    Dsp__Init init = s->model;
    init.shard = (uint32_t)shard;
    init.keeps = copy->id != 0;
    init.id = copy->id = init.keeps ? copy->id : dsp_secret_number();
    init.is_replica = copy != &s->primaries[shard].copy;
    if (init.is_replica && init.update_on_workers) /* It only keeps the commit record. */
        init.total = init.stripe = init.shard_count = 1;
    dsp_shards_send_copy(s, *copy, DSP_COMMAND(INIT, init, &init), (struct dsp_stamp){.step = step});
}

void dsp_shards_empty_copy(struct dsp_shards *s, struct dsp_copy copy)
{
    dsp_shards_send_copy(s, copy, DSP_COMMAND(INIT, init, &s->model), (struct dsp_stamp){0});
}

void dsp_shards_drop_earlier(struct dsp_shards *s, size_t daemon)
{
    struct dsp_shard_slot *slot = &s->slots[daemon];
    if (!slot->join || slot->incarnation == s->incarnation)
        return;
    slot->incarnation = s->incarnation;
    Dsp__Init empty = s->model;
    empty.shard = (uint32_t)daemon;
    dsp_shards_send_daemon(s, daemon, DSP_COMMAND(DROP_EARLIER, drop_earlier, &empty), (struct dsp_stamp){0});
}

/* Questions and answers. */

void dsp_shards_ask(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp,
                    size_t norm_count)
{
    struct dsp_primary *p = &s->primaries[shard];
    s->awaited = command->what_case == DSP__COMMAND__WHAT_REDUCE   ? DSP__NOTICE__WHAT_REDUCED
                 : command->what_case == DSP__COMMAND__WHAT_UPDATE ? DSP__NOTICE__WHAT_UPDATED
                                                                   : DSP__NOTICE__WHAT_LAMB_NORMS;
    s->stamp = stamp;
    s->answers_due += !p->awaited;
    p->awaited = true;
    p->since_s = dsp_now_s();
    p->norm_count = norm_count;
    dsp_shards_send(s, shard, command, stamp);

    struct dsp_replica *r = &s->replicas[shard];
    if (s->awaited != DSP__NOTICE__WHAT_REDUCED && dsp_replica_follows(r) && !s->model.update_on_workers) {
        r->is_updating = true;
        dsp_shards_send_copy(s, r->copy, command, stamp);
    }
}

/* Answers are kept until all are in, so that they are added up in the shards' order and not in that of their
 * arrival. */
enum dsp_status dsp_shards_take_answer(struct dsp_shards *s, size_t shard, const Dsp__Notice *notice,
                                       struct dsp_stamp stamp, bool *complete, struct dsp_error *err)
{
    struct dsp_primary *p = &s->primaries[shard];
    Dsp__Notice__WhatCase what = notice->what_case;
    if (!p->awaited || what != s->awaited || stamp.step != s->stamp.step || stamp.attempt != s->stamp.attempt)
        return DSP_OK;
    if (what != DSP__NOTICE__WHAT_UPDATED &&
        (what == DSP__NOTICE__WHAT_REDUCED ? notice->reduced : notice->lamb_norms)->n_squares !=
            p->norm_count)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its norms do not fit its slice");
    dsp_message_free(p->answer);
    p->answer = dsp_message_copy(notice);
    p->awaited = false;
    *complete = --s->answers_due == 0;
    return DSP_OK;
}

void dsp_shards_take_address(struct dsp_shards *s, size_t shard, const Dsp__Admitted *notice)
{
    if (!s->primaries[shard].admitted)
        s->primaries[shard].admitted = dsp_message_copy(notice);
}

uint64_t dsp_shards_digest(const struct dsp_shards *s)
{
    uint64_t digest = 0;
    for (size_t shard = 0; shard < s->used; shard++)
        digest += s->primaries[shard].answer->updated->digest;
    return digest;
}
