#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/bounds.h"
#include "common/log.h"
#include "server/head/internal.h"

#define STRANGER_LIMIT 512
#define STRANGER_WARNINGS_PER_MINUTE 20

const struct dsp_error dsp_drained = {DSP_RELEASED, "it was drained"};

void dsp_member_send(struct dsp_member *m, const Dsp__Frame *frame, uint64_t step, uint32_t attempt)
{
    dsp_channel_send(m->channel, frame,
                     &(struct dsp_stamp){m->head->incarnation, step, attempt, m->credential});
}

void dsp_member_send_states(struct dsp_member *m)
{
    const struct dsp_user_states *all = &m->head->states;
    for (size_t i = 0; i < all->count; i++)
        if (!all->items[i]->own || strcmp(all->items[i]->owner, m->name) == 0)
            dsp_user_state_send(m->channel, all->items[i],
                                &(struct dsp_stamp){m->head->incarnation, .credential = m->credential});
}

struct dsp_member *dsp_member_named(const struct dsp_head *h, const char *name)
{
    struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->stage >= DSP_STAGE_ADMITTING && strcmp(m->name, name) == 0)
            return m;
    return NULL;
}

struct dsp_member *dsp_member_of_token(const struct dsp_head *h, uint64_t credential)
{
    size_t worker = dsp_credential_worker(credential);
    struct dsp_member *m = worker < DSP_MAX_WORKERS ? h->workers[worker] : NULL;
    return m && credential && m->credential == credential ? m : NULL;
}

struct dsp_member *dsp_member_at_least(const struct dsp_head *h, enum dsp_stage stage)
{
    struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->stage >= stage)
            return m;
    return NULL;
}

/* Strangers must not fill the disk. */
static void log_stranger(const struct dsp_member *m, const struct dsp_error *why)
{
    struct dsp_head *h = m->head;
    uint64_t minute = uv_now(&h->loop) / 60000;
    h->stranger_warnings = minute == h->stranger_minute ? h->stranger_warnings + 1 : 1;
    h->stranger_minute = minute;
    if (h->stranger_warnings <= STRANGER_WARNINGS_PER_MINUTE)
        dsp_warn("turned away %s: %s%s", m->address.text, why->text,
                 h->stranger_warnings == STRANGER_WARNINGS_PER_MINUTE ? "; no more of these this minute"
                                                                      : "");
}

static void log_parting(const struct dsp_member *m, const struct dsp_error *why)
{
    const struct dsp_head *h = m->head;
    bool sent_away = h->state != DSP_HEAD_LIVE && why->code == DSP_ERR_LOST && !m->seat;
    if (why->code == DSP_DONE || h->failure.code != DSP_OK || sent_away ||
        (m->stage == DSP_STAGE_TRUSTED && why->code == DSP_ERR_LOST))
        return;
    const char *kind = m->seat ? "" : "worker ";
    if ((m->seat || m->credential) && why->code == DSP_RELEASED)
        dsp_log("%s%s has left: %s", kind, m->name, why->text);
    else if (m->seat || m->credential)
        dsp_warn("lost %s%s: %s", kind, m->name, why->text);
    else if (m->stage >= DSP_STAGE_PREPARING)
        dsp_warn("a worker at %s did not join: %s", m->address.text, why->text);
    else
        log_stranger(m, why);
}

static void log_if_stranded(const struct dsp_head *h)
{
    const struct dsp_ledger *l = &h->ledger;
    uint32_t widest = 0;
    for (size_t w = 0; w < l->account_count; w++)
        widest = DSP_MAX(widest, l->accounts[w].caps.tokens);
    if (l->state == DSP_LEDGER_RUNNING && widest == 0)
        dsp_warn("no worker is left; the job goes on when one joins");
    else if (l->state == DSP_LEDGER_RUNNING && widest < DSP_MIN(h->foundation.longest, l->widest_cap))
        dsp_warn("no worker that is left takes more than %u; at a longer sample, the job will wait for one "
                 "that does",
                 widest);
}

/* Its channel is closed already. */
static void forget(void *member, const struct dsp_error *why)
{
    struct dsp_member *m = member;
    struct dsp_head *h = m->head;
    log_parting(m, why);
    TAILQ_REMOVE(&h->members, m, next);
    h->stranger_count -= m->stage == DSP_STAGE_STRANGER;
    if (m->stage >= DSP_STAGE_PREPARING)
        h->workers[m->worker] = NULL;
    if (m->credential)
        dsp_crew_order_all(h, DSP_ORDER(REVOKE, revoke, &(Dsp__Empty)DSP__EMPTY__INIT),
                           (struct dsp_stamp){.credential = m->credential});
    if (m == h->watch.main) {
        h->watch.main = NULL;
        h->watch.vacant = true;
    }

    if (m->seat) {
        dsp_crew_on_lost(h, m->seat);
    } else if (m == h->founder) {
        dsp_founding_on_founder_lost(h);
    } else if (m->stage == DSP_STAGE_WORKING && h->state != DSP_HEAD_ROLLING_BACK) {
        /* No sample silences the thread that sends the heartbeats. */
        bool blameless = why->code == DSP_RELEASED || why->code == DSP_ERR_TIMEOUT;
        enum dsp_event_kind parting = blameless ? DSP_EVENT_LEFT : DSP_EVENT_CRASHED;
        if (h->ledger.accounts[m->worker].live)
            dsp_head_tell(h, (struct dsp_event){parting, .worker = m->worker});
        log_if_stranded(h);
    }
    if (h->watch.vacant)
        dsp_watch_elect(h);
    if (m->credential) /* Its name is free. */
        dsp_admission_go_on(h);
    dsp_head_exit_if_alone(h);

    dsp_message_free(m->join);
    dsp_message_free(m->early_claim);
    dsp_user_states_clear(&m->states);
    dsp_user_states_clear(&m->urgent);
    free(m->in_place);
    free(m->remark);
    free(m);
}

void dsp_member_dismiss(struct dsp_member *m, const struct dsp_error *why)
{
    dsp_channel_close(m->channel, why);
    forget(m, why);
}

static void on_request(struct dsp_member *m, const Dsp__Json *request)
{
    Dsp__Json reply = DSP__JSON__INIT;
    dsp_request_fn *answer = m->stage >= DSP_STAGE_PREPARING ? dsp_head_answer_worker : dsp_head_answer;
    reply.text = answer(m->head, request->text, strlen(request->text), &m->held);
    if (reply.text)
        dsp_channel_send(m->channel, DSP_FRAME(REPLY, reply, &reply), NULL);
    else if (m->stage == DSP_STAGE_TRUSTED)
        dsp_channel_keep_alive(m->channel, DSP_CLIENT_SILENCE_S);
    free(reply.text);
}

enum dsp_status dsp_member_greet(struct dsp_member *m, const char *ucx, bool share, struct dsp_error *err)
{
    const struct dsp_head_setup *setup = &m->head->setup;
    if (m->head->state == DSP_HEAD_ENDED) {
        *err = dsp_head_farewell(m);
        return err->code;
    }
    if (strcmp(ucx, dsp_ucx_signature()) != 0)
        return dsp_fail(err, DSP_ERR_MISMATCH, "%s has %s, but the daemon has %s; UCX needs them equal",
                        m->name[0] ? m->name : "the worker", ucx, dsp_ucx_signature());

    Dsp__Job job = DSP__JOB__INIT;
    job.config = json_dumps(setup->source->values, JSON_COMPACT);
    job.places = json_dumps(setup->source->places, JSON_COMPACT);
    job.directory =
        (ProtobufCBinaryData){strlen(setup->source->directory), (uint8_t *)setup->source->directory};
    job.seed = (uint64_t)setup->config->seed;
    job.max_tokens = (uint32_t)setup->config->max_tokens;
    job.micro_batch = (uint32_t)setup->config->micro_batch;
    job.silence_s = setup->config->worker_timeout_s;
    job.reconnect_s = setup->config->reconnect_timeout_s;
    job.share = share;
    job.reproducible = setup->config->reproducible;
    job.stream_timeout_s = setup->config->stream_timeout_s;
    job.index = m->worker;
    job.step = m->head->progress.step;
    job.updates = m->head->founded ? m->head->ledger.updates
                  : setup->resume  ? setup->resume->position.updates
                                   : 0;
    dsp_channel_send(m->channel, DSP_FRAME(JOB, job, &job), NULL);
    dsp_channel_keep_alive(m->channel, job.silence_s);
    free(job.config);
    free(job.places);
    return DSP_OK;
}

/* The lane reads the job's state once that has ended. */
static enum dsp_status on_state(struct dsp_member *m, const Dsp__UserState *piece, struct dsp_stamp stamp,
                                struct dsp_error *err)
{
    if (!piece->at_once)
        return dsp_steps_is_gathering(m->head, stamp)
                   ? dsp_user_states_receive(&m->states, piece, m->name, err)
                   : DSP_OK;
    DSP_TRY(dsp_user_states_receive(&m->urgent, piece, m->name, err));
    if (m->head->state == DSP_HEAD_LIVE)
        dsp_user_states_move(&m->head->states, &m->urgent, NULL);
    return DSP_OK;
}

static enum dsp_status on_report(struct dsp_member *m, const Dsp__Report *report, struct dsp_error *err)
{
    size_t tensor_count = m->head->ledger.setup.tensor_count;
    if (report->used.len != 0 && report->used.len != tensor_count)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it reported on %zu tensors of %zu", report->used.len,
                        tensor_count);
    struct dsp_report facts = {report->lease,
                               report->weight,
                               report->loss_sum,
                               report->seconds,
                               report->used.len ? report->used.data : NULL,
                               report->correct,
                               report->tokens,
                               report->samples};
    DSP_TRY(dsp_update_take_rates(m->head, report, err));
    dsp_head_tell(m->head, (struct dsp_event){DSP_EVENT_REPORTED, .worker = m->worker, .report = facts});
    return DSP_OK;
}

void dsp_member_claim(struct dsp_member *m, const Dsp__Claim *claim)
{
    if (claim->fault[0]) {
        dsp_error_set(&m->head->stream_fault, DSP_ERR_INPUT, "the stream of worker %s broke off: %s", m->name,
                      claim->fault);
        dsp_warn("%s", m->head->stream_fault.text);
    }
    enum dsp_event_kind kind = claim->samples > 0 || claim->guess ? DSP_EVENT_CLAIMED : DSP_EVENT_EXHAUSTED;
    dsp_head_tell(m->head,
                  (struct dsp_event){kind, .worker = m->worker, .claim = {claim->samples, claim->tokens},
                                     .guess = claim->guess});
}

void dsp_member_drain(struct dsp_member *m)
{
    if (m->stage != DSP_STAGE_WORKING) {
        dsp_member_dismiss(m, &dsp_drained);
        return;
    }
    dsp_member_send(m, DSP_EMPTY_FRAME(DRAIN, drain), 0, 0);
    dsp_head_tell(m->head, (struct dsp_event){DSP_EVENT_DRAIN, .worker = m->worker});
}

static void on_not_finite(struct dsp_member *m, uint64_t step)
{
    struct dsp_head *h = m->head;
    memcpy(h->suspect, m->name, sizeof h->suspect);
    if (h->ledger.loss_scale.window == 0)
        dsp_warn("the gradient of worker %s was not finite in step %" PRIu64, m->name, step);
}

static enum dsp_status take_frame(struct dsp_member *m, const Dsp__Frame *frame, struct dsp_error *err)
{
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    if (m->stage >= DSP_STAGE_FOUNDING &&
        (stamp.incarnation != m->head->incarnation || stamp.credential != m->credential))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a frame with someone else's stamp");

    Dsp__Frame__BodyCase kind = frame->body_case;
    if (m->stage == DSP_STAGE_SHARD || kind == DSP__FRAME__BODY_SHARD_JOIN)
        return dsp_crew_frame(m, frame, err);
    if (kind == DSP__FRAME__BODY_USER_STATE && m->stage >= DSP_STAGE_FOUNDING)
        return on_state(m, frame->user_state, stamp, err);
    if (kind == DSP__FRAME__BODY_REPORT && m->stage == DSP_STAGE_WORKING)
        return on_report(m, frame->report, err);
    if (kind == DSP__FRAME__BODY_LENGTHS && m->stage == DSP_STAGE_FOUNDING)
        return dsp_founding_lengths(m->head, frame->lengths, err);
    if (kind == DSP__FRAME__BODY_JOIN && m->stage == DSP_STAGE_PREPARING)
        return dsp_admission_join(m, frame->join, err);
    if (kind == DSP__FRAME__BODY_JOB_REQUEST && m->stage == DSP_STAGE_TRUSTED)
        return dsp_admission_enquire(m, frame->job_request, err);

    if (kind == DSP__FRAME__BODY_CLAIM && m->stage == DSP_STAGE_WORKING)
        dsp_member_claim(m, frame->claim);
    else if (kind == DSP__FRAME__BODY_CLAIM && m->stage == DSP_STAGE_FOUNDING && !m->early_claim)
        m->early_claim = dsp_message_copy(frame->claim);
    else if (kind == DSP__FRAME__BODY_PUSHED && m->stage >= DSP_STAGE_FOUNDING)
        dsp_steps_on_part(m, stamp);
    else if (kind == DSP__FRAME__BODY_CANCEL_GUESS && m->stage == DSP_STAGE_WORKING)
        dsp_head_tell(m->head, (struct dsp_event){DSP_EVENT_GAVE_BACK, .worker = m->worker});
    else if (kind == DSP__FRAME__BODY_FLOW_CONTROL && m->stage >= DSP_STAGE_PREPARING)
        dsp_watch_take_pace(m, frame->flow_control);
    else if (kind == DSP__FRAME__BODY_DRAIN && m->stage >= DSP_STAGE_FOUNDING)
        dsp_member_drain(m);
    else if (kind == DSP__FRAME__BODY_NOT_FINITE && m->stage == DSP_STAGE_WORKING)
        on_not_finite(m, stamp.step);
    else if (kind == DSP__FRAME__BODY_REQUEST && !m->held)
        on_request(m, frame->request);
    else
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it sent a frame of kind %d out of turn", kind);
    return DSP_OK;
}

static void on_frame(void *member, const Dsp__Frame *frame)
{
    struct dsp_error err;
    if (take_frame(member, frame, &err) != DSP_OK)
        dsp_member_dismiss(member, &err);
}

static void on_opened(void *member)
{
    struct dsp_member *m = member;
    m->stage = DSP_STAGE_TRUSTED;
    m->head->stranger_count--;
}

/* Past this many connections without a key, the oldest gives way, so that they cannot use up our descriptors.
 */
static size_t stranger_limit(void)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0 ? DSP_MIN(files.rlim_cur / 4, STRANGER_LIMIT)
                                                 : STRANGER_LIMIT;
}

void dsp_members_on_connection(uv_stream_t *listener, int status)
{
    static const struct dsp_channel_events events = {on_opened, on_frame, forget};
    struct dsp_head *h = listener->data;
    if (status < 0) {
        dsp_warn("cannot take a connection: %s", uv_strerror(status));
        return;
    }
    struct dsp_member *m = DSP_NEW(struct dsp_member);
    m->head = h;
    m->channel = dsp_channel_accept(&h->listener, &h->setup.dir->key, &events, m);
    union dsp_address address = dsp_channel_peer_address(m->channel);
    m->address = dsp_address_text(&address);
    TAILQ_INSERT_TAIL(&h->members, m, next);

    if (++h->stranger_count > stranger_limit()) {
        static const struct dsp_error why = {DSP_ERR_TIMEOUT,
                                             "too many connections are waiting to show the key"};
        for (m = TAILQ_FIRST(&h->members); m->stage != DSP_STAGE_STRANGER;)
            m = TAILQ_NEXT(m, next);
        dsp_member_dismiss(m, &why);
    }
}
