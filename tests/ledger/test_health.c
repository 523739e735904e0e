/* How the ledger deals with workers that crash, return wrong sums or are too slow. */
#include "server/ledger/rank.h"
#include "tests/check.h"
#include "tests/ledger/fixture.h"

static const uint32_t ones[4096] = {[0 ... 4095] = 1};
static const struct dsp_report plain = {.weight = 1, .loss_sum = 1, .seconds = 1};

/* Each worker gets one sample of a step. */
static void start(struct fixture *f, uint32_t workers)
{
    fixture_open(f, DSP_BOUNDARY_SAMPLES, workers, ones, DSP_COUNT_OF(ones), workers);
    for (uint32_t n = 0; n < workers; n++)
        joins(f, n, NO_CAP, 1);
}

static void run_steps(struct fixture *f, int count)
{
    while (count-- > 0)
        finish_step(f, 1, 1);
}

/* Runs the open step, in which only the workers of that bit mask have a sum that is not finite. */
static const char *spoil(struct fixture *f, unsigned workers)
{
    for (size_t n = 0; n < DSP_COUNT_OF(f->own_squares); n++)
        f->own_squares[n] = workers >> n & 1 ? NAN : 1;
    try_step(f, 1, workers ? NAN : 1);
    memset(f->own_squares, 0, sizeof f->own_squares);
    return f->trace;
}

TEST(a_sum_that_is_sound_elsewhere_convicts_its_worker)
{
    struct fixture f;
    start(&f, 2);
    assert_string_equal(spoil(&f, 2),
                        "not-finite w1; drop w1 (gradient); attempt s1.1; lease w0 s1 [1]; push w0 s1.1");
    assert_contains(spoil(&f, 0), "convict w1 (gradient); commit s1");
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_APPLY);
    assert_int_equal(f.ledger.commit.amount.samples, 2);
    dsp_ledger_free(&f.ledger);
}

TEST(a_worker_that_is_known_to_be_healthy_has_the_last_word_on_a_sample)
{
    struct fixture f;
    start(&f, 3);
    run_steps(&f, DSP_STEPS_TO_TRUST);
    assert_contains(spoil(&f, 4), "drop w2");
    assert_contains(spoil(&f, 1), "not-finite w0; commit");
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_NOT_FINITE);
    assert_int_equal(f.ledger.live_count, 3);
    dsp_ledger_free(&f.ledger);
}

TEST(a_newcomer_has_not)
{
    struct fixture f;
    start(&f, 3);
    assert_contains(spoil(&f, 4), "drop w2");
    assert_contains(spoil(&f, 1), "drop w0");
    assert_contains(spoil(&f, 0), "convict w0 (gradient); convict w2 (gradient); commit s1");
    dsp_ledger_free(&f.ledger);
}

TEST(nothing_is_run_again_if_every_sum_is_bad)
{
    struct fixture f;
    start(&f, 3);
    assert_contains(spoil(&f, 7), "not-finite w2; commit s1");
    dsp_ledger_free(&f.ledger);
}

TEST(the_job_waits_rather_than_skip_a_step_for_a_worker_on_probation)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, 9, 1);
    send_event(&f, (struct dsp_event){DSP_EVENT_JOINED, .caps = {NO_CAP, 1, false}, .on_probation = true});
    assert_string_equal(spoil(&f, 1), "not-finite w0; convict w0 (gradient); attempt s1.1");

    /* But only once, or a bad sample would stop the job for good. */
    send_event(&f, (struct dsp_event){DSP_EVENT_JOINED, .caps = {NO_CAP, 1, false}, .on_probation = true});
    assert_contains(spoil(&f, 1), "not-finite w0; commit s1");
    dsp_ledger_free(&f.ledger);
}

TEST(a_worker_that_has_run_the_samples_of_a_crash_is_checked_like_any_other)
{
    struct fixture f;
    start(&f, 3);
    run_steps(&f, DSP_STEPS_TO_TRUST);
    assert_contains(send_event(&f, (struct dsp_event){DSP_EVENT_CRASHED, .worker = 2}), "lease w0");
    assert_contains(spoil(&f, 1), "drop w0");
    dsp_ledger_free(&f.ledger);
}

/* Worker 1 overflows at every scale from 2^16 down to 2^12. Returns the trace of the last of those steps. */
static const char *overflow_alone(struct fixture *f, double its_weight)
{
    fixture_open(f, DSP_BOUNDARY_SAMPLES, 2, ones, DSP_COUNT_OF(ones), 2);
    f->ledger.loss_scale = (struct dsp_loss_scale){65536, .window = 1000, .hysteresis = 1, .min_scale = 1};
    joins(f, 0, NO_CAP, 1);
    joins(f, 1, NO_CAP, 1);
    for (;; applied(f)) {
        reports(f, 1, (struct dsp_report){.weight = its_weight, .seconds = 1});
        if (!strstr(spoil(f, 2), "commit") || f->ledger.commit.loss_scale == 4096)
            return f->trace;
    }
}

TEST(overflows_are_ordinary_until_a_peer_has_had_eight_times_the_headroom)
{
    struct fixture f;
    assert_contains(overflow_alone(&f, 1), "drop w1");
    assert_true(f.ledger.loss_scale.scale == 65536.0 / 8);
    dsp_ledger_free(&f.ledger);

    assert_contains(overflow_alone(&f, 32), "commit s5");
    dsp_ledger_free(&f.ledger);
}

TEST(a_stream_that_keeps_having_steps_skipped_is_evicted)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_MICRO_STEPS, 1, NULL, 0, 2);
    joins(&f, 0, NO_CAP, 1);
    joins(&f, 1, NO_CAP, 1);
    for (int step = 1; step <= 3; step++) {
        claims(&f, 0, 1);
        claims(&f, 1, 1);
        spoil(&f, 2);
        assert_contains(f.trace, step < 3 ? "commit" : "convict w1");
        if (step < 3)
            applied(&f);
    }
    assert_contains(spoil(&f, 0), "commit s3");
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_APPLY);
    dsp_ledger_free(&f.ledger);
}

TEST(a_sum_that_is_merely_far_is_named_once_that_has_happened_three_times)
{
    struct fixture f;
    start(&f, 2);
    run_steps(&f, 1);
    f.own_squares[0] = 0.25;
    f.own_squares[1] = 0.25 * 50 * 50;
    for (int times = 1; times <= 3; times++) {
        try_step(&f, 1, f.own_squares[1]);
        assert_int_equal(strstr(f.trace, "blame w1 (gradient); commit") != NULL, times == 3);
        applied(&f);
    }
    dsp_ledger_free(&f.ledger);
}

TEST(so_is_a_worker_whose_gradient_is_nothing)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 24, ones, DSP_COUNT_OF(ones), 3);
    for (uint32_t n = 0; n < 3; n++)
        joins(&f, n, NO_CAP, 8);
    f.own_squares[2] = 1e-30;
    run_steps(&f, 2);
    assert_contains(try_step(&f, 1, 1), "blame w2 (gradient); commit");
    dsp_ledger_free(&f.ledger);
}

TEST(suspects_wait_for_a_worker_that_has_run_something)
{
    struct fixture f;
    start(&f, 2);
    reports(&f, 0, plain);
    assert_contains(send_event(&f, (struct dsp_event){DSP_EVENT_CRASHED, .worker = 1}), "lease w0 s1 [1]");
    joins(&f, 1, NO_CAP, 1);
    joins(&f, 2, NO_CAP, 1);

    /* Now the newcomers are all there is, and first get the sample that is above suspicion. */
    assert_contains(leaves(&f, 0), "lease w1 s1 [0]; lease w2 s1 [1]");
    dsp_ledger_free(&f.ledger);
}

TEST(workers_that_die_together_do_not_convict_the_sample_that_is_passed_between_them)
{
    struct fixture f;
    start(&f, 9);
    run_steps(&f, 1);
    for (uint32_t n = 1; n < 9; n++)
        reports(&f, n, plain);
    for (uint32_t n = 0; n < 9; n++)
        send_event(&f, (struct dsp_event){DSP_EVENT_CRASHED, .worker = n});
    for (uint32_t id = 0; id < 18; id++)
        assert_in_range(f.ledger.crash_counts[id], 0, 1);
    dsp_ledger_free(&f.ledger);
}

/* Steps of 100 samples, each of which takes any worker 10 ms. Returns how many steps worker 1 had a share in.
 */
static int run_with_transfers(struct fixture *f, double transfers_s, int steps, uint64_t *its_samples)
{
    fixture_open(f, DSP_BOUNDARY_SAMPLES, 100, ones, DSP_COUNT_OF(ones), 2);
    f->config.epochs = 1000;
    joins(f, 0, NO_CAP, NO_CAP);
    send_event(f, (struct dsp_event){DSP_EVENT_JOINED, .worker = 1, .caps = {NO_CAP, NO_CAP, false},
                                     .transfers = {.pull_s = transfers_s / 2, .push_s = transfers_s / 2}});
    const struct dsp_ledger *l = &f->ledger;
    int shares = 0;
    while (steps-- > 0) {
        double step_s = 0;
        for (uint32_t n = 0; n < 2; n++) {
            const struct dsp_ledger_worker *w = &l->workers[n];
            while (dsp_ledger_leases_in(w, l->open.plan.step) > 0)
                reports(f, n,
                        (struct dsp_report){.weight = 1,
                                            .seconds = 0.01 * (double)w->leases[0].samples.count,
                                            .transfers = w->cost.transfers});
            step_s = fmax(step_s, w->share.busy_s + (n == 1 && w->share.micro_steps ? transfers_s : 0));
        }
        shares += l->workers[1].share.micro_steps > 0;
        *its_samples = l->workers[1].share.amount.samples;
        f->now_s += step_s;
        finish_step(f, 1, 1);
    }
    return shares;
}

TEST(a_share_shrinks_by_the_time_that_transfers_take)
{
    struct fixture f;
    uint64_t samples;
    assert_int_equal(run_with_transfers(&f, 0.4, 10, &samples), 10);
    assert_int_equal(samples, 30); /* Both are then done after 0.7 s. */
    dsp_ledger_free(&f.ledger);
}

TEST(a_worker_that_would_slow_the_step_costs_one_percent_in_trials)
{
    struct fixture f;
    uint64_t samples;
    int shares = run_with_transfers(&f, 4, 1000, &samples);
    assert_in_range(shares, 2, 4);
    assert_true(f.now_s < 1000 * 1.011);
    assert_contains(leaves(&f, 0), "lease w1");
    dsp_ledger_free(&f.ledger);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sum_that_is_sound_elsewhere_convicts_its_worker),
        cmocka_unit_test(a_worker_that_is_known_to_be_healthy_has_the_last_word_on_a_sample),
        cmocka_unit_test(a_newcomer_has_not),
        cmocka_unit_test(nothing_is_run_again_if_every_sum_is_bad),
        cmocka_unit_test(the_job_waits_rather_than_skip_a_step_for_a_worker_on_probation),
        cmocka_unit_test(a_worker_that_has_run_the_samples_of_a_crash_is_checked_like_any_other),
        cmocka_unit_test(overflows_are_ordinary_until_a_peer_has_had_eight_times_the_headroom),
        cmocka_unit_test(a_stream_that_keeps_having_steps_skipped_is_evicted),
        cmocka_unit_test(a_sum_that_is_merely_far_is_named_once_that_has_happened_three_times),
        cmocka_unit_test(so_is_a_worker_whose_gradient_is_nothing),
        cmocka_unit_test(suspects_wait_for_a_worker_that_has_run_something),
        cmocka_unit_test(workers_that_die_together_do_not_convict_the_sample_that_is_passed_between_them),
        cmocka_unit_test(a_share_shrinks_by_the_time_that_transfers_take),
        cmocka_unit_test(a_worker_that_would_slow_the_step_costs_one_percent_in_trials),
    };
    return cmocka_run_group_tests_name("health", tests, NULL, NULL);
}
