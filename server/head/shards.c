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

enum dsp_status dsp_shards_open(struct dsp_shards *s, size_t count, struct dsp_shard_setup setup,
                                struct dsp_error *err)
{
    setup.notice = on_own_notice;
    setup.failed = on_own_failure;
    setup.owner = s->events;
    DSP_TRY(dsp_shard_open(&setup, &s->own, err));
    s->count = s->daemon_count = count;
    s->present = 1;
    s->slots = dsp_alloc(DSP_MAX_DAEMONS, sizeof *s->slots);
    for (size_t shard = 0; shard < count; shard++)
        s->slots[shard].since_s = dsp_now_s();
    s->slots[0].join = dsp_shard_describe(s->own);
    return DSP_OK;
}

void dsp_shards_close(struct dsp_shards *s)
{
    if (!s->own)
        return;
    dsp_shard_close(s->own);
    dsp_shards_remove(s, &s->slots[0]);
    DSP_ASSERT(s->present == 0);
    free(s->slots);
}

struct dsp_daemon_name dsp_shard_slot_name(const struct dsp_shard_slot *slot)
{
    struct dsp_daemon_name name;
    snprintf(name.text, sizeof name.text, "%s %u", slot->join->only_relays ? "relay" : "shard",
             slot->join->shard);
    return name;
}

static void send_model(struct dsp_shards *s, size_t daemon, uint64_t step)
{
    Dsp__Init init = s->model;
    init.shard = (uint32_t)daemon;
    s->slots[daemon].slice =
        dsp_slice_of((struct dsp_slice){init.total, init.stripe, .shard_count = s->used}, daemon);
    dsp_shards_send(s, daemon, DSP_COMMAND(INIT, init, &init), (struct dsp_stamp){.step = step});
}

void dsp_shards_add(struct dsp_shards *s, struct dsp_conn *conn, const Dsp__ShardJoin *join)
{
    conn->slot = &s->slots[join->shard];
    DSP_ASSERT(!conn->slot->join && join->only_relays == dsp_shards_only_relays(s, conn->slot));
    *conn->slot = (struct dsp_shard_slot){dsp_message_copy(join), .conn = conn};
    s->daemon_count = DSP_MAX(s->daemon_count, join->shard + 1);
    s->present += !join->only_relays;
    if (join->only_relays && s->incarnation)
        send_model(s, join->shard, 0);
}

void dsp_shards_remove(struct dsp_shards *s, struct dsp_shard_slot *slot)
{
    s->draining -= slot->draining;
    dsp_message_free(slot->join);
    dsp_message_free(slot->answer);
    *slot = (struct dsp_shard_slot){.since_s = dsp_now_s()};
    if (!dsp_shards_only_relays(s, slot)) {
        s->present--;
        dsp_shards_lose_model(s);
    }
}

void dsp_shards_lose_model(struct dsp_shards *s)
{
    s->incarnation = 0;
    s->answers_due = 0;
    for (size_t shard = 0; shard < s->count; shard++)
        s->slots[shard].awaited = false;
}

bool dsp_shards_are_near(const struct dsp_shards *s, const char *machine)
{
    bool near = s->present < s->count;
    for (size_t shard = 0; shard < s->count && !near; shard++)
        near = strcmp(s->slots[shard].join->machine, machine) == 0;
    return near && machine[0] && s->slots[0].join->machine[0];
}

Dsp__Region *dsp_shards_region(const struct dsp_shards *s, const Dsp__Join *join)
{
    return s->slots[0].join->machine[0] ? join->region : NULL;
}

Dsp__Route dsp_shards_route(const struct dsp_shards *s, size_t daemon, Dsp__DataPath path)
{
    return (Dsp__Route){DSP_MESSAGE(route), s->slots[daemon].join->ucx_address, path, (uint32_t)daemon};
}

/* Commands. */

void dsp_shards_send(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp)
{
    stamp.incarnation = stamp.incarnation ? stamp.incarnation : s->incarnation;
    if (shard == 0) {
        enum dsp_status status = dsp_shard_execute(s->own, command, stamp, &(struct dsp_error){0});
        DSP_ASSERT(status == DSP_OK);
    } else if (s->slots[shard].conn) {
        dsp_conn_send(s->slots[shard].conn, DSP_FRAME(COMMAND, command, (Dsp__Command *)command), &stamp);
    }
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

void dsp_shards_init_model(struct dsp_shards *s, Dsp__Init init, uint64_t step)
{
    DSP_ASSERT(s->present == s->count);
    s->incarnation = dsp_secret_number();
    s->model = init;
    s->used = init.shard_count;
    for (size_t daemon = 0; daemon < s->daemon_count; daemon++)
        send_model(s, daemon, step);
}

/* Questions and answers. */

void dsp_shards_ask(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp,
                    size_t norm_count)
{
    s->awaited = command->what_case == DSP__COMMAND__WHAT_REDUCE   ? DSP__NOTICE__WHAT_REDUCED
                 : command->what_case == DSP__COMMAND__WHAT_UPDATE ? DSP__NOTICE__WHAT_UPDATED
                                                                   : DSP__NOTICE__WHAT_LAMB_NORMS;
    s->stamp = stamp;
    s->answers_due += !s->slots[shard].awaited;
    s->slots[shard].awaited = true;
    s->slots[shard].since_s = dsp_now_s();
    s->slots[shard].norm_count = norm_count;
    dsp_shards_send(s, shard, command, stamp);
}

/* Answers are kept until all are in, so that they are added up in the shards' order and not in that of their
 * arrival. */
enum dsp_status dsp_shards_take_answer(struct dsp_shards *s, size_t shard, const Dsp__Notice *notice,
                                       struct dsp_stamp stamp, bool *complete, struct dsp_error *err)
{
    struct dsp_shard_slot *slot = &s->slots[shard];
    Dsp__Notice__WhatCase what = notice->what_case;
    if (!slot->awaited || what != s->awaited || stamp.step != s->stamp.step ||
        stamp.attempt != s->stamp.attempt)
        return DSP_OK;
    if (what != DSP__NOTICE__WHAT_UPDATED &&
        (what == DSP__NOTICE__WHAT_REDUCED ? notice->reduced : notice->lamb_norms)->n_squares !=
            slot->norm_count)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its norms do not fit its slice");
    dsp_message_free(slot->answer);
    slot->answer = dsp_message_copy(notice);
    slot->awaited = false;
    *complete = --s->answers_due == 0;
    return DSP_OK;
}
