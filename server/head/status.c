/* The job's status. docs/jobs.md has the fields. */
#include <math.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/text.h"
#include "server/head/internal.h"

static json_t *limit_or_null(int64_t value, int64_t none)
{
    return value == none ? json_null() : json_integer(value);
}

static const char *data_path(const struct dsp_member *m)
{
    static const char *const names[] = {[DSP__DATA_PATH__MESSAGES] = "messages",
                                        [DSP__DATA_PATH__SHARED_MEMORY] = "in_place",
                                        [DSP__DATA_PATH__CUDA_IPC] = "gpu"};
    for (Dsp__DataPath place = 0; place < DSP_COUNT_OF(names); place++)
        if (dsp_admission_routes(m, place) == m->head->crew.count)
            return names[place];
    return "mixed";
}

static json_t *fraction(double part, double whole)
{
    return whole > 0 ? json_real(round(1000 * fmin(fmax(part / whole, 0), 1)) / 1000) : json_null();
}

static json_t *describe_worker(const struct dsp_member *m, const struct dsp_account *a)
{
    const struct dsp_caps *caps = a->live ? &a->caps : &m->caps;
    /* clang-format off */
    return json_pack("{ss ss sI sI sI sI so so so so so so sb sb ss}",
        "name", m->name,
        "host", m->host,
        "pid", (json_int_t)m->pid,
        "micro_steps", (json_int_t)a->tally.micro_steps,
        "micro_steps_total", (json_int_t)a->micro_steps_total,
        "tokens_total", (json_int_t)a->tokens_total,
        "busy_seconds", dsp_json_number(round(1000 * a->busy_total_s) / 1000),
        "share", fraction(a->showing.tokens, a->showing.all_tokens),
        "idle", fraction(a->showing.all_s - a->showing.busy_s, a->showing.all_s),
        "max_tokens", limit_or_null(caps->tokens, UINT32_MAX),
        "micro_batch", limit_or_null(caps->samples, DSP_MAX_LEASE_SAMPLES),
        "tokens_per_second", dsp_json_number(round(dsp_account_speed(a))),
        "draining", a->draining,
        "main", m == m->head->watch.main,
        "data_path", data_path(m));
    /* clang-format on */
}

static void list_workers(const struct dsp_head *h, json_t *workers, json_t *waiting_for)
{
    static const struct dsp_account founding = {.awaited = DSP_AWAITED_WORK};
    const struct dsp_member *m;
    TAILQ_FOREACH(m, &h->members, next) {
        if (m->stage < DSP_STAGE_FOUNDING)
            continue;
        const struct dsp_account *a =
            m->stage == DSP_STAGE_FOUNDING ? &founding : &h->ledger.accounts[m->worker];
        json_array_append_new(workers, describe_worker(m, a));
        if (a->awaited || h->state == DSP_HEAD_ENDED)
            json_array_append_new(waiting_for, json_string(m->name));
    }
}

/* The head's own work is no wait. */
static json_t *list_shards(const struct dsp_head *h, json_t *waiting_for)
{
    json_t *daemons = json_array();
    for (size_t shard = 0; shard < h->crew.count; shard++) {
        const struct dsp_seat *seat = &h->crew.seats[shard];
        char host[DSP_NAME_SIZE];
        if (seat->enlistment) {
            dsp_text_escape(host, sizeof host, seat->enlistment->host);
            json_array_append_new(daemons, json_pack("{sI ss sI sI}", "shard", (json_int_t)shard, "host",
                                                     host, "pid", (json_int_t)seat->enlistment->pid, "values",
                                                     (json_int_t)seat->slice.count));
        }
        bool missing = !seat->enlistment && h->state < DSP_HEAD_SAVING;
        if (shard > 0 &&
            (missing || (h->state < DSP_HEAD_ENDED && (seat->awaited || dsp_haul_awaits(h, shard)))))
            json_array_append_new(waiting_for, json_sprintf("shard %zu", shard));
    }
    return daemons;
}

static bool is_awaited(const struct dsp_ledger *l, enum dsp_awaited what)
{
    for (size_t w = 0; w < l->account_count; w++)
        if (l->accounts[w].awaited == what)
            return true;
    return false;
}

/* Sets the state, and a sentence on what the job is doing. */
static void describe_state(const struct dsp_head *h, bool ended, json_t *status)
{
    const struct dsp_ledger *l = &h->ledger;
    const char *state = "running";
    json_t *detail;
    if (ended && h->failure.code == DSP_ERR_LOST) {
        state = "waiting";
        detail = json_string(h->failure.text);
    } else if (ended) {
        state = h->failure.code == DSP_OK ? "finished" : "failed";
        detail = json_string(h->failure.text);
    } else if (h->state == DSP_HEAD_SAVING) {
        detail = json_string("saving");
    } else if (h->crew.present < h->crew.count) {
        state = "waiting";
        detail = json_sprintf("%zu of %zu shards have joined", h->crew.present, h->crew.count);
    } else if (h->state == DSP_HEAD_ROLLING_BACK || (h->haul && !h->founded)) {
        state = "waiting";
        detail = json_string("reading a checkpoint");
    } else if (l->state == DSP_LEDGER_WAITING) {
        state = "waiting";
        detail = json_sprintf("%zu of %u workers have joined", l->live_count, h->setup.quorum);
    } else if (l->paused) {
        state = "paused";
        detail = json_string("dsctl resume goes on");
    } else if (l->applying || l->phase == DSP_PHASE_MEASURING) {
        detail = json_string(h->saving.held.step ? "saving a checkpoint" : "updating");
    } else if (l->live_count == 0) {
        state = "waiting";
        detail = json_string("no worker is left; the job goes on when one joins");
    } else if (is_awaited(l, DSP_AWAITED_WORK) || l->planning) {
        detail = json_string(l->validation.active ? "validating" : "computing");
    } else if (is_awaited(l, DSP_AWAITED_LEAVE)) {
        detail = json_string("held by a worker, or between epochs");
    } else if (l->config->streamed) {
        detail = json_string("waiting for the streams' data");
    } else {
        state = "waiting";
        detail = json_sprintf("no worker that is left takes a sample of length %u",
                              DSP_MAX(l->open.stock.longest, l->validation.stock.longest));
    }
    json_object_set_new(status, "state", json_string(state));
    json_object_set_new(status, "detail", detail);
}

/* The job ends at whichever limit it meets first. Nobody knows how long a stream is. */
static double fraction_done(const struct dsp_head *h)
{
    const struct dsp_config *config = dsp_head_config(h);
    const struct dsp_progress *p = &h->progress;
    double epochs = h->founded && !config->streamed
                        ? (double)p->epoch + (double)p->samples_in_epoch / h->ledger.setup.sample_count
                        : 0;
    return fmax(config->max_steps ? (double)p->step / (double)config->max_steps : 0,
                config->epochs ? epochs / (double)config->epochs : 0);
}

static json_t *name_straggler(const struct dsp_head *h)
{
    bool live = h->founded && h->state == DSP_HEAD_LIVE;
    const struct dsp_account *a = live ? dsp_ledger_straggler(&h->ledger, dsp_now_s()) : NULL;
    const struct dsp_member *m = a ? h->workers[a - h->ledger.accounts] : NULL;
    return m ? json_string(m->name) : json_null();
}

json_t *dsp_head_status(const struct dsp_head *h, bool ended)
{
    const struct dsp_config *config = dsp_head_config(h);
    const struct dsp_progress *p = &h->progress;
    uint64_t step = h->founded ? h->ledger.committed : p->step;
    json_t *workers = json_array(), *waiting_for = json_array();
    list_workers(h, workers, waiting_for);
    /* clang-format off */
    json_t *status = json_pack("{sn sn sI so so sb sb sI sf ss sI sI so sI so so si si sI sO}",
        "state",
        "detail",
        "step", (json_int_t)step,
        "max_steps", limit_or_null(config->max_steps, 0),
        "epochs", limit_or_null(config->epochs, 0),
        "stopped", h->stopped,
        "streams", config->streamed,
        "epoch", (json_int_t)p->epoch,
        "done", fraction_done(h),
        "boundary", dsp_boundary_names[config->boundary],
        "quota", (json_int_t)dsp_config_quota(config, step + 1),
        "progress", (json_int_t)(h->founded ? dsp_ledger_progress(&h->ledger) : 0),
        "loss", dsp_json_number(p->loss),
        "tokens", (json_int_t)p->tokens,
        "tokens_per_second", dsp_json_number(p->recent_seconds > 0 ? round(p->recent_tokens / p->recent_seconds) : NAN),
        "waiting_for", waiting_for,
        "shards", (int)h->crew.count,
        "pid", (int)getpid(),
        "workers_expected", (json_int_t)h->setup.quorum,
        "workers", h->last_workers ? h->last_workers : workers);
    /* clang-format on */
    json_decref(workers);
    bool rewind = false;
    for (size_t i = 0; i < h->states.count; i++)
        rewind |= h->states.items[i]->own;
    json_object_set_new(status, "streams_rewind", json_boolean(rewind));
    json_object_set_new(status, "paused", json_boolean(h->changes.paused));
    json_object_set_new(status, "samples", json_integer((json_int_t)p->samples));
    json_object_set_new(status, "lr", dsp_json_number(p->lr));
    json_object_set_new(status, "grad_norm", dsp_json_number(p->grad_norm));
    json_object_set_new(status, "seconds", dsp_json_number(round(1e6 * p->seconds) / 1e6));
    json_object_set_new(status, "straggler", name_straggler(h));
    json_object_set_new(status, "workers_planned", json_integer(h->setup.workers));
    json_object_set_new(status, "quota_planned", json_integer(config->quota));
    json_object_set(status, "rates", h->rates ? h->rates : json_null());
    json_object_set_new(status, "daemons", list_shards(h, waiting_for));
    const struct dsp_saving *saving = &h->saving;
    json_object_set_new(status, "checkpoint", limit_or_null((int64_t)saving->step, (int64_t)DSP_NO_VERSION));
    json_object_set_new(status, "checkpoint_error",
                        saving->error.code ? json_string(saving->error.text) : json_null());
    describe_state(h, ended, status);
    return status;
}
