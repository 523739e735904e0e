/* A worker gets a number when it enquires, and a credential when it joins. Every shard admits that
 * credential, and then it is welcomed. Until the job is founded that happens to one worker at a time, and the
 * others queue. */
#include <stdio.h>
#include <stdlib.h>

#include "common/bounds.h"
#include "common/log.h"
#include "common/text.h"
#include "server/head/internal.h"

/* Its place. */

/* One that is back gets its old number, if that is free. */
static enum dsp_status choose_number(struct dsp_member *m, uint64_t former_credential, struct dsp_error *err)
{
    struct dsp_member **workers = m->head->workers;
    m->worker = dsp_credential_worker(former_credential);
    if (m->worker < DSP_MAX_WORKERS && !workers[m->worker])
        return DSP_OK;
    for (m->worker = 0; m->worker < DSP_MAX_WORKERS; m->worker++)
        if (!workers[m->worker])
            return DSP_OK;
    return dsp_fail(err, DSP_ERR_SYSTEM, "the job has %d workers, which is the limit", DSP_MAX_WORKERS);
}

enum dsp_status dsp_admission_enquire(struct dsp_member *m, const Dsp__JobRequest *enquiry,
                                      struct dsp_error *err)
{
    /* It may have noticed before we did that their connection was gone. */
    struct dsp_head *h = m->head;
    struct dsp_member *former = dsp_member_of_token(h, enquiry->former_credential);
    if (former)
        dsp_member_dismiss(former, &(struct dsp_error){DSP_RELEASED, "it is joining again"});
    DSP_TRY(choose_number(m, enquiry->former_credential, err));
    h->workers[m->worker] = m;
    m->stage = DSP_STAGE_PREPARING;
    m->watches = enquiry->can_be_main;
    dsp_watch_send_epoch(m); /* These go before the Job, with which the worker goes back to its caller. */
    dsp_watch_elect(h);
    return dsp_member_greet(m, enquiry->ucx, dsp_crew_is_near(h, enquiry->machine), err);
}

static void choose_name(struct dsp_member *m, const char *wish)
{
    char base[DSP_NAME_SIZE - 16];
    if (wish[0])
        dsp_text_escape(base, sizeof base, wish);
    else
        snprintf(base, sizeof base, "worker-%u", m->worker);
    snprintf(m->name, sizeof m->name, "%s", base);
    for (unsigned copy = 2; dsp_member_named(m->head, m->name); copy++)
        snprintf(m->name, sizeof m->name, "%s.%u", base, copy);
}

static struct dsp_caps choose_caps(const struct dsp_config *config, const Dsp__Join *join)
{
    if (config->reproducible)
        return (struct dsp_caps){(uint32_t)config->max_tokens, DSP_MAX_LEASE_SAMPLES, true};
    uint32_t tokens = join->max_tokens ? join->max_tokens : (uint32_t)config->max_tokens;
    uint32_t samples = join->micro_batch ? join->micro_batch : (uint32_t)config->micro_batch;
    if (!samples) /* A turn has no end but the caps, so it needs one of them. */
        samples = !tokens && config->boundary == DSP_BOUNDARY_MICRO_STEPS ? 1 : UINT32_MAX;
    return (struct dsp_caps){tokens ? tokens : UINT32_MAX, DSP_MIN(samples, DSP_MAX_LEASE_SAMPLES),
                             join->padded};
}

/* A sample may be of length 1, so a cap on samples counts as one on tokens. */
static enum dsp_status check_caps(const struct dsp_config *config, const Dsp__Join *join,
                                  struct dsp_error *err)
{
    bool few_tokens = join->max_tokens > 0 && join->max_tokens < config->max_tokens;
    bool few_samples = join->micro_batch > 0 && join->micro_batch < config->max_tokens;
    if (!config->reproducible || !(few_tokens || few_samples))
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_MISMATCH,
                    "the job is reproducible, so every worker must hold micro-batches of dsparam.max_tokens, "
                    "which is %u, "
                    "however many samples that is; this one takes only %u %s",
                    (uint32_t)config->max_tokens, few_tokens ? join->max_tokens : join->micro_batch,
                    few_tokens ? "tokens" : "samples");
}

static bool supplies_model(const struct dsp_member *m)
{
    return m == m->head->founder && !m->head->setup.resume;
}

static enum dsp_status admit(struct dsp_member *m, const Dsp__Join *join, struct dsp_error *err)
{
    struct dsp_head *h = m->head;
    DSP_TRY(check_caps(h->setup.config, join, err));
    if (h->founded)
        DSP_TRY(dsp_foundation_match(&h->foundation, join, err));
    else if (dsp_founding_begin(m, join, err) !=
             DSP_OK) /* If that ended the job, it will be told with the others. */
        return h->state == DSP_HEAD_LIVE ? dsp_error_code(err) : DSP_OK;

    choose_name(m, join->name);
    dsp_text_escape(m->host, sizeof m->host, join->host);
    m->pid = join->pid;
    m->credential = dsp_credential_make(dsp_secret_number(), (uint16_t)m->worker);
    m->caps = choose_caps(&h->foundation.config, join);
    m->rewinds = join->rewinds;
    m->in_place = dsp_alloc(h->crew.count, sizeof *m->in_place);
    m->stage = DSP_STAGE_ADMITTING;

    Dsp__Admit order = DSP__ADMIT__INIT;
    order.ucx_address = join->ucx_address;
    order.region = h->setup.machine.id[0] ? join->region : NULL;
    order.init_push = supplies_model(m);
    dsp_crew_order_all(h, DSP_ORDER(ADMIT, admit, &order), (struct dsp_stamp){.credential = m->credential});
    return DSP_OK;
}

/* Its welcome. */

size_t dsp_admission_routes(const struct dsp_member *m, Dsp__DataPath place)
{
    size_t count = 0;
    for (size_t shard = 0; shard < m->head->crew.count; shard++)
        count += m->in_place[shard] == place;
    return count;
}

static const char *describe_routes(const struct dsp_member *m)
{
    size_t all = m->head->crew.count, messages = dsp_admission_routes(m, DSP__DATA_PATH__MESSAGES);
    size_t on_gpu = dsp_admission_routes(m, DSP__DATA_PATH__CUDA_IPC);
    if (on_gpu > 0)
        return on_gpu == all ? "from GPU to GPU" : "partly from GPU to GPU";
    return messages == 0 ? "in place" : messages < all ? "partly as messages" : "as messages";
}

static void welcome(struct dsp_member *m)
{
    struct dsp_head *h = m->head;
    Dsp__Route *routes = dsp_alloc(h->crew.count, sizeof *routes);
    Dsp__JoinReply message = DSP__JOIN_REPLY__INIT;
    message.name = m->name;
    message.n_routes = h->crew.count;
    message.routes = dsp_alloc(h->crew.count, sizeof(Dsp__Route *));
    for (size_t shard = 0; shard < h->crew.count; shard++) {
        dsp__route__init(message.routes[shard] = &routes[shard]);
        routes[shard].ucx_address = h->crew.seats[shard].enlistment->ucx_address;
        routes[shard].data_path = m->in_place[shard];
    }
    message.send_lengths = m == h->founder;
    message.send_parameters = supplies_model(m);
    message.push_type = h->foundation.config.push_type;
    message.broadcast_type = h->foundation.config.broadcast_type;
    dsp_member_send_states(m);
    dsp_member_send(m, DSP_FRAME(JOIN_REPLY, join_reply, &message), 0, 0);
    free(message.routes);
    free(routes);

    dsp_log("worker %s joined from %s (pid %u); its data moves %s%s%s", m->name, m->host, m->pid,
            describe_routes(m), m->remark ? ", because " : "", m->remark ? m->remark : "");
}

void dsp_admission_put_to_work(struct dsp_member *m)
{
    struct dsp_head *h = m->head;
    bool was_waiting = h->ledger.state == DSP_LEDGER_WAITING;
    m->stage = DSP_STAGE_WORKING;
    Dsp__Commit so_far = DSP__COMMIT__INIT;
    so_far.loss_scale = dsp_loss_scale_value(&h->ledger.loss_scale);
    so_far.updates = h->ledger.updates;
    m->epochs = m->epochs ? DSP_MIN(m->epochs, h->watch.epoch + 1) : 0; /* The job may have rolled back. */
    dsp_member_send(m, DSP_FRAME(COMMIT, commit, &so_far), h->ledger.committed, 0);
    dsp_head_tell(h, (struct dsp_event){DSP_EVENT_JOINED, .worker = m->worker, .caps = m->caps,
                                        .limit = dsp_changes_limit(h, m->name), .rewinds = m->rewinds,
                                        .pace = dsp_watch_pace(m)});
    bool started = was_waiting && h->ledger.state == DSP_LEDGER_RUNNING;
    if (started)
        dsp_saving_request(h);
    uint32_t longest = DSP_MIN(h->foundation.longest, dsp_config_max_length(h->ledger.config, DSP_MAX_STEPS));
    if (started && longest > h->ledger.widest_cap && !h->foundation.config.skip_oversize)
        dsp_warn("the longest sample has length %u, and no worker takes more than %u: the job will fail if "
                 "it gets there",
                 longest, h->ledger.widest_cap);
}

void dsp_admission_on_admitted(struct dsp_member *m, size_t shard, const Dsp__Admitted *answer)
{
    struct dsp_head *h = m->head;
    m->in_place[shard] = answer->data_path;
    if (answer->fallback_reason[0] && !m->remark)
        m->remark = dsp_strdup(answer->fallback_reason);
    if (++m->admissions_in < h->crew.count || !h->crew.holds_model)
        return;
    welcome(m);
    if (m == h->founder) {
        m->stage = DSP_STAGE_FOUNDING;
        dsp_founding_finish_if_whole(h);
    } else {
        dsp_admission_put_to_work(m);
    }
}

/* The queue. Once the job is ending, those in it stay there until they are told so. */

static bool must_queue(const struct dsp_head *h)
{
    return h->founder || h->crew.present < h->crew.count || h->state != DSP_HEAD_LIVE;
}

/* Under another name, one that replaces a worker whose loss is not yet known would miss that worker's own
 * state, and its stream would start again. */
static bool awaits_its_name(const struct dsp_head *h, const Dsp__Join *join)
{
    return join->rewinds && dsp_member_named(h, join->name);
}

enum dsp_status dsp_admission_join(struct dsp_member *m, const Dsp__Join *join, struct dsp_error *err)
{
    if (join->flow_control)
        dsp_watch_take_pace(m, join->flow_control);
    if (awaits_its_name(m->head, join))
        dsp_log("a worker at %s waits for the name %s, under which its state is kept", m->address.text,
                join->name);
    else if (!must_queue(m->head))
        return admit(m, join, err);
    m->join = dsp_message_copy(join);
    m->stage = DSP_STAGE_QUEUED;
    return DSP_OK;
}

static struct dsp_member *first_in_queue(const struct dsp_head *h)
{
    struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next)
        if (m->stage == DSP_STAGE_QUEUED && !awaits_its_name(h, m->join))
            return m;
    return NULL;
}

void dsp_admission_go_on(struct dsp_head *h)
{
    for (struct dsp_member *m; !must_queue(h) && (m = first_in_queue(h));) {
        Dsp__Join *join = m->join;
        struct dsp_error err;
        m->join = NULL;
        m->stage = DSP_STAGE_PREPARING;
        if (admit(m, join, &err) != DSP_OK)
            dsp_member_dismiss(m, &err);
        dsp_message_free(join);
    }
}
