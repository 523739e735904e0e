/* The shards, as the head sees them. Its own takes orders by a call, and the others over their connections;
 * nothing else in the head knows the difference. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "common/text.h"
#include "server/head/internal.h"

/* Orders. */

void dsp_crew_order(struct dsp_head *h, size_t shard, const Dsp__Command *order, struct dsp_stamp stamp)
{
    const struct dsp_member *m = h->crew.seats[shard].member;
    stamp.incarnation = h->incarnation;
    if (shard == 0) {
        enum dsp_status status = dsp_shard_obey(h->crew.own, order, stamp, &(struct dsp_error){0});
        DSP_ASSERT(status == DSP_OK);
    } else if (m) {
        dsp_channel_send(m->channel, DSP_FRAME(COMMAND, command, (Dsp__Command *)order), &stamp);
    }
}

void dsp_crew_order_all(struct dsp_head *h, const Dsp__Command *order, struct dsp_stamp stamp)
{
    for (size_t shard = 0; shard < h->crew.count; shard++)
        dsp_crew_order(h, shard, order, stamp);
}

void dsp_crew_await(struct dsp_crew *c, Dsp__Notice__WhatCase notice, struct dsp_stamp stamp)
{
    c->awaited = notice;
    c->stamp = stamp;
    c->due = c->count;
    for (size_t shard = 0; shard < c->count; shard++)
        c->seats[shard].awaited = notice != DSP__NOTICE__WHAT__NOT_SET;
}

/* Notices. */

static bool is_whole(const struct dsp_head *h, size_t shard, const Dsp__Notice *notice)
{
    struct dsp_store_shape shape = {h->crew.seats[shard].slice.count,
                                    .norm_block = h->foundation.layout.norm_block};
    if (notice->what_case == DSP__NOTICE__WHAT_REDUCED)
        return notice->reduced->n_squares == dsp_store_norm_count(shape);
    return notice->what_case != DSP__NOTICE__WHAT_LAMB_NORMS ||
           notice->lamb_norms->n_squares == 2 * dsp_update_span_count(h, shard);
}

/* Answers are kept until all are in, and so are added up in the shards' order. One that is not awaited is
 * about an attempt that has been voided. */
static enum dsp_status take_answer(struct dsp_head *h, size_t shard, const Dsp__Notice *notice,
                                   struct dsp_stamp stamp, struct dsp_error *err)
{
    struct dsp_crew *c = &h->crew;
    Dsp__Notice__WhatCase what = notice->what_case;
    if (!c->seats[shard].awaited || what != c->awaited || stamp.step != c->stamp.step ||
        stamp.attempt != c->stamp.attempt)
        return DSP_OK;
    if (!is_whole(h, shard, notice))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its norms do not fit its slice");
    dsp_message_free(c->seats[shard].answer);
    c->seats[shard].answer = dsp_message_copy(notice);

    c->seats[shard].awaited = false;
    if (--c->due > 0)
        return DSP_OK;
    if (what == DSP__NOTICE__WHAT_REDUCED)
        dsp_steps_on_measured(h);
    else if (what == DSP__NOTICE__WHAT_LAMB_NORMS)
        dsp_update_on_weighed(h);
    else
        dsp_steps_on_updated(h);
    return DSP_OK;
}

static void dismiss_worker(struct dsp_member *m, size_t shard, const Dsp__Reason *farewell)
{
    struct dsp_error why;
    dsp_error_set(&why, farewell->code == DSP_ERR_LOST ? DSP_ERR_LOST : DSP_ERR_PROTOCOL, "%s",
                  farewell->text);
    if (m->head->crew.count > 1)
        dsp_error_prefix(&why, "at shard %zu", shard);
    dsp_member_dismiss(m, &why);
}

/* If it has died or left, its own connection will say so, after the reports that show what it was running. */
static void on_cut_off(struct dsp_member *m, size_t shard, const Dsp__Reason *farewell)
{
    Dsp__Reason word = *farewell;
    word.text = dsp_format("shard %zu lost it: %s", shard, farewell->text);
    if (m->stage == DSP_STAGE_ADMITTING)
        dismiss_worker(m, shard, farewell);
    else
        dsp_member_send(m, DSP_FRAME(LINK_DOWN, link_down, &word), 0, 0);
    free(word.text);
}

static enum dsp_status take_notice(struct dsp_head *h, size_t shard, const Dsp__Notice *notice,
                                   struct dsp_stamp stamp, struct dsp_error *err)
{
    if (stamp.incarnation != h->incarnation)
        return DSP_OK;
    struct dsp_member *m = dsp_member_of_token(h, stamp.credential);
    Dsp__Notice__WhatCase what = notice->what_case;
    if (what == DSP__NOTICE__WHAT_ADMITTED && m && m->stage == DSP_STAGE_ADMITTING)
        dsp_admission_on_admitted(m, shard, notice->admitted);
    else if (what == DSP__NOTICE__WHAT_LOST && m)
        dismiss_worker(m, shard, notice->lost);
    else if (what == DSP__NOTICE__WHAT_LINK_DOWN && m)
        on_cut_off(m, shard, notice->link_down);
    else if (what == DSP__NOTICE__WHAT_PUSHED && m)
        dsp_steps_on_part(m, stamp);
    else if (what == DSP__NOTICE__WHAT_CHUNK)
        return dsp_haul_on_piece(h, shard, notice->chunk, err);
    else
        return take_answer(h, shard, notice, stamp, err);
    return DSP_OK;
}

/* The head's own shard. */

static void on_own_notice(void *head, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    enum dsp_status status = take_notice(head, 0, notice, stamp, &(struct dsp_error){0});
    DSP_ASSERT(status == DSP_OK);
}

static void on_own_failure(void *head, const struct dsp_error *why)
{
    struct dsp_head *h = head;
    h->crew.holds_model = false;
    dsp_head_stop(h, why);
    dsp_haul_abort(h, why->text);
}

enum dsp_status dsp_crew_open(struct dsp_head *h, struct dsp_error *err)
{
    struct dsp_crew *c = &h->crew;
    struct dsp_shard_setup setup = {
        &h->loop, h->setup.device, h->setup.listen, h->setup.machine, on_own_notice, on_own_failure, h};
    DSP_TRY(dsp_shard_open(&setup, &c->own, err));
    c->count = h->setup.shards;
    c->present = 1;
    c->seats = dsp_alloc(c->count, sizeof *c->seats);

    char host[DSP_NAME_SIZE] = "";
    gethostname(host, sizeof host - 1);
    Dsp__ShardJoin own = DSP__SHARD_JOIN__INIT;
    own.ucx_address = dsp_shard_address(c->own);
    own.machine = h->setup.machine.id;
    own.host = host;
    own.pid = (uint32_t)getpid();
    c->seats[0].enlistment = dsp_message_copy(&own);
    return DSP_OK;
}

void dsp_crew_close(struct dsp_crew *c)
{
    if (!c->own)
        return;
    dsp_shard_close(c->own);
    dsp_message_free(c->seats[0].enlistment);
    for (size_t shard = 0; shard < c->count; shard++)
        dsp_message_free(c->seats[shard].answer);
    free(c->seats);
}

bool dsp_crew_is_near(const struct dsp_head *h, const char *machine)
{
    bool near = h->crew.present < h->crew.count;
    for (size_t shard = 0; shard < h->crew.count && !near; shard++)
        near = strcmp(h->crew.seats[shard].enlistment->machine, machine) == 0;
    return near && machine[0] && h->setup.machine.id[0];
}

/* The others. */

static enum dsp_status enlist(struct dsp_member *m, const Dsp__ShardJoin *e, struct dsp_error *err)
{
    struct dsp_head *h = m->head;
    m->stage = DSP_STAGE_SHARD;
    m->pid = e->pid;
    snprintf(m->name, sizeof m->name, "shard %u", e->shard);
    dsp_text_escape(m->host, sizeof m->host, e->host);
    if (e->shard == 0 || e->shard >= h->crew.count)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no shard %u: it was started with --shards %zu",
                        e->shard, h->crew.count);

    struct dsp_seat *seat = &h->crew.seats[e->shard];
    if (seat->member && seat->enlistment->process == e->process)
        dsp_member_dismiss(seat->member, &(struct dsp_error){DSP_ERR_LOST, "it had lost its connection"});
    if (seat->member) /* Perhaps by one whose host has died, so it is worth another try. */
        return dsp_fail(err, DSP_ERR_LOST, "shard %u is taken, by pid %u on %s", e->shard, seat->member->pid,
                        seat->member->host);
    DSP_TRY(dsp_member_greet(m, e->ucx, false, err));
    if (h->state >= DSP_HEAD_SAVING) /* It stays only to be told how the job has ended. */
        return DSP_OK;

    *seat = (struct dsp_seat){.member = m, .enlistment = dsp_message_copy(e)};
    m->seat = seat;
    h->crew.present++;
    dsp_log("%s joined from %s (pid %u)", m->name, m->host, m->pid);
    dsp_admission_go_on(h);
    return DSP_OK;
}

bool dsp_crew_is_leaving(const struct dsp_crew *c)
{
    for (size_t shard = 0; shard < c->count; shard++)
        if (c->seats[shard].leaving)
            return true;
    return false;
}

void dsp_crew_let_go(struct dsp_head *h)
{
    bool trains = h->state == DSP_HEAD_LIVE && h->founded && h->ledger.state != DSP_LEDGER_WAITING;
    if (h->state >= DSP_HEAD_SAVING || (trains && (h->stopping || h->saving.step != h->ledger.committed)))
        return;
    for (size_t shard = 0; shard < h->crew.count; shard++)
        if (h->crew.seats[shard].leaving)
            dsp_member_dismiss(h->crew.seats[shard].member,
                               &(struct dsp_error){DSP_RELEASED, "it was interrupted"});
}

enum dsp_status dsp_crew_frame(struct dsp_member *m, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_head *h = m->head;
    Dsp__Frame__BodyCase kind = frame->body_case;
    if (kind == DSP__FRAME__BODY_SHARD_JOIN && m->stage == DSP_STAGE_TRUSTED)
        return enlist(m, frame->shard_join, err);
    if (kind != DSP__FRAME__BODY_NOTICE && kind != DSP__FRAME__BODY_DRAIN)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a frame of kind %d out of turn", kind);
    if (!m->seat)
        return DSP_OK;
    if (kind == DSP__FRAME__BODY_NOTICE)
        return take_notice(h, (size_t)(m->seat - h->crew.seats), frame->notice, dsp_frame_stamp(frame), err);

    m->seat->leaving = true;
    if (h->state == DSP_HEAD_LIVE && h->ledger.state == DSP_LEDGER_RUNNING)
        dsp_saving_request(h);
    dsp_crew_let_go(h);
    return DSP_OK;
}

void dsp_crew_on_lost(struct dsp_head *h, struct dsp_seat *seat)
{
    bool held_model = h->crew.holds_model;
    char why[48];
    snprintf(why, sizeof why, "shard %u was lost", seat->enlistment->shard);
    dsp_message_free(seat->enlistment);
    dsp_message_free(seat->answer);
    *seat = (struct dsp_seat){0};
    h->crew.present--;
    h->crew.holds_model = false;

    bool unsaved = h->state == DSP_HEAD_SAVING && (h->saving.wanted || h->saving.reading);
    if ((h->state == DSP_HEAD_LIVE && (held_model || h->founded)) || unsaved)
        dsp_rollback_begin(h);
    else if (h->state == DSP_HEAD_ENDED)
        dsp_head_see_off(h, DSP_STAGE_WORKING);
    dsp_haul_abort(h, why);
}
