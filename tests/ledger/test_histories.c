/* Random histories of workers who join, compute, validate, read streams, push late and leave, played against
 * the real ledger.
 *
 * A "gradient" is here the set of samples in it, as a bit mask, so the shard's sum shows exactly what a
 * commit would have been made of. A failure prints its seed; give that as the argument to replay it. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/random.h"
#include "server/ledger/ledger.h"
#include "tests/check.h"

enum { SAMPLES = 64, WORKERS = 5, EPOCHS = 2, CHECKS = 7, LONGEST = 20, EVENT_LIMIT = 200000 };

struct lease {
    uint64_t id, step, samples;
    bool validation;
    uint64_t local_step;
    bool begins_local_step;
};

struct attempt {
    uint64_t step;
    uint32_t number;
};

struct worker {
    bool live;
    struct lease leases[2 * DSP_MAX_LEASE_DEPTH + 1];
    size_t lease_count;
    uint64_t sum;
    struct attempt asked;   /* Step 0 for none. */
    struct attempt pushing; /* A push on the wire, likewise. */
    uint64_t pushed_sum;
    uint64_t claim; /* Its stream's batch in hand. */
    bool ended;
    struct attempt inspected; /* It owes the norm of its sum, likewise. */
};

struct world {
    uint64_t seed, random;
    uint32_t lengths[SAMPLES + CHECKS];
    struct dsp_config config;
    struct dsp_ledger ledger;
    struct dsp_config calm_config;
    struct dsp_planner calm; /* What the steps would be with no workers to disturb them, and no rounds. */
    struct worker workers[WORKERS];

    struct attempt gathering, reducing;
    uint64_t shard_sum, version;
    bool counted_twice;
    uint64_t poison; /* Samples whose gradient is not finite. */
    uint64_t trained[EPOCHS];
    uint64_t unread, lost; /* Of the samples that all streams read from. */
    uint64_t lost_count, scored_step;
};

#define expect(w, condition) require(condition, "seed %" PRIu64 ": %s", (w)->seed, #condition)

static uint32_t below(struct world *w, uint32_t bound)
{
    return (uint32_t)(dsp_random(&w->random) % bound);
}

static uint64_t mask_of(const struct dsp_samples *samples)
{
    uint64_t mask = 0;
    for (size_t i = 0; i < samples->count; i++)
        mask |= UINT64_C(1) << samples->items[i].id;
    return mask;
}

/* Each worker's local steps are in order, within the round, and together have all its samples. */
static void check_local_steps(struct world *w, const struct dsp_commit *c)
{
    size_t samples = 0;
    for (size_t i = 0; i < c->local_steps.count; i++) {
        const struct dsp_local_step *one = &c->local_steps.items[i];
        expect(w, one->step >= c->plan.step && one->step <= c->plan.last_step && one->samples > 0);
        expect(w, i == 0 || one[-1].worker != one->worker || one[-1].step < one->step);
        samples += one->samples;
    }
    expect(w, samples == c->plan.samples.count && (int64_t)dsp_plan_steps(&c->plan) <= w->config.local.steps);
}

static uint64_t next_calm_step(struct world *w)
{
    struct dsp_plan plan = {0};
    struct dsp_error err;
    assert_ok(dsp_planner_advance(&w->calm, &plan, &err), &err);
    uint64_t samples = mask_of(&plan.samples);
    dsp_samples_free(&plan.samples);
    return samples;
}

static void check_commit(struct world *w)
{
    const struct dsp_commit *c = &w->ledger.commit;
    expect(w, !w->counted_twice && (w->config.streamed || w->shard_sum == mask_of(&c->plan.samples)));
    expect(w, !w->ledger.validation.active || w->ledger.validation.score.step == c->plan.last_step);
    expect(w, c->weight == __builtin_popcountll(w->shard_sum) && c->weight > 0);
    expect(w, (w->trained[c->plan.epoch] & w->shard_sum) == 0);
    expect(w, (c->verdict == DSP_VERDICT_APPLY) == !(w->shard_sum & w->poison));
    w->trained[c->plan.epoch] |= w->shard_sum;
    if (w->config.boundary != DSP_BOUNDARY_MICRO_STEPS && !w->config.streamed) {
        uint64_t planned = 0;
        for (uint64_t i = 0; i < dsp_plan_steps(&c->plan); i++)
            planned |= next_calm_step(w);
        expect(w, planned == w->shard_sum);
    }
    if (w->config.local.steps > 0)
        check_local_steps(w, c);
    for (size_t i = 0; i < WORKERS; i++)
        w->workers[i].sum = 0;
}

static bool is_rest_of_epoch(const struct world *w, const struct dsp_lease *lease)
{
    const struct dsp_ledger *l = &w->ledger;
    struct dsp_cursor end = (lease->step == l->open.plan.step ? &l->open : &l->next)->plan.end;
    return end.position == SAMPLES && end.window_left == 0 &&
           (int64_t)lease->samples.count == SAMPLES % w->config.micro_batch;
}

static void take_lease(struct world *w, struct worker *worker, const struct dsp_lease *lease)
{
    uint64_t samples = mask_of(&lease->samples);
    if (lease->kind == DSP_LEASE_CLAIM) {
        samples = worker->claim;
        worker->claim = 0;
    }
    expect(w, worker->live && samples != 0);
    if (w->config.whole_micro_batches && lease->kind == DSP_LEASE_SAMPLES)
        expect(w, (int64_t)lease->samples.count == w->config.micro_batch || is_rest_of_epoch(w, lease));
    worker->leases[worker->lease_count++] =
        (struct lease){lease->id,         lease->step,
                       samples,           lease->kind == DSP_LEASE_VALIDATION,
                       lease->local_step, lease->begins_local_step};
}

static void send_event(struct world *w, struct dsp_event event)
{
    dsp_ledger_apply(&w->ledger, &event);
    for (const struct dsp_action *a; (a = dsp_ledger_next_action(&w->ledger));) {
        struct worker *worker = &w->workers[a->worker];
        struct attempt attempt = {a->step, a->attempt};
        expect(w, a->kind != DSP_ACTION_EVICT && a->kind != DSP_ACTION_CONVICT);
        if (a->kind == DSP_ACTION_BEGIN_ATTEMPT) {
            w->gathering = attempt;
            w->shard_sum = 0;
            w->counted_twice = false;
        } else if (a->kind == DSP_ACTION_LEASE) {
            take_lease(w, worker, &a->lease);
        } else if (a->kind == DSP_ACTION_SCORE) { /* A sample's loss is its own bit. */
            expect(w, a->score.loss_sum == (1 << CHECKS) - 1 && a->score.step > w->scored_step);
            w->scored_step = a->score.step;
        } else if (a->kind == DSP_ACTION_RELEASE) {
            expect(w, worker->sum == 0 || (w->ledger.paused && !w->config.streamed));
            worker->live = false;
        } else if (a->kind == DSP_ACTION_LOST) {
            w->lost_count += a->count;
        } else if (a->kind == DSP_ACTION_REQUEST_PUSH) {
            worker->asked = attempt;
        } else if (a->kind == DSP_ACTION_REQUEST_NORM) {
            worker->inspected = attempt;
        } else if (a->kind == DSP_ACTION_DROP_SUM) {
            expect(w, worker->sum & w->poison);
            worker->sum = 0;
        } else if (a->kind == DSP_ACTION_REDUCE) {
            w->reducing = attempt;
        } else if (a->kind == DSP_ACTION_COMMIT) {
            expect(w, !w->ledger.paused);
            check_commit(w);
        }
    }
}

static void compute_or_push(struct world *w, uint32_t index)
{
    struct worker *worker = &w->workers[index];
    size_t i = 0;
    while (i < worker->lease_count && worker->leases[i].step != w->version + 1)
        i++;
    if (i < worker->lease_count) {
        struct lease lease = worker->leases[i];
        memmove(&worker->leases[i], &worker->leases[i + 1], (--worker->lease_count - i) * sizeof lease);
        worker->sum |= lease.validation ? 0 : lease.samples;
        struct dsp_report report = {lease.id,
                                    __builtin_popcountll(lease.samples),
                                    lease.validation ? (double)lease.samples : 1,
                                    .seconds = (1 + below(w, 9)) * (w->seed % 2 ? 1 : DSP_LEASE_COVER_S / 20),
                                    .local_step = lease.local_step,
                                    .begins_local_step = lease.begins_local_step};
        send_event(w, (struct dsp_event){DSP_EVENT_REPORTED, .worker = index, .report = report});
    } else if (worker->asked.step == w->version + 1 && !worker->pushing.step) {
        worker->pushing = worker->asked;
        worker->pushed_sum = worker->sum;
        worker->asked.step = 0;
    }
}

static void deliver_push(struct world *w, uint32_t index)
{
    struct worker *worker = &w->workers[index];
    struct attempt stamp = worker->pushing;
    worker->pushing.step = 0;
    if (stamp.step == w->gathering.step && stamp.number == w->gathering.number) {
        w->counted_twice |= (w->shard_sum & worker->pushed_sum) != 0;
        w->shard_sum |= worker->pushed_sum;
    }
    send_event(w, (struct dsp_event){DSP_EVENT_PUSHED, .worker = index, .step = stamp.step,
                                     .attempt = stamp.number});
}

static void read_stream(struct world *w, uint32_t index)
{
    struct worker *worker = &w->workers[index];
    for (uint32_t count = 1 + below(w, 3); count > 0; count--) {
        worker->claim |= w->unread & -w->unread;
        w->unread &= w->unread - 1;
    }
    uint64_t samples = (uint64_t)__builtin_popcountll(worker->claim);
    worker->ended = samples == 0;
    send_event(w, (struct dsp_event){worker->ended ? DSP_EVENT_STREAM_ENDED : DSP_EVENT_CLAIMED,
                                     .worker = index, .claim = {samples, 9 * samples}});
}

static void leave(struct world *w, uint32_t index)
{
    struct worker *worker = &w->workers[index];
    worker->live = false;
    w->lost |= worker->sum | worker->claim;
    for (size_t i = 0; i < worker->lease_count; i++)
        w->lost |= worker->leases[i].validation ? 0 : worker->leases[i].samples;
    send_event(w, (struct dsp_event){DSP_EVENT_LEFT, .worker = index});
}

static void do_something(struct world *w)
{
    uint32_t index = below(w, WORKERS), dice = below(w, 100);
    struct worker *worker = &w->workers[index];
    if (below(w, w->ledger.paused ? 20 : 200) == 0) {
        send_event(w, (struct dsp_event){.kind = w->ledger.paused ? DSP_EVENT_UNPAUSE : DSP_EVENT_PAUSE});
    } else if (worker->live && below(w, 100) == 0 && !w->config.whole_micro_batches) {
        send_event(w, (struct dsp_event){DSP_EVENT_LIMITED, .worker = index,
                                         .limit = {below(w, 3 * LONGEST), below(w, 4)}});
    } else if (!worker->live && dice < 10) {
        /* The first can hold any sample. Later ones may not, and the job must then wait for one that can. */
        uint32_t tokens = w->ledger.max_token_cap ? 1 + below(w, 3 * LONGEST) : LONGEST;
        struct dsp_caps caps = {tokens, 1 + below(w, 6), dice % 2};
        if (w->config.whole_micro_batches)
            caps = (struct dsp_caps){w->config.micro_batch * LONGEST, w->config.micro_batch, caps.padded};
        *worker = (struct worker){.live = true};
        send_event(w, (struct dsp_event){DSP_EVENT_JOINED, .worker = index, .caps = caps});
    } else if (worker->live && dice < 2) {
        leave(w, index);
    } else if (worker->live && dice < 3) {
        send_event(w, (struct dsp_event){DSP_EVENT_DRAIN, .worker = index});
    } else if (worker->live && dice < 20 && w->config.streamed && !worker->claim && !worker->ended) {
        read_stream(w, index);
    } else if (worker->live && dice < 50) {
        compute_or_push(w, index);
    } else if (worker->live && dice < 80 && worker->pushing.step) {
        deliver_push(w, index);
    } else if (worker->live && dice < 80 && worker->inspected.step) {
        struct attempt stamp = worker->inspected;
        worker->inspected.step = 0;
        send_event(w, (struct dsp_event){DSP_EVENT_NORM, .worker = index, .step = stamp.step,
                                         .attempt = stamp.number,
                                         .squared_norm = worker->sum & w->poison ? NAN : 1});
    } else if (dice >= 90 && w->reducing.step) {
        struct attempt stamp = w->reducing;
        w->reducing.step = 0;
        send_event(w, (struct dsp_event){DSP_EVENT_REDUCED, .step = stamp.step, .attempt = stamp.number,
                                         .squared_norm = w->shard_sum & w->poison ? NAN : 1});
    } else if (dice >= 80 && w->ledger.applying) {
        w->version = w->ledger.commit.plan.last_step;
        send_event(w, (struct dsp_event){.kind = DSP_EVENT_UPDATED});
    }
}

static void play(uint64_t seed)
{
    static const uint32_t largest_quota[] = {
        [DSP_BOUNDARY_TOKENS] = 200, [DSP_BOUNDARY_SAMPLES] = 20, [DSP_BOUNDARY_MICRO_STEPS] = 4};
    struct world world = {.seed = seed, .random = seed}, *w = &world;
    w->config =
        (struct dsp_config){.boundary = seed % 3, .epochs = EPOCHS, .seed = (int64_t)seed, .shuffle = true};
    w->config.quota = 1 + below(w, largest_quota[w->config.boundary]);
    for (size_t i = 0; i < SAMPLES + CHECKS; i++)
        w->lengths[i] = 1 + below(w, LONGEST);
    w->config.streamed = below(w, 3) == 0;
    if (!w->config.streamed && w->config.boundary != DSP_BOUNDARY_TOKENS && below(w, 3) == 0) {
        w->config.whole_micro_batches = true;
        w->config.micro_batch = 2 + below(w, 5);
        if (w->config.boundary == DSP_BOUNDARY_SAMPLES)
            w->config.quota = w->config.micro_batch * (1 + below(w, 6));
    }
    w->config.group_by_length = below(w, 2);
    w->config.eval_every = below(w, 4);
    w->config.stream_timeout_s = 1; /* The clock stands still, so nothing is given up on. */
    w->unread = UINT64_MAX;
    w->poison = below(w, 2) ? UINT64_C(1) << below(w, SAMPLES) : 0;
    w->calm_config = w->config;
    if (!w->config.streamed && w->config.boundary != DSP_BOUNDARY_MICRO_STEPS && below(w, 2) == 0) {
        w->config.local.steps = 1 + below(w, 6);
        w->config.log_samples = true;
    }
    static const uint32_t set_sizes[] = {CHECKS};
    struct dsp_ledger_setup setup = {&w->config,
                                     1 + below(w, 3),
                                     .tensor_count = 1,
                                     .push_parts = 1,
                                     .lengths = w->lengths,
                                     .length_count = SAMPLES + CHECKS,
                                     .sample_count = w->config.streamed ? 0 : SAMPLES,
                                     .set_sizes = set_sizes,
                                     .set_count = 1};
    dsp_ledger_init(&w->ledger, &setup);
    send_event(w, (struct dsp_event){.kind = DSP_EVENT_LOADED});
    dsp_planner_init(&w->calm, &w->calm_config, w->lengths, SAMPLES);

    for (int i = 0; i < EVENT_LIMIT && w->ledger.state != DSP_LEDGER_ENDED; i++)
        do_something(w);
    expect(w, w->ledger.state == DSP_LEDGER_ENDED && w->ledger.failure.code == DSP_OK);
    expect(w, w->scored_step == (w->config.eval_every ? w->ledger.committed : 0));
    if (w->config.streamed)
        expect(w, w->trained[0] == ~w->lost && w->lost_count == (uint64_t)__builtin_popcountll(w->lost));
    else
        expect(w, w->trained[0] == UINT64_MAX && w->trained[1] == UINT64_MAX);
    dsp_planner_free(&w->calm);
    dsp_ledger_free(&w->ledger);
}

static uint64_t first_seed, seed_count = 3000;

TEST(every_sample_is_committed_once_in_the_step_of_a_calm_run)
{
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++)
        play(seed);
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = 1;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_sample_is_committed_once_in_the_step_of_a_calm_run),
    };
    return cmocka_run_group_tests_name("histories", tests, NULL, NULL);
}
