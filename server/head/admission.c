#include "server/head/admission.h"

#include "common/bounds.h"
#include "common/log.h"
#include "common/text.h"

/* Asking for the job. */

/* Also starts the heartbeats. `ucx` is NULL for a peer that may need no messages: if it does, the shard that
 * admits the worker checks. */
static enum dsp_status send_job(const struct dsp_steps *s, const struct dsp_lifecycle *life,
                                struct dsp_conn *c, const char *peer, const char *ucx, bool share,
                                struct dsp_error *err)
{
    const struct dsp_head_setup *setup = s->spec->setup;
    if (dsp_lifecycle_has_ended(life))
        return dsp_lifecycle_end_reason(life, err);
    if (ucx && !c->guest.invitation)
        DSP_TRY(dsp_ucx_check_peer("the daemon", peer, ucx, false, err));

    const struct dsp_config_source *source = setup->source;
    Dsp__Job job = {DSP_MESSAGE(job),
                    .config = json_dumps(source->values, JSON_COMPACT),
                    .places = json_dumps(source->places, JSON_COMPACT),
                    .directory = {strlen(source->directory), (uint8_t *)source->directory},
                    .seed = (uint64_t)setup->config->seed,
                    .max_tokens = (uint32_t)setup->config->max_tokens,
                    .micro_batch = (uint32_t)setup->config->micro_batch,
                    .silence_s = setup->config->worker_timeout_s,
                    .reconnect_s = setup->config->reconnect_timeout_s,
                    .share = share,
                    .term = setup->dir->term,
                    .reproducible = setup->config->reproducible,
                    .local_steps = (uint32_t)setup->config->local.steps,
                    .stream_timeout_s = setup->config->stream_timeout_s,
                    .index = c->worker ? c->worker->number : 0,
                    .step = s->ledger.committed,
                    .updates = s->ledger.updates};
    dsp_conn_send(c, DSP_FRAME(JOB, job, &job), NULL);
    dsp_channel_keep_alive(c->channel, job.silence_s);
    free(job.config);
    free(job.places);
    return DSP_OK;
}

/* A peer may notice before we do that its connection is gone. */
static enum dsp_status replace(struct dsp_conn *former, const struct dsp_error *why,
                               const struct dsp_head_event *frame)
{
    dsp_conn_close(former, why);
    dsp_events_post(former->all->events, *frame);
    return DSP_OK;
}

/* The workers and shards whose data paths have yet to take their descriptors. */
static size_t count_unsettled(const struct dsp_steps *s)
{
    size_t count = s->shards->expected - s->shards->present;
    DSP_EACH_WORKER(w, s->workers)
        count += w->state != DSP_ENTRY_WORKING;
    return count;
}

enum dsp_status dsp_admission_on_job_request(struct dsp_steps *s, const struct dsp_lifecycle *life,
                                             const struct dsp_head_event *frame, struct dsp_error *err)
{
    const Dsp__JobRequest *request = frame->frame->job_request;
    const struct dsp_worker_entry *former =
        dsp_workers_find_credential(s->workers, request->former_credential);
    if (former)
        return replace(former->conn, &(struct dsp_error){DSP_RELEASED, "it is joining again"}, frame);
    if (dsp_faults_were_evicted(&s->workers->faults, request->former_credential))
        return dsp_fail(err, DSP_RELEASED, DSP_EVICTED_ON_REQUEST);
    if (!dsp_lifecycle_has_ended(life))
        DSP_TRY(dsp_conn_check_room(frame->conn, count_unsettled(s), err));
    DSP_TRY(dsp_workers_add(s->workers, frame->conn, request->former_credential, err));
    frame->conn->worker->can_be_main = request->can_be_main;
    if (s->is_unconfirmed)
        dsp_channel_cork(frame->conn->channel);

    /* The epoch and the role go before the Job, with which the worker returns to its caller. */
    dsp_main_role_send_epoch(&s->main_role, frame->conn->worker);
    if (!dsp_lifecycle_is_ending(life))
        dsp_main_role_elect(&s->main_role);
    bool near = dsp_shards_are_near(s->shards, request->machine);
    bool share = request->machine[0] && s->spec->setup->machine.id[0]; /* A relay may come at any time. */
    return send_job(s, life, frame->conn, "the worker", near ? NULL : request->ucx, share, err);
}

/* A daemon that only relays gets the slot that it had, if that is still its own, or else the first empty one.
 */
static uint32_t number_relay(const struct dsp_shards *shards, uint64_t process)
{
    size_t number = shards->daemon_count;
    for (size_t i = shards->daemon_count; i-- > shards->count;) {
        if (!shards->slots[i].join)
            number = i;
        else if (shards->slots[i].join->process == process)
            return (uint32_t)i;
    }
    return (uint32_t)number;
}

enum dsp_status dsp_admission_on_shard_join(struct dsp_steps *s, const struct dsp_lifecycle *life,
                                            const struct dsp_head_event *frame, struct dsp_error *err)
{
    Dsp__ShardJoin numbered = *frame->frame->shard_join, *join = &numbered;
    if (join->only_relays)
        join->shard = number_relay(s->shards, join->process);
    bool exists = join->shard > 0 && join->shard < (join->only_relays ? DSP_MAX_DAEMONS : s->shards->count);
    const struct dsp_shard_slot *slot = exists ? &s->shards->slots[join->shard] : NULL;
    if (slot && slot->join && slot->join->process == join->process)
        return replace(slot->conn, &(struct dsp_error){DSP_ERR_LOST, "it had lost its connection"}, frame);
    if (slot && slot->silent)
        return replace(slot->conn,
                       &(struct dsp_error){DSP_ERR_TIMEOUT, "it was silent, and has been replaced"}, frame);
    frame->conn->role = DSP_ROLE_SHARD;
    if (!slot && join->only_relays)
        return dsp_fail(err, DSP_ERR_SYSTEM, "the job has %d daemons, which is the limit", DSP_MAX_DAEMONS);
    if (!slot)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no shard %u: it was started with --shards %zu",
                        join->shard, s->shards->wanted);
    if (slot->join) /* That daemon's host may have died, so this one should try again. */
        return dsp_fail(err, DSP_ERR_LOST, "shard %u is taken, by pid %u on %s", join->shard, slot->join->pid,
                        slot->join->host);
    struct dsp_daemon_name name = dsp_shard_slot_name(&(struct dsp_shard_slot){.join = join});
    bool near = join->machine[0] && strcmp(join->machine, s->spec->setup->machine.id) == 0;
    DSP_TRY(send_job(s, life, frame->conn, name.text, near ? NULL : join->ucx, false, err));
    if (!dsp_lifecycle_is_ending(life)) { /* Otherwise it stays only to be told how the job has ended. */
        dsp_shards_add(s->shards, frame->conn, join);
        s->nodes.has_changed = true;
        if (!join->only_relays) /* The job does not need a relay, so it does not wait for one to wake. */
            dsp_channel_outlast_silence(frame->conn->channel);
        dsp_log("%s joined from %s (pid %u)", name.text, join->host, join->pid);
    }
    return DSP_OK;
}

/* The queue. */

/* A stream's position is kept under its worker's name. A replacement that came before the loss of that worker
 * was known would get another name, and its stream would start again. */
static bool awaits_its_name(const struct dsp_workers *workers, const Dsp__Join *join)
{
    return join->rewinds && dsp_workers_find_name(workers, join->name);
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
                    "which is %u, however many samples that is; this one takes only %u %s",
                    (uint32_t)config->max_tokens, few_tokens ? join->max_tokens : join->micro_batch,
                    few_tokens ? "tokens" : "samples");
}

/* A name may pass to another machine. One that the head made up may even pass to another GPU of the same. */
static void delay_if_failing(const struct dsp_workers *workers, struct dsp_worker_entry *w)
{
    struct dsp_name name = dsp_workers_name_of(workers, w);
    struct dsp_fault_record *record = dsp_faults_find(&workers->faults, name.text);
    if (record && strncmp(record->host, w->join->host, HOST_NAME_MAX) != 0)
        dsp_faults_forgive(record);
    if (record && !w->join->name[0] && record->pid != w->join->pid)
        record->wrong_sums = false;
    w->on_probation = record && record->wrong_sums;
    if (!record || record->until_s <= dsp_now_s())
        return;
    w->delayed_until_s = record->until_s;
    w->is_unreachable = record->unproven > 1;
    const struct dsp_error *why = DSP_ERROR(
        DSP_ERR_LOST, "worker %s %s, so it waits%s %s before it joins again; under another name it would not",
        name.text, w->on_probation ? "has returned a wrong sum" : "keeps failing",
        w->on_probation ? "" : " up to", dsp_text_duration(ceil(record->until_s - dsp_now_s())).text);
    dsp_log("%s", why->text);
    dsp_conn_send(w->conn, DSP_FRAME(DELAYED, delayed, DSP_REASON(why)), NULL);
}

enum dsp_status dsp_admission_on_join(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__Join *join,
                                      struct dsp_error *err)
{
    DSP_TRY(check_caps(s->spec->setup->config, join, err));
    if (join->manifest && join->manifest->update_on_workers ? !join->follows
                                                            : join->position || join->in_step)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its Join does not fit the place of its update");
    if (join->follows && s->spec->setup->config->local.steps > 0)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "with local steps, the head has no followers");
    if (join->flow_control)
        dsp_steps_on_flow_control(s, w, join->flow_control);
    if (awaits_its_name(s->workers, join))
        dsp_log("a worker at %s waits for the name %s, under which its state is kept", w->conn->address.text,
                join->name);
    dsp_message_free(w->join);
    w->join = dsp_message_copy(join);
    dsp_workers_move(s->workers, w, DSP_ENTRY_QUEUED);
    if (!w->is_returning)
        delay_if_failing(s->workers, w);
    return DSP_OK;
}

/* A worker that may fail again is better than none, unless it may spoil a step. */
static bool is_delayed(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    return dsp_now_s() < w->delayed_until_s && (w->on_probation || dsp_ledger_has_enough_workers(&s->ledger));
}

/* A job that resumes with its shards' parameters lacks only the samples' lengths, whose hash it has. A script
 * may also have new defaults for the config. */
static bool keeps_guest_waiting(const struct dsp_spec *spec, struct dsp_worker_entry *w)
{
    static const struct dsp_error why = {
        DSP_ERR_LOST,
        "a guest may only train, so it cannot found the job; it waits for a worker with the job's key"};
    if (!dsp_worker_entry_is_guest(w) ||
        (spec->manifest && !spec->config.update_on_workers && !spec->has_defaults))
        return false;
    if (!w->awaits_founder) {
        dsp_log("guest %s has come, but the job's first worker must be one with its key",
                w->conn->guest.name);
        dsp_conn_send(w->conn, DSP_FRAME(DELAYED, delayed, DSP_REASON(&why)), NULL);
    }
    return w->awaits_founder = true;
}

struct dsp_worker_entry *dsp_admission_next(struct dsp_steps *s, bool is_first)
{
    struct dsp_worker_entry *w = s->workers->queued > 0 ? TAILQ_FIRST(&s->workers->list) : NULL;
    for (; w; w = TAILQ_NEXT(w, next)) {
        if (w->state != DSP_ENTRY_QUEUED || awaits_its_name(s->workers, w->join) ||
            (is_first && keeps_guest_waiting(s->spec, w)))
            continue;
        if (!is_delayed(s, w))
            break;
        if (s->ledger.state == DSP_LEDGER_RUNNING && s->ledger.config->streamed &&
            s->ledger.streams_missing == 0)
            dsp_steps_apply(s, (struct dsp_event){.kind = DSP_EVENT_STREAM_EXPECTED});
    }
    return w;
}

/* Admitting. */

static struct dsp_caps choose_caps(const struct dsp_config *config, const Dsp__Join *join)
{
    if (config->reproducible)
        return (struct dsp_caps){(uint32_t)config->max_tokens, DSP_MAX_LEASE_SAMPLES, true};
    uint32_t tokens = join->max_tokens ? join->max_tokens : (uint32_t)config->max_tokens;
    uint32_t samples = join->micro_batch ? join->micro_batch : (uint32_t)config->micro_batch;
    if (!samples) /* Only the caps bound a micro-step of a `micro_steps` boundary, so it needs one of them. */
        samples = !tokens && config->boundary == DSP_BOUNDARY_MICRO_STEPS ? 1 : UINT32_MAX;
    return (struct dsp_caps){tokens ? tokens : UINT32_MAX, DSP_MIN(samples, DSP_MAX_LEASE_SAMPLES),
                             join->padded};
}

bool dsp_admission_check_layout(struct dsp_steps *s, struct dsp_worker_entry *w)
{
    Dsp__Layout layout = {DSP_MESSAGE(layout), .frozen = s->spec->manifest->frozen};
    if (layout.frozen.len == 0 ||
        memcmp(layout.frozen.data, w->join->manifest->frozen.data, layout.frozen.len) == 0)
        return true;
    dsp_workers_move(s->workers, w, DSP_ENTRY_PREPARING);
    dsp_conn_send(w->conn, DSP_FRAME(LAYOUT, layout, &layout), NULL);
    return false;
}

void dsp_admission_begin(struct dsp_steps *s, struct dsp_worker_entry *w)
{
    memcpy(w->name, dsp_workers_name_of(s->workers, w).text, sizeof w->name);
    w->stamp = (struct dsp_stamp){
        s->shards->incarnation, .credential = dsp_credential_make(dsp_secret_number(), (uint16_t)w->number)};
    w->caps = choose_caps(&s->spec->config, w->join);
    w->data_paths = dsp_alloc(s->shards->used, sizeof *w->data_paths);
    w->shards_due = s->shards->used;
    dsp_message_free(w->join->manifest); /* It may be megabytes long. */
    w->join->manifest = NULL;
    dsp_workers_move(s->workers, w, DSP_ENTRY_ADMITTING);

    Dsp__Admit admit = {DSP_MESSAGE(admit), .ucx_address = w->join->ucx_address,
                        .region = dsp_shards_region(s->shards, w->join),
                        .init_push = w->sends_parameters && !s->spec->config.update_on_workers};
    dsp_shards_send_all(s->shards, DSP_COMMAND(ADMIT, admit, &admit), w->stamp);
}

static const char *describe_paths(const struct dsp_worker_entry *w, size_t all)
{
    size_t messages = dsp_worker_entry_paths(w, all, DSP__DATA_PATH__MESSAGES);
    size_t on_gpu = dsp_worker_entry_paths(w, all, DSP__DATA_PATH__CUDA_IPC);
    if (on_gpu > 0)
        return on_gpu == all ? "from GPU to GPU" : "partly from GPU to GPU";
    return messages == 0 ? "in place" : messages < all ? "partly as messages" : "as messages";
}

static void send_routes(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    size_t count = s->shards->used;
    DSP_AUTOFREE Dsp__Route *routes = dsp_alloc(count, sizeof *routes);
    DSP_AUTOFREE Dsp__Route **list = dsp_alloc(count, sizeof(Dsp__Route *));
    for (size_t i = 0; i < count; i++) {
        routes[i] = dsp_shards_route(s->shards, i, w->data_paths[i]);
        list[i] = &routes[i];
    }
    Dsp__Routes message = {DSP_MESSAGE(routes), .n_routes = count, .routes = list,
                           .push_type = s->spec->config.push_type,
                           .broadcast_type = s->spec->config.broadcast_type};
    dsp_worker_entry_send(w, DSP_FRAME(ROUTES, routes, &message), 0, 0);
}

void dsp_admission_on_admitted(struct dsp_steps *s, struct dsp_worker_entry *w, size_t shard,
                               const Dsp__Admitted *answer)
{
    w->data_paths[shard] = answer->data_path;
    if (answer->fallback_reason[0] && !w->fallback_reason)
        w->fallback_reason = dsp_strdup(answer->fallback_reason);
    if (--w->shards_due > 0)
        return;
    dsp_workers_move(s->workers, w, DSP_ENTRY_PROVING);
    send_routes(s, w);
    dsp_nodes_add_worker(&s->nodes, w);
}

void dsp_admission_on_ready(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__TransferTimes *times)
{
    Dsp__JoinReply reply = {DSP_MESSAGE(join_reply), .name = w->name, .send_lengths = w->sends_lengths,
                            .send_parameters = w->sends_parameters};
    bool on_workers = s->spec->config.update_on_workers;
    bool is_newcomer = on_workers && !w->sends_parameters && !dsp_followers_is_current(&s->followers, w);
    reply.position =
        on_workers && !is_newcomer ? dsp_followers_position(&s->followers, DSP_POSITION_BLOB_BYTES) : NULL;
    dsp_workers_send_user_states(s->workers, w);
    dsp_worker_entry_send(w, DSP_FRAME(JOIN_REPLY, join_reply, &reply), s->ledger.committed, 0);
    dsp_message_free(reply.position);
    dsp_log("worker %s joined from %s (pid %u); its data moves %s%s%s", w->name, w->join->host, w->join->pid,
            describe_paths(w, s->shards->used), w->fallback_reason ? ", because " : "",
            w->fallback_reason ? w->fallback_reason : "");
    dsp_steps_on_ready(w, times);
    s->nodes.has_changed = true;
    if (is_newcomer)
        dsp_workers_move(s->workers, w, DSP_ENTRY_NEWCOMER);
    else
        dsp_steps_add_worker(s, w);
}
