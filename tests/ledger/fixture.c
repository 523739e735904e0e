#include "tests/ledger/fixture.h"

#include <inttypes.h>
#include <stdio.h>

#include "tests/check.h"

void fixture_open(struct fixture *f, enum dsp_boundary boundary, int64_t quota, const uint32_t *lengths,
                  uint32_t count, uint32_t quorum)
{
    *f = (struct fixture){
        .config = {
            .boundary = boundary, .quota = quota, .epochs = 1, .optimizer.lr = 0.5, .lease_timeout_s = 10}};
    f->config.streamed = !lengths;
    f->config.stream_timeout_s = 3;
    struct dsp_ledger_setup setup = {&f->config,           quorum, 2, 1, lengths, .length_count = count,
                                     .sample_count = count};
    dsp_ledger_init(&f->ledger, &setup);
    dsp_ledger_apply(&f->ledger, &(struct dsp_event){.kind = DSP_EVENT_LOADED});
}

static void describe(FILE *out, const struct dsp_action *a)
{
    switch (a->kind) {
    case DSP_ACTION_BEGIN_ATTEMPT:
    case DSP_ACTION_REDUCE:
        fprintf(out, "%s s%" PRIu64 ".%u", a->kind == DSP_ACTION_BEGIN_ATTEMPT ? "attempt" : "reduce",
                a->step, a->attempt);
        break;
    case DSP_ACTION_LEASE:
        fprintf(out, "%s w%u s%" PRIu64, (const char *[]){"lease", "grant", "validate"}[a->lease.kind],
                a->worker, a->lease.step);
        for (size_t i = 0; i < a->lease.samples.count; i++)
            fprintf(out, "%s%u%s", i ? " " : " [", a->lease.samples.items[i].id,
                    i + 1 < a->lease.samples.count ? "" : "]");
        break;
    case DSP_ACTION_SCORE:
        fprintf(out, "score s%" PRIu64 " set %zu: %" PRIu64 " samples, loss %g", a->score.step, a->score.set,
                a->score.samples, a->score.loss_sum / a->score.weight);
        break;
    case DSP_ACTION_REQUEST_PUSH:
        fprintf(out, "push w%u s%" PRIu64 ".%u", a->worker, a->step, a->attempt);
        break;
    case DSP_ACTION_REQUEST_NORM:
        fprintf(out, "norm w%u", a->worker);
        break;
    case DSP_ACTION_NOT_FINITE:
    case DSP_ACTION_TOO_SLOW:
        fprintf(out, "%s w%u", a->kind == DSP_ACTION_TOO_SLOW ? "slow" : "not-finite", a->worker);
        break;
    case DSP_ACTION_DROP_SUM:
    case DSP_ACTION_BLAME:
    case DSP_ACTION_CONVICT:
        fprintf(out, "%s w%u (%s)",
                a->kind == DSP_ACTION_DROP_SUM ? "drop"
                : a->kind == DSP_ACTION_BLAME  ? "blame"
                                               : "convict",
                a->worker, (const char *[]){"weight", "loss", "gradient"}[a->finding.measure]);
        break;
    case DSP_ACTION_COMMIT:
    case DSP_ACTION_END:
        fprintf(out, "%s s%" PRIu64, a->kind == DSP_ACTION_COMMIT ? "commit" : "end", a->step);
        break;
    case DSP_ACTION_DROPPED:
    case DSP_ACTION_LOST:
        fprintf(out, "%s %zu", a->kind == DSP_ACTION_LOST ? "lost" : "dropped", a->count);
        break;
    case DSP_ACTION_BEGIN_STEP:
        fprintf(out, "begin s%" PRIu64, a->step);
        break;
    case DSP_ACTION_RELEASE:
        fprintf(out, "release w%u", a->worker);
        break;
    case DSP_ACTION_ABSENT:
    case DSP_ACTION_EVICT:
        fprintf(out, "%s w%u", a->kind == DSP_ACTION_EVICT ? "evict" : "absent", a->worker);
        break;
    }
}

const char *send_event(struct fixture *f, struct dsp_event event)
{
    event.now_s = f->now_s;
    dsp_ledger_apply(&f->ledger, &event);
    f->trace[0] = '\0';
    FILE *out = fmemopen(f->trace, sizeof f->trace, "w");
    for (const struct dsp_action *a; (a = dsp_ledger_next_action(&f->ledger));) {
        fputs(ftell(out) > 0 ? "; " : "", out);
        describe(out, a);
    }
    fclose(out);
    return f->trace;
}

const char *joins(struct fixture *f, uint32_t worker, uint32_t max_tokens, uint32_t max_samples)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_JOINED, .worker = worker,
                                            .caps = {.tokens = max_tokens, .samples = max_samples}});
}

const char *leaves(struct fixture *f, uint32_t worker)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_LEFT, .worker = worker});
}

const char *claims(struct fixture *f, uint32_t worker, uint64_t samples)
{
    enum dsp_event_kind kind = samples ? DSP_EVENT_CLAIMED : DSP_EVENT_STREAM_ENDED;
    return send_event(f, (struct dsp_event){kind, .worker = worker, .claim = {samples, 10 * samples}});
}

const char *validates(struct fixture *f, uint32_t worker, double weight, double loss_sum)
{
    struct dsp_report report = {f->ledger.workers[worker].validation.id, .weight = weight,
                                .loss_sum = loss_sum};
    return send_event(f, (struct dsp_event){DSP_EVENT_REPORTED, .worker = worker, .report = report});
}

const char *ticks(struct fixture *f, double now_s)
{
    f->now_s = now_s;
    return send_event(f, (struct dsp_event){.kind = DSP_EVENT_TICK});
}

const char *pushes(struct fixture *f, uint32_t worker, uint64_t step, uint32_t attempt)
{
    return send_event(
        f, (struct dsp_event){DSP_EVENT_PUSHED, .worker = worker, .step = step, .attempt = attempt});
}

const char *reduced(struct fixture *f, uint64_t step, uint32_t attempt, double squared_norm)
{
    struct dsp_event event = {DSP_EVENT_REDUCED, .step = step, .attempt = attempt,
                              .squared_norm = squared_norm};
    send_event(f, event);
    const struct dsp_ledger *l = &f->ledger;
    DSP_ASSERT(l->worker_count <= DSP_COUNT_OF(f->own_squares));
    double weight = 0;
    for (size_t w = 0; w < l->worker_count; w++)
        weight += l->workers[w].share.weight;
    for (event.kind = DSP_EVENT_NORM; event.worker < l->worker_count; event.worker++) {
        double own = f->own_squares[event.worker], part = l->workers[event.worker].share.weight / weight;
        event.squared_norm = own != 0 ? own : squared_norm * part * part;
        if (l->workers[event.worker].share.norm_is_due)
            send_event(f, event);
    }
    return f->trace;
}

const char *applied(struct fixture *f)
{
    return send_event(f, (struct dsp_event){.kind = DSP_EVENT_UPDATED});
}

static uint64_t runnable_lease(const struct fixture *f, uint32_t worker)
{
    const struct dsp_ledger_worker *a = &f->ledger.workers[worker];
    for (size_t i = 0; i < a->lease_count; i++)
        if (a->leases[i].step == f->ledger.open.plan.step)
            return a->leases[i].id;
    return 0;
}

const char *reports(struct fixture *f, uint32_t worker, struct dsp_report report)
{
    report.lease = runnable_lease(f, worker);
    require(report.lease != 0, "worker %u holds no lease of the open step", worker);
    return send_event(f, (struct dsp_event){DSP_EVENT_REPORTED, .worker = worker, .report = report});
}

const char *try_step(struct fixture *f, double weight, double squared_norm)
{
    const struct dsp_ledger *l = &f->ledger;
    uint64_t step = l->open.plan.step;
    for (uint32_t w = 0; w < l->worker_count; w++)
        while (runnable_lease(f, w))
            reports(f, w,
                    (struct dsp_report){.weight = weight,
                                        .loss_sum = weight,
                                        .seconds = 1,
                                        .transfers = l->workers[w].cost.transfers});
    for (uint32_t w = 0; w < l->worker_count; w++)
        if (l->workers[w].live)
            pushes(f, w, step, l->attempt);
    return reduced(f, step, l->attempt, squared_norm);
}

void finish_step(struct fixture *f, double weight, double squared_norm)
{
    try_step(f, weight, squared_norm);
    assert_contains(f->trace, "commit");
    applied(f);
}
