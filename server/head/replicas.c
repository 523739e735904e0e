#include "server/head/replicas.h"

#include <math.h>

#include "common/fsm.h"
#include "common/log.h"
#include "proto/key.h"

#define FILL_CHUNKS 4      /* In one fetch, which is the most that a commit waits for. */
#define SHARE_OF_TIME 0.01 /* For checks. */
#define LONGEST_CHECK_PAUSE_S 10
#define ROUNDING 1e-4
#define MOST_TIMEOUTS 64 /* The longest pause after a failure. */

#define TO(state) DSP_TO(DSP_REPLICA_##state)
static const struct dsp_fsm_state contents[] = {
    [DSP_REPLICA_NONE] = {"none", TO(EMPTY) | TO(IN_SYNC)},
    [DSP_REPLICA_EMPTY] = {"empty", TO(FILLING) | TO(DROPPED)},
    [DSP_REPLICA_FILLING] = {"filling", TO(IN_SYNC) | TO(DROPPED)},
    [DSP_REPLICA_IN_SYNC] = {"in sync", TO(DROPPED)},
    [DSP_REPLICA_DROPPED] = {"dropped", TO(NONE)},
};

static size_t shard_of(const struct dsp_shards *s, const struct dsp_replica *r)
{
    return (size_t)(r - s->replicas);
}

/* With the update on the workers, a replica has nothing to fetch, and needs no link. */
static size_t count_chunks(const struct dsp_shards *s, const struct dsp_replica *r)
{
    return s->model.update_on_workers ? 0 : dsp_slice_chunks(&s->primaries[shard_of(s, r)].slice, DSP_F32);
}

static void move(struct dsp_shards *s, struct dsp_replica *r, enum dsp_replica_content content)
{
    DSP_FSM_MOVE(contents, r->content, content);
    s->has_changed = true;
}

static void move_link(struct dsp_replica *r, enum dsp_link_state state)
{
    r->link = state;
    r->since_s = dsp_now_s();
}

/* The link. The replica makes a transport, its primary admits that, and it then proves the way there. */

static void open_link(struct dsp_shards *s, struct dsp_replica *r)
{
    r->credential = dsp_credential_make(dsp_secret_number(), DSP_REPLICA_NUMBER);
    move_link(r, DSP_LINK_OPENING);
    dsp_shards_send_copy(s, r->copy, DSP_EMPTY_COMMAND(OPEN_LINK, open_link),
                         (struct dsp_stamp){.credential = r->credential});
}

static void close_link(struct dsp_shards *s, struct dsp_replica *r)
{
    if (r->link > DSP_LINK_OPENING)
        dsp_shards_send(s, shard_of(s, r), DSP_EMPTY_COMMAND(REVOKE, revoke),
                        (struct dsp_stamp){.credential = r->credential});
    if (r->link == DSP_LINK_FETCHING_SUM)
        r->sum = (struct dsp_stamp){0};
    r->credential = 0;
    move_link(r, DSP_LINK_DOWN);
}

/* Most links break because the primary has died, so the replica must be kept. It gets a new link, at once if
 * this one had worked and otherwise at the next tick. */
static void on_link_failed(struct dsp_shards *s, struct dsp_replica *r, const Dsp__Reason *why)
{
    bool had_worked = r->link >= DSP_LINK_IDLE && r->link_error.code == DSP_OK;
    dsp_error_set(&r->link_error, DSP_ERR_LOST, "%s", why->text);
    close_link(s, r);
    if (had_worked)
        open_link(s, r);
}

/* Coming and going. */

static void begin(struct dsp_shards *s, struct dsp_replica *r, struct dsp_copy copy)
{
    *r = (struct dsp_replica){copy, r->content, .piece_version = DSP_NO_VERSION, .pause_s = r->pause_s,
                              .failed_daemon = r->failed_daemon};
    dsp_shards_init_copy(s, shard_of(s, r), &r->copy, 0);
    if (count_chunks(s, r) > 0)
        open_link(s, r);
}

void dsp_replica_place(struct dsp_shards *s, struct dsp_replica *r, uint32_t daemon)
{
    move(s, r, DSP_REPLICA_EMPTY);
    begin(s, r, (struct dsp_copy){daemon, .number = (uint32_t)shard_of(s, r) + 1});
    if (count_chunks(s, r) == 0)
        move(s, r, DSP_REPLICA_FILLING);
}

void dsp_replica_keep(struct dsp_shards *s, struct dsp_replica *r, struct dsp_copy copy)
{
    move(s, r, DSP_REPLICA_IN_SYNC);
    begin(s, r, copy);
    r->filled = count_chunks(s, r);
}

bool dsp_replica_is_filled(const struct dsp_shards *s, const struct dsp_replica *r)
{
    return r->content == DSP_REPLICA_FILLING && r->filled == count_chunks(s, r);
}

void dsp_replica_on_in_sync(struct dsp_shards *s, struct dsp_replica *r)
{
    move(s, r, DSP_REPLICA_IN_SYNC);
}

void dsp_replica_drop(struct dsp_shards *s, struct dsp_replica *r)
{
    close_link(s, r);
    move(s, r, DSP_REPLICA_DROPPED);
    r->is_updating = false;
}

void dsp_replica_forget(struct dsp_shards *s, struct dsp_replica *r)
{
    if (s->slots[r->copy.daemon].incarnation == s->incarnation) /* Or else it is not the same process. */
        dsp_shards_empty_copy(s, r->copy);
    move(s, r, DSP_REPLICA_NONE);
}

/* A replica that keeps failing is tried less and less often, and on another daemon if there is one. */
static void give_up(struct dsp_shards *s, struct dsp_replica *r, const char *why, double timeout_s)
{
    dsp_warn("the replica of shard %zu on daemon %u is given up for now: %s", shard_of(s, r), r->copy.daemon,
             why);
    r->retry_s = dsp_now_s() + r->pause_s;
    r->pause_s = fmin(fmax(2 * r->pause_s, timeout_s), MOST_TIMEOUTS * timeout_s);
    r->failed_daemon = r->copy.daemon;
    dsp_replica_drop(s, r);
}

void dsp_replica_on_tick(struct dsp_shards *s, struct dsp_replica *r, double counted_s, double timeout_s)
{
    if (r->content == DSP_REPLICA_NONE || r->content == DSP_REPLICA_DROPPED || count_chunks(s, r) == 0)
        return;
    r->stalled_s = r->link == DSP_LINK_IDLE ? 0 : r->stalled_s + counted_s;
    if (r->stalled_s > timeout_s)
        give_up(s, r,
                DSP_ERROR(DSP_ERR_TIMEOUT,
                          "nothing has come from its primary within dsparam.worker_timeout_s%s%s",
                          r->link_error.code ? ": " : "", r->link_error.code ? r->link_error.text : "")
                    ->text,
                timeout_s);
    else if (r->link == DSP_LINK_DOWN)
        open_link(s, r);
}

/* Fetching. */

static void fetch(struct dsp_shards *s, struct dsp_replica *r, enum dsp_link_state what, size_t first_chunk,
                  size_t chunk_count, uint64_t version)
{
    Dsp__Fetch command = {DSP_MESSAGE(fetch), what == DSP_LINK_FETCHING_SUM, (uint32_t)first_chunk,
                          (uint32_t)chunk_count, what == DSP_LINK_CHECKING};
    r->piece_version = command.sum ? r->piece_version : version;
    move_link(r, what);
    dsp_shards_send_copy(s, r->copy, DSP_COMMAND(FETCH, fetch, &command),
                         (struct dsp_stamp){.step = version, .credential = r->credential});
}

static bool has_asked_for_sum(const struct dsp_replica *r, const struct dsp_ledger *l)
{
    return r->sum.step == l->committed + 1 && r->sum.attempt == l->attempt;
}

/* Filling gives way to a step that is ready, but gets at least one turn in each, however short they are. */
static void fetch_what_is_due(struct dsp_shards *s, struct dsp_replica *r, const struct dsp_ledger *l,
                              bool hurries)
{
    size_t chunks = count_chunks(s, r);
    bool has_had_turn = r->piece_version == l->committed;
    if (r->filled < chunks && (!has_had_turn || hurries || l->phase < DSP_PHASE_REDUCING)) {
        fetch(s, r, DSP_LINK_FILLING, r->filled, DSP_MIN(chunks - r->filled, FILL_CHUNKS), l->committed);
    } else if (l->phase > DSP_PHASE_REDUCING && !has_asked_for_sum(r, l)) {
        r->sum = (struct dsp_stamp){.step = l->committed + 1, .attempt = l->attempt};
        fetch(s, r, DSP_LINK_FETCHING_SUM, 0, chunks, l->committed);
    } else if (!has_had_turn && r->filled == chunks && dsp_now_s() >= r->check_s) {
        fetch(s, r, DSP_LINK_CHECKING, r->checked++ % chunks, 1, l->committed);
    }
}

bool dsp_replica_advance(struct dsp_shards *s, struct dsp_replica *r, const struct dsp_ledger *l,
                         bool may_begin, bool hurries)
{
    if (count_chunks(s, r) == 0)
        return false;
    bool is_free = r->link == DSP_LINK_IDLE && !r->is_updating && !l->applying;
    if (r->content == DSP_REPLICA_EMPTY && is_free && may_begin)
        move(s, r, DSP_REPLICA_FILLING);
    if (!dsp_replica_follows(r))
        return false;
    if (is_free)
        fetch_what_is_due(s, r, l, hurries);
    return r->link > DSP_LINK_IDLE || !has_asked_for_sum(r, l);
}

/* The chunk that was compared is the primary's again. The rest has probably drifted as far. */
static void on_checked(struct dsp_shards *s, struct dsp_replica *r, double drift, double took_s,
                       double timeout_s)
{
    size_t shard = shard_of(s, r);
    r->check_s = dsp_now_s() + fmin(took_s / SHARE_OF_TIME, LONGEST_CHECK_PAUSE_S);
    if (drift > ROUNDING)
        give_up(
            s, r,
            DSP_ERROR(DSP_ERR_DEVICE,
                      "it has drifted from its primary on daemon %u, by %.2g of the largest value; one of "
                      "their devices may be faulty",
                      s->primaries[shard].copy.daemon, drift)
                ->text,
            timeout_s);
    else if (drift > 0 && r->drift == 0 && s->model.norm_block)
        dsp_warn(
            "the replica of shard %zu rounds unlike its primary, so the job would not stay reproducible if "
            "it took over; give daemons %u and %u the same kind of device",
            shard, s->primaries[shard].copy.daemon, r->copy.daemon);
    else if (drift > 0 && r->drift == 0)
        dsp_log("the replica of shard %zu rounds unlike its primary, which is copied over it bit by bit",
                shard);
    r->drift = fmax(r->drift, drift);
}

static void on_fetched(struct dsp_shards *s, struct dsp_replica *r, const Dsp__Fetched *fetched,
                       double timeout_s)
{
    enum dsp_link_state what = r->link;
    double took_s = dsp_now_s() - r->since_s;
    r->stalled_s = 0;
    r->link_error.code = DSP_OK;
    move_link(r, DSP_LINK_IDLE);
    if (what == DSP_LINK_FILLING)
        r->filled = DSP_MIN(r->filled + FILL_CHUNKS, count_chunks(s, r));
    else if (what == DSP_LINK_CHECKING)
        on_checked(s, r, fetched->drift, took_s, timeout_s);
}

/* Notices. */

static void on_link_notice(struct dsp_shards *s, struct dsp_replica *r, const Dsp__Notice *notice,
                           struct dsp_stamp stamp, double timeout_s)
{
    Dsp__Notice__WhatCase what = notice->what_case;
    if (what == DSP__NOTICE__WHAT_LINK_OPENED && r->link == DSP_LINK_OPENING) {
        Dsp__Admit admit = {DSP_MESSAGE(admit), .ucx_address = notice->link_opened->ucx_address};
        move_link(r, DSP_LINK_ADMITTING);
        dsp_shards_send(s, shard_of(s, r), DSP_COMMAND(ADMIT, admit, &admit), stamp);
    } else if (what == DSP__NOTICE__WHAT_ADMITTED && r->link == DSP_LINK_ADMITTING) {
        Dsp__Route route = dsp_shards_route(s, shard_of(s, r), DSP__DATA_PATH__MESSAGES);
        move_link(r, DSP_LINK_PROVING);
        dsp_shards_send_copy(s, r->copy, DSP_COMMAND(CONNECT_LINK, connect_link, &route), stamp);
    } else if (what == DSP__NOTICE__WHAT_LINK_READY && r->link == DSP_LINK_PROVING) {
        move_link(r, DSP_LINK_IDLE);
    } else if (what == DSP__NOTICE__WHAT_FETCHED && r->link > DSP_LINK_IDLE) {
        on_fetched(s, r, notice->fetched, timeout_s);
    } else if (what == DSP__NOTICE__WHAT_LOST || what == DSP__NOTICE__WHAT_LINK_DOWN) {
        on_link_failed(s, r, what == DSP__NOTICE__WHAT_LOST ? notice->lost : notice->link_down);
    }
}

void dsp_replica_on_notice(struct dsp_shards *s, struct dsp_replica *r, const Dsp__Notice *notice,
                           struct dsp_stamp stamp, double timeout_s)
{
    if (r->content == DSP_REPLICA_NONE || r->content == DSP_REPLICA_DROPPED)
        return;
    if (stamp.credential && stamp.credential == r->credential)
        on_link_notice(s, r, notice, stamp, timeout_s);
    else if (!stamp.credential && notice->what_case == DSP__NOTICE__WHAT_UPDATED)
        r->is_updating = false;
    else if (!stamp.credential && notice->what_case == DSP__NOTICE__WHAT_LOST)
        give_up(s, r, notice->lost->text, timeout_s);
}
