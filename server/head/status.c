#include "server/head/status.h"

#include "common/bounds.h"
#include "common/text.h"
#include "proto/job_state.h"
#include "server/head/advice.h"
#include "server/head/findings.h"
#include "server/head/status_daemons.h"
#include "server/head/waits.h"
#include "server/io/json.h"
#include "server/ledger/stats.h"

#define NAMES_SHOWN 3
#define FAULTY_WORKERS_SHOWN 16

/* What the job is doing. */

struct summary {
    enum dsp_job_state state;
    json_t *detail;
};

static bool is_awaited(const struct dsp_ledger *l, enum dsp_awaited what)
{
    for (size_t n = 0; n < l->worker_count; n++)
        if (l->workers[n].awaited == what)
            return true;
    return false;
}

static struct summary summarize_steps(const struct dsp_checkpointer *c)
{
    const struct dsp_steps *s = c->steps;
    const struct dsp_ledger *l = &s->ledger;
    if (l->state <= DSP_LEDGER_WAITING)
        return (struct summary){DSP_JOB_WAITING,
                                json_sprintf("%zu of %u workers have joined",
                                             dsp_ledger_is_loaded(l) ? l->live_count : 0, s->quorum)};
    if (l->paused)
        return (struct summary){DSP_JOB_PAUSED, json_string("dsctl resume goes on")};
    if (l->applying || l->phase >= DSP_PHASE_REDUCING)
        return (struct summary){DSP_JOB_RUNNING, json_string(l->phase != DSP_PHASE_REDUCED ? "updating"
                                                             : l->awaits_checkpoint ? "saving a checkpoint"
                                                                                    : "replicating")};
    if (c->handover->state == DSP_HANDOVER_TO_WORKERS)
        return (struct summary){DSP_JOB_RUNNING, json_string("handing over the training state")};
    if (l->live_count == 0)
        return (struct summary){DSP_JOB_WAITING,
                                json_string("no worker is left; the job goes on when one joins")};
    if (dsp_ledger_key_holders(l) == 0 &&
        (l->config->local.own_optimizer || (l->config->update_on_workers && !l->open.begun)))
        return (struct summary){
            DSP_JOB_WAITING,
            json_string("only guests are left; the job goes on when a worker with its key joins")};
    if (is_awaited(l, DSP_AWAITED_WORK) || l->planning)
        return (struct summary){DSP_JOB_RUNNING,
                                json_string(l->validation.active ? "validating" : "computing")};
    if (is_awaited(l, DSP_AWAITED_PUSH))
        return (struct summary){DSP_JOB_RUNNING, json_string("pushing")};
    if (is_awaited(l, DSP_AWAITED_GO_AHEAD))
        return (struct summary){DSP_JOB_RUNNING, json_string("held by a worker, or between epochs")};
    if (is_awaited(l, DSP_AWAITED_STEP) || is_awaited(l, DSP_AWAITED_LAGGARD) ||
        (!l->open.begun && l->awaits_state))
        return (struct summary){DSP_JOB_RUNNING, json_string("between two steps")};
    if (l->config->streamed)
        return (struct summary){DSP_JOB_RUNNING, json_string("waiting for the streams' data")};
    return (struct summary){
        DSP_JOB_WAITING,
        json_sprintf("no worker that is left takes a sample of length %u", dsp_ledger_longest_unassigned(l))};
}

static bool has_only_guests(const struct dsp_workers *all)
{
    DSP_EACH_WORKER(w, all)
        if (!dsp_worker_entry_is_guest(w))
            return false;
    return all->queued > 0;
}

static struct summary summarize(const struct dsp_status_view *v, bool ended)
{
    const struct dsp_shards *shards = v->steps->shards;
    enum dsp_status code = v->life->outcome.code;
    if (ended) /* A job that a signal has ended is waiting to be run again. */
        return (struct summary){code == DSP_OK         ? DSP_JOB_FINISHED
                                : code == DSP_ERR_LOST ? DSP_JOB_WAITING
                                                       : DSP_JOB_FAILED,
                                json_string(v->life->outcome.text)};
    const char *disk = dsp_disk_watch_wait(v->checkpointer->watch).what;
    if (disk && (dsp_lifecycle_is_ending(v->life) || v->steps->ledger.phase == DSP_PHASE_REDUCED))
        return (struct summary){DSP_JOB_RUNNING, json_sprintf("waiting for the disk: %s", disk)};
    if (dsp_lifecycle_is_ending(v->life))
        return (struct summary){DSP_JOB_RUNNING, json_string("saving")};
    if (v->life->state == DSP_HEAD_RECOVERING)
        return (struct summary){DSP_JOB_WAITING, json_string("taking the job up from the daemons' copies")};
    if (!dsp_shards_are_ready(shards))
        return (struct summary){DSP_JOB_WAITING, json_sprintf("%zu of %zu shards have joined",
                                                              shards->present, shards->expected)};
    for (size_t shard = 0; shard < shards->count; shard++)
        if (shards->slots[shard].silent)
            return (struct summary){DSP_JOB_WAITING, json_sprintf("shard %zu is silent", shard)};
    if (dsp_lifecycle_is_rolling_back(v->life) || v->life->state == DSP_HEAD_RESTORING)
        return (struct summary){DSP_JOB_WAITING, json_string("reading a checkpoint")};
    if (v->life->state == DSP_HEAD_AWAIT_FIRST_WORKER && has_only_guests(v->steps->workers))
        return (struct summary){
            DSP_JOB_WAITING, json_string("only guests have come; the first worker must have the job's key")};
    if (v->life->state == DSP_HEAD_AWAIT_FIRST_WORKER && v->steps->workers->queued > 0 &&
        v->steps->spec->config.update_on_workers)
        return (struct summary){DSP_JOB_RUNNING,
                                json_string("looking for workers that have a newer training state")};
    return summarize_steps(v->checkpointer);
}

/* The names of the workers and shards that the job waits for. The head's own parts are never among them. */
static json_t *list_awaited(const struct dsp_status_view *v)
{
    struct dsp_waits waits = dsp_waits_list(v->life, v->checkpointer, v->recovery);
    json_t *names = json_array();
    for (size_t i = 0; i < waits.count; i++)
        if (waits.items[i].party != DSP_WAIT_FOR_HEAD)
            json_array_append_new(names, json_string(waits.items[i].name.text));
    free(waits.items);
    return names;
}

static json_t *list_waits(const struct dsp_status_view *v)
{
    struct dsp_waits waits = dsp_waits_list(v->life, v->checkpointer, v->recovery);
    json_t *list = json_array();
    for (const struct dsp_wait *w = waits.items; w < waits.items + waits.count; w++)
        json_array_append_new(list, json_pack("{ss ss so}", "for", w->name.text, "what", w->what, "seconds",
                                              dsp_json_rounded(dsp_now_s() - w->since_s, 1e3)));
    free(waits.items);
    return list;
}

/* A head that is recovering has yet to be put back to the job's step. */
static uint64_t step_shown(const struct dsp_status_view *v)
{
    return v->life->state == DSP_HEAD_RECOVERING ? v->recovery->bootstrap->reached_step
                                                 : dsp_steps_confirmed(v->steps);
}

char *dsp_status_line(void *view)
{
    const struct dsp_status_view *v = view;
    struct summary summary = summarize(v, dsp_lifecycle_has_ended(v->life));
    int64_t max_steps = dsp_spec_config(v->steps->spec)->max_steps;
    json_auto_t *awaited = list_awaited(v);

    char *line;
    size_t size;
    FILE *out = open_memstream(&line, &size);
    DSP_ASSERT(out);
    fprintf(out, "%s at step %" PRIu64, dsp_job_state_names[summary.state], step_shown(v));
    if (max_steps > 0)
        fprintf(out, " of %" PRId64, max_steps);
    if (isfinite(v->steps->log.loss))
        fprintf(out, ", loss %.4g", v->steps->log.loss);
    if (json_string_length(summary.detail) > 0)
        fprintf(out, ": %s", json_string_value(summary.detail));
    for (size_t i = 0; i < DSP_MIN(json_array_size(awaited), NAMES_SHOWN); i++)
        fprintf(out, "%s%s", i ? ", " : "; waiting for ", json_string_value(json_array_get(awaited, i)));
    if (json_array_size(awaited) > NAMES_SHOWN)
        fprintf(out, " and %zu more", json_array_size(awaited) - NAMES_SHOWN);
    fclose(out);
    json_decref(summary.detail);
    return line;
}

/* The workers. */

static json_t *limit_or_null(int64_t value, int64_t none)
{
    return value == none ? json_null() : json_integer(value);
}

static json_t *fraction(double part, double whole)
{
    return dsp_json_rounded(whole > 0 ? fmin(fmax(part / whole, 0), 1) : NAN, 1e3);
}

static const char *data_path(const struct dsp_worker_entry *w, size_t shard_count)
{
    static const char *const names[] = {[DSP__DATA_PATH__MESSAGES] = "messages",
                                        [DSP__DATA_PATH__SHARED_MEMORY] = "in_place",
                                        [DSP__DATA_PATH__CUDA_IPC] = "gpu"};
    for (Dsp__DataPath path = 0; path < DSP_COUNT_OF(names); path++)
        if (dsp_worker_entry_paths(w, shard_count, path) == shard_count)
            return names[path];
    return "mixed";
}

static json_t *faults_of(const struct dsp_workers *all, const char *name)
{
    const struct dsp_fault_record *record = dsp_faults_find(&all->faults, name);
    return record ? json_copy(record->faults) : json_array();
}

static json_t *describe_worker(const struct dsp_steps *s, const struct dsp_worker_entry *entry)
{
    const struct dsp_ledger_worker *w = &s->ledger.workers[entry->number];
    DSP_AUTOFREE char *left_out = dsp_findings_why_left_out(w);
    /* clang-format off */
    return json_pack("{ss so sI sI sI sI so so so so so so sb sb ss sb so sI sI ss? ss? so}",
        "name", entry->name,
        "host", dsp_status_text(entry->join->host),
        "pid", (json_int_t)entry->join->pid,
        "micro_steps", (json_int_t)w->share.micro_steps,
        "micro_steps_total", (json_int_t)w->micro_steps_total,
        "tokens_total", (json_int_t)w->tokens_total,
        "busy_seconds", dsp_json_rounded(w->busy_total_s, 1e3),
        "share", fraction(w->stats.tokens, w->stats.all_tokens),
        "idle", fraction(w->stats.all_s - w->stats.busy_s, w->stats.all_s),
        "max_tokens", limit_or_null(w->caps.tokens, UINT32_MAX),
        "micro_batch", limit_or_null(w->caps.samples, DSP_MAX_LEASE_SAMPLES),
        "tokens_per_second", dsp_json_rounded(dsp_ledger_speed(w), 1),
        "draining", w->draining,
        "main", entry == s->main_role.worker,
        "data_path", data_path(entry, s->shards->used),
        "relayed", entry->relaying == DSP_RELAYING_ATTACHED,
        "transfer_seconds", dsp_json_rounded(w->cost.transfers.pull_s + w->cost.transfers.push_s, 1e6),
        "bytes_sent", (json_int_t)entry->bytes_sent,
        "bytes_received", (json_int_t)entry->bytes_received,
        "guest", dsp_worker_entry_is_guest(entry) ? entry->conn->guest.name : NULL,
        "left_out", left_out,
        "faults", faults_of(s->workers, entry->name));
    /* clang-format on */
}

json_t *dsp_status_workers(const struct dsp_status_view *v)
{
    json_t *workers = json_array();
    DSP_EACH_WORKER(w, v->steps->workers)
        if (w->state == DSP_ENTRY_WORKING && w->conn->channel)
            json_array_append_new(workers, describe_worker(v->steps, w));
    return workers;
}

static json_t *describe_joining(const struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    double delay_s = w->delayed_until_s - dsp_now_s();
    if (dsp_handover_is_too_slow(s, w))
        return json_string(
            "kept out, since it would need longer to pull a step's gradient than a step takes");
    if (w->state == DSP_ENTRY_NEWCOMER)
        return json_string(w->load == DSP_LOAD_NONE ? "not ready to load the training state"
                                                    : "waiting for the training state");
    if (w->state != DSP_ENTRY_QUEUED)
        return json_string("proving its data path");
    if (w->awaits_founder && !dsp_ledger_is_loaded(&s->ledger))
        return json_string("a guest, so it waits for a worker with the job's key");
    return delay_s > 0 ? json_sprintf("kept out for up to %s more, after its faults",
                                      dsp_text_duration(ceil(delay_s)).text)
                       : json_string("queued");
}

static json_t *list_joining(const struct dsp_steps *s)
{
    const struct dsp_workers *all = s->workers;
    json_t *list = json_array();
    DSP_EACH_WORKER(w, all) {
        if (w->state == DSP_ENTRY_PREPARING || w->state == DSP_ENTRY_WORKING || !w->conn->channel)
            continue;
        struct dsp_name name = dsp_workers_name_of(all, w);
        json_array_append_new(list, json_pack("{ss so sI so so}", "name", name.text, "host",
                                              dsp_status_text(w->join->host), "pid", (json_int_t)w->join->pid,
                                              "detail", describe_joining(s, w), "faults",
                                              faults_of(all, name.text)));
    }
    return list;
}

static json_t *list_faults(const struct dsp_faults *all)
{
    json_t *by_name = json_object();
    for (size_t i = all->count - DSP_MIN(all->count, FAULTY_WORKERS_SHOWN); i < all->count; i++)
        json_object_set_new(by_name, all->records[i].name, json_copy(all->records[i].faults));
    return by_name;
}

static json_t *list_evicted(const struct dsp_faults *all)
{
    json_t *list = json_array();
    for (size_t i = 0; i < all->count; i++) {
        const struct dsp_eviction *e = &all->records[i].eviction;
        if (e->credential)
            json_array_append_new(list, json_pack("{ss so sI}", "name", all->records[i].name, "host",
                                                  dsp_status_text(e->host), "pid", (json_int_t)e->pid));
    }
    return list;
}

static json_t *list_guests(const struct dsp_invitations *all)
{
    json_t *names = json_array();
    for (size_t i = 0; i < all->count; i++)
        json_array_append_new(names, json_string(all->items[i].name));
    return names;
}

/* The whole. */

/* The job ends at whichever limit it meets first. Nobody knows how long a stream is. */
static double fraction_done(const struct dsp_steps *s)
{
    const struct dsp_config *config = dsp_spec_config(s->spec);
    double epochs =
        s->spec->manifest && !config->streamed
            ? (double)s->log.epoch + (double)s->log.samples_in_epoch / (double)s->spec->data->sample_count
            : 0;
    return fmax(config->max_steps ? (double)s->log.step / (double)config->max_steps : 0,
                config->epochs ? epochs / (double)config->epochs : 0);
}

/* A round's is that of all its steps. */
static int64_t quota_shown(const struct dsp_ledger *l, const struct dsp_config *config)
{
    return dsp_config_quota(config, l->committed + 1) * (int64_t)dsp_plan_steps(&l->open.plan);
}

static json_t *describe_trouble(const struct dsp_status_view *v)
{
    const struct dsp_steps *s = v->steps;
    const struct dsp_error *device_error = &v->life->device_error;
    bool trains = v->life->state == DSP_HEAD_TRAINING && s->ledger.state == DSP_LEDGER_RUNNING;
    /* clang-format off */
    return json_pack("{so so so so so ss?}",
        "seconds_since_step", dsp_json_rounded(trains ? dsp_ledger_seconds_since_step(&s->ledger, dsp_now_s()) : NAN, 1e3),
        "waits", list_waits(v),
        "joining", list_joining(s),
        "faults", list_faults(&s->workers->faults),
        "evicted", list_evicted(&s->workers->faults),
        "device_error", device_error->code ? device_error->text : NULL);
    /* clang-format on */
}

json_t *dsp_status_encode(const struct dsp_status_view *v, bool ended, bool with_losses)
{
    const struct dsp_steps *s = v->steps;
    const struct dsp_ledger *l = &s->ledger;
    const struct dsp_step_log *log = &s->log;
    const struct dsp_config *config = dsp_spec_config(s->spec);
    const struct dsp_ledger_worker *straggler =
        v->life->state == DSP_HEAD_TRAINING ? dsp_stats_straggler(l, dsp_now_s()) : NULL;
    const struct dsp_error *checkpoint_error = &v->checkpointer->error;
    struct summary summary = summarize(v, ended);
    /* clang-format off */
    json_t *status = json_pack("{ss so sI so so sb sb sI sf ss sI sI so sI so so si si sI so sb sb sI so so so ss? sI sI sO? so so ss?}",
        "state", dsp_job_state_names[summary.state],
        "detail", summary.detail,
        "step", (json_int_t)step_shown(v),
        "max_steps", limit_or_null(config->max_steps, 0),
        "epochs", limit_or_null(config->epochs, 0),
        "stopped", v->life->stopped_on_request,
        "streams", config->streamed,
        "epoch", (json_int_t)log->epoch,
        "done", fraction_done(s),
        "boundary", dsp_boundary_names[config->boundary],
        "quota", (json_int_t)quota_shown(l, config),
        "progress", (json_int_t)(dsp_ledger_is_loaded(l) ? dsp_ledger_progress(l) : 0),
        "loss", dsp_json_number(log->loss),
        "tokens", (json_int_t)log->tokens,
        "tokens_per_second", dsp_json_rounded(log->recent_seconds > 0 ? log->recent_tokens / log->recent_seconds : NAN, 1),
        "waiting_for", list_awaited(v),
        "shards", (int)s->shards->wanted,
        "pid", (int)getpid(),
        "workers_expected", (json_int_t)s->quorum,
        "workers", v->final_workers ? json_incref(v->final_workers) : dsp_status_workers(v),
        "streams_rewind", dsp_workers_have_own_state(s->workers),
        "paused", s->changes->paused,
        "samples", (json_int_t)log->samples,
        "lr", dsp_json_number(log->lr),
        "grad_norm", dsp_json_number(log->grad_norm),
        "seconds", dsp_json_rounded(log->seconds, 1e6),
        "straggler", straggler ? s->workers->by_number[straggler - l->workers]->name : NULL,
        "workers_planned", (json_int_t)s->spec->setup->workers,
        "quota_planned", (json_int_t)config->quota,
        "rates", s->rates.by_hand,
        "daemons", dsp_status_daemons(s->shards),
        "checkpoint", limit_or_null((int64_t)v->checkpointer->saved_step, (int64_t)DSP_NO_VERSION),
        "checkpoint_error", checkpoint_error->code ? checkpoint_error->text : NULL);
    /* clang-format on */
    json_object_update_new(status, describe_trouble(v));
    json_object_set_new(status, "guests", list_guests(v->invitations));
    json_object_set_new(status, "relays", dsp_status_relays(s->shards));
    json_object_update_new(status, dsp_status_copies(v->recovery));
    json_object_set(status, "group_options", s->rates.options ? s->rates.options : json_null());
    json_object_set_new(status, "worker_timeout_s", json_real(s->spec->setup->config->worker_timeout_s));
    json_object_set_new(status, "update",
                        json_string(dsp_config_scripts_update(config) ? "workers" : "daemons"));
    json_object_set_new(status, "local_steps", limit_or_null(config->local.steps, 0));
    json_object_set_new(status, "advice", dsp_advice(l));
    double period_s = dsp_checkpointer_period_s(v->checkpointer);
    json_object_set_new(status, "checkpoint_every_s", dsp_json_rounded(period_s > 0 ? period_s : NAN, 1e3));
    if (with_losses)
        json_object_set_new(status, "losses", dsp_curve_encode(&log->losses));
    return status;
}
