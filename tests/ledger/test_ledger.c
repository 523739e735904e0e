/* The ledger's rules, one story each. */
#include "server/ledger/stats.h"
#include "tests/check.h"
#include "tests/ledger/fixture.h"

static const uint32_t ones[64] = {[0 ... 63] = 1};
static const struct dsp_report plain = {.weight = 1, .loss_sum = 1, .seconds = 1};

/* Steps of two samples, and two workers who take one at a time. */
static void start_pair(struct fixture *f)
{
    fixture_open(f, DSP_BOUNDARY_SAMPLES, 2, ones, 4, 2);
    assert_string_equal(joins(f, 0, NO_CAP, 1), "");
    assert_string_equal(joins(f, 1, NO_CAP, 1),
                        "attempt s1.0; lease w0 s1 [0]; lease w1 s1 [1]; push w0 s1.0; push w1 s1.0; "
                        "lease w0 s2 [2]; lease w1 s2 [3]");
}

TEST(a_step_closes_when_all_is_reported_and_pushed_in_any_order)
{
    struct fixture f;
    start_pair(&f);
    assert_string_equal(reports(&f, 0, plain), "");
    assert_string_equal(pushes(&f, 0, 1, 0), "");
    assert_string_equal(pushes(&f, 1, 1, 0), "");
    assert_string_equal(reports(&f, 1, plain), "reduce s1.0");
    assert_string_equal(reduced(&f, 1, 0, 4), "commit s1; attempt s2.0; push w0 s2.0; push w1 s2.0");
    assert_string_equal(applied(&f), "");
    finish_step(&f, 1, 4);
    assert_string_equal(f.trace, "end s2");
    assert_int_equal(f.ledger.workers[1].micro_steps_total, 2);
    dsp_ledger_free(&f.ledger);
}

TEST(the_sum_is_divided_once_by_the_whole_weight_and_clipped_once)
{
    static const struct {
        double clip, scale;
    } rows[] = {{0, 0.01}, {10, 0.01}, {1, 0.01 / (3 + 1e-6)}};
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct fixture f;
        start_pair(&f);
        f.config.clip_norm = rows[i].clip;
        reports(&f, 0, (struct dsp_report){.weight = 1, .loss_sum = 4});
        reports(&f, 1, (struct dsp_report){.weight = 99, .loss_sum = 196});
        finish_step(&f, 0, 300 * 300);
        const struct dsp_commit *c = &f.ledger.commit;
        assert_true(c->weight == 100 && c->loss == 2 && c->grad_norm == 3);
        assert_true(is_close(c->scale, rows[i].scale, 1e-12, 0));
        dsp_ledger_free(&f.ledger);
    }
}

TEST(a_micro_batch_without_targets_counts_its_samples_and_not_its_loss)
{
    struct fixture f;
    start_pair(&f);
    reports(&f, 0, (struct dsp_report){.weight = 0, .loss_sum = NAN});
    finish_step(&f, 2, 1);
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_APPLY);
    assert_int_equal(f.ledger.commit.plan.samples.count, 2);
    assert_true(f.ledger.commit.loss == 1);
    dsp_ledger_free(&f.ledger);
}

TEST(a_skipped_step_uses_up_its_samples_and_no_update)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, 3, 1);
    joins(&f, 0, NO_CAP, 1);
    finish_step(&f, 0, 0);
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_NO_TARGETS);
    finish_step(&f, 1, INFINITY);
    assert_int_equal(f.ledger.commit.verdict, DSP_VERDICT_NOT_FINITE);
    finish_step(&f, 1, 1);
    assert_int_equal(f.ledger.commit.update, 1);
    assert_string_equal(f.trace, "end s3");
    assert_int_equal(f.ledger.failure.code, DSP_OK);
    dsp_ledger_free(&f.ledger);
}

TEST(only_an_unbroken_run_of_bad_gradients_fails_the_job)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, 64, 1);
    joins(&f, 0, NO_CAP, 1);
    for (int step = 1; step <= 2 * DSP_MAX_SKIPS; step++)
        finish_step(&f, 1, step == DSP_MAX_SKIPS ? 1 : NAN);
    assert_string_equal(f.trace, "end s50");
    assert_contains(f.ledger.failure.text, "not been finite for 25 steps");
    dsp_ledger_free(&f.ledger);
}

TEST(a_tensor_is_used_if_any_committed_micro_batch_used_it)
{
    struct fixture f;
    start_pair(&f);
    reports(&f, 0, (struct dsp_report){.weight = 1, .used = (uint8_t[]){1, 1}});
    leaves(&f, 0);
    reports(&f, 1, (struct dsp_report){.weight = 1, .used = (uint8_t[]){0, 0}});
    reports(&f, 1, (struct dsp_report){.weight = 1, .used = (uint8_t[]){0, 1}});
    finish_step(&f, 0, 1);
    assert_memory_equal(f.ledger.commit.used, ((uint8_t[]){0, 1}), 2);
    dsp_ledger_free(&f.ledger);
}

TEST(a_lost_worker_voids_the_attempt_and_only_its_samples_are_run_again)
{
    struct fixture f;
    start_pair(&f);
    reports(&f, 0, plain);
    reports(&f, 1, plain);
    pushes(&f, 0, 1, 0);
    assert_string_equal(pushes(&f, 1, 1, 0), "reduce s1.0");
    assert_string_equal(leaves(&f, 1), "attempt s1.1; lease w0 s1 [1]; push w0 s1.1");
    assert_string_equal(reduced(&f, 1, 0, 4), "");
    assert_string_equal(pushes(&f, 0, 1, 0), "");
    assert_string_equal(reports(&f, 0, plain), "lease w0 s2 [3]");
    assert_string_equal(pushes(&f, 0, 1, 1), "reduce s1.1");
    assert_contains(reduced(&f, 1, 1, 4), "commit s1");
    assert_true(f.ledger.commit.weight == 2);
    dsp_ledger_free(&f.ledger);
}

TEST(losing_a_worker_with_no_share_in_the_step_voids_nothing)
{
    struct fixture f;
    start_pair(&f);
    assert_string_equal(joins(&f, 2, NO_CAP, 1), "");
    assert_string_equal(leaves(&f, 2), "");
    dsp_ledger_free(&f.ledger);
}

TEST(with_no_worker_left_the_job_waits_for_another)
{
    struct fixture f;
    start_pair(&f);
    leaves(&f, 0);
    leaves(&f, 1);
    assert_true(isinf(f.ledger.deadline_s));
    assert_contains(joins(&f, 0, NO_CAP, 8), "lease w0 s1 [0 1]; push w0 s1.2");
    dsp_ledger_free(&f.ledger);
}

TEST(a_workers_clock_runs_only_while_it_has_something_to_do)
{
    struct fixture f;
    start_pair(&f);
    f.now_s = 9;
    finish_step(&f, 1, 1);
    reports(&f, 0, plain);
    pushes(&f, 0, 2, 0);
    assert_true(f.ledger.deadline_s == 19);
    assert_string_equal(ticks(&f, 18.9), "");
    assert_string_equal(ticks(&f, 19), "evict w1; attempt s2.1; lease w0 s2 [3]; push w0 s2.1");
    assert_true(f.ledger.deadline_s == 29);
    f.now_s = 100;
    assert_string_equal(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_WOKE}), "");
    assert_true(f.ledger.deadline_s == 110);
    dsp_ledger_free(&f.ledger);
}

TEST(a_report_that_cannot_be_true_evicts)
{
    /* Worker 0 holds lease 1, and lease 3 of the next step. */
    static const struct dsp_report rows[] = {
        {.lease = 2}, {.lease = 3}, {.lease = 99}, {.lease = 1, .weight = -1}, {.lease = 1, .weight = NAN}};
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct fixture f;
        start_pair(&f);
        assert_contains(send_event(&f, (struct dsp_event){DSP_EVENT_REPORTED, .report = rows[i]}),
                        "evict w0");
        dsp_ledger_free(&f.ledger);
    }
}

TEST(stopping_waits_for_the_update_and_drops_the_open_step)
{
    struct fixture f;
    start_pair(&f);
    for (uint32_t w = 0; w < 2; w++) {
        reports(&f, w, plain);
        pushes(&f, w, 1, 0);
    }
    reduced(&f, 1, 0, 1);
    assert_string_equal(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_STOP}), "");
    assert_string_equal(applied(&f), "end s1");
    assert_string_equal(reports(&f, 0, plain), "");
    dsp_ledger_free(&f.ledger);
}

TEST(a_long_sample_goes_to_a_worker_that_can_hold_it)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 3, (uint32_t[]){3, 9, 8}, 3, 2);
    joins(&f, 0, 8, NO_CAP);
    assert_contains(joins(&f, 1, 9, NO_CAP), "lease w0 s1 [2]; lease w1 s1 [1]");
    leaves(&f, 1);
    assert_int_equal(f.ledger.state, DSP_LEDGER_RUNNING);
    assert_contains(joins(&f, 1, 16, NO_CAP), "lease w1 s1 [1]");
    dsp_ledger_free(&f.ledger);
}

TEST(a_sample_that_no_worker_could_ever_hold_is_named)
{
    for (enum dsp_boundary boundary = DSP_BOUNDARY_SAMPLES; boundary <= DSP_BOUNDARY_MICRO_STEPS;
         boundary++) {
        struct fixture f;
        fixture_open(&f, boundary, 3, (uint32_t[]){3, 9, 8}, 3, 1);
        assert_contains(joins(&f, 0, 8, NO_CAP), "end s0");
        assert_contains(f.ledger.failure.text, "sample 1 has length 9, and no worker takes more than 8");
        dsp_ledger_free(&f.ledger);
    }
}

TEST(a_micro_steps_boundary_gives_every_worker_its_micro_steps_at_its_own_size)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_MICRO_STEPS, 2, ones, 10, 2);
    joins(&f, 0, NO_CAP, 3);
    assert_string_equal(joins(&f, 1, NO_CAP, 1),
                        "attempt s1.0; lease w0 s1 [0 1 2]; lease w1 s1 [3]; lease w0 s1 [4 5 6]; "
                        "lease w1 s1 [7]; push w0 s1.0; push w1 s1.0");
    finish_step(&f, 1, 1);
    assert_int_equal(f.ledger.commit.micro_steps, 4);
    finish_step(&f, 1, 1);
    assert_int_equal(f.ledger.commit.plan.samples.count, 2);
    assert_string_equal(f.trace, "end s2");
    dsp_ledger_free(&f.ledger);
}

TEST(shares_follow_speed)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 20, ones, 60, 2);
    joins(&f, 0, NO_CAP, NO_CAP);
    joins(&f, 1, NO_CAP, NO_CAP);
    reports(&f, 0, (struct dsp_report){.weight = 1, .seconds = 1});
    reports(&f, 1, (struct dsp_report){.weight = 1, .seconds = 4});
    finish_step(&f, 1, 1);
    assert_int_equal(f.ledger.workers[0].leases[1].samples.count, 16);
    assert_int_equal(f.ledger.workers[1].leases[1].samples.count, 4);
    dsp_ledger_free(&f.ledger);
}

/* Each share is 10.33 samples. */
TEST(what_rounding_leaves_over_joins_the_last_lease)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 31, ones, 31, 3);
    joins(&f, 0, NO_CAP, NO_CAP);
    joins(&f, 1, NO_CAP, NO_CAP);
    assert_contains(joins(&f, 2, NO_CAP, NO_CAP), "push w0 s1.0");
    for (size_t n = 0; n < 3; n++) {
        assert_int_equal(f.ledger.workers[n].lease_count, 1);
        assert_int_equal(f.ledger.workers[n].leases[0].samples.count, 10 + (n == 2));
    }
    dsp_ledger_free(&f.ledger);
}

/* By speed, they would have 7 samples and 9. */
TEST(on_a_network_nearly_equal_workers_keep_one_full_micro_batch_each)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 16, ones, 48, 2);
    joins(&f, 0, NO_CAP, 8);
    joins(&f, 1, NO_CAP, 8);
    reports(&f, 0, (struct dsp_report){.weight = 1, .seconds = 1.2, .transfers = {.pull_s = 1, .push_s = 1}});
    reports(&f, 1, (struct dsp_report){.weight = 1, .seconds = 1, .transfers = {.pull_s = 1, .push_s = 1}});
    finish_step(&f, 1, 1);
    for (size_t n = 0; n < 2; n++)
        assert_int_equal(f.ledger.workers[n].leases[1].samples.count, 8);
    dsp_ledger_free(&f.ledger);
}

TEST(a_small_share_is_not_taken_for_a_remainder)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 20, ones, 60, 2);
    joins(&f, 0, NO_CAP, NO_CAP);
    joins(&f, 1, NO_CAP, NO_CAP);
    reports(&f, 0, (struct dsp_report){.weight = 1, .seconds = 1});
    reports(&f, 1, (struct dsp_report){.weight = 1, .seconds = 9});
    finish_step(&f, 1, 1);
    assert_int_equal(f.ledger.workers[0].leases[1].samples.count, 18);
    assert_int_equal(f.ledger.workers[1].leases[1].samples.count, 2);
    dsp_ledger_free(&f.ledger);
}

TEST(a_loss_scale_is_divided_out_and_backs_off_without_counting_as_a_fault)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, 64, 1);
    f.ledger.loss_scale =
        (struct dsp_loss_scale){.scale = 0x1p30, .window = 1000, .hysteresis = 1, .min_scale = 1};
    joins(&f, 0, NO_CAP, 1);
    for (int step = 0; step < 28; step++)
        finish_step(&f, 1, INFINITY);
    finish_step(&f, 2, 24 * 24);
    const struct dsp_commit *c = &f.ledger.commit;
    assert_true(c->loss_scale == 4 && c->grad_norm == 3 && c->scale == 0.125 && c->update == 1);
    for (int step = 0; step < 3; step++)
        finish_step(&f, 1, NAN);
    assert_contains(f.ledger.failure.text, "even at the lowest loss scale, 1");
    dsp_ledger_free(&f.ledger);
}

TEST(validation_is_shared_out_survives_a_loss_and_holds_up_the_next_commit)
{
    struct fixture f;
    start_pair(&f);
    f.config.eval_every = 1;
    f.ledger.setup.set_sizes = (uint32_t[]){2, 1};
    f.ledger.setup.set_count = 2;
    finish_step(&f, 1, 1);
    assert_string_equal(validates(&f, 0, 1, 4), "");
    assert_string_equal(leaves(&f, 1), "attempt s2.1; validate w0 s2 [1]; lease w0 s2 [3]; push w0 s2.1");
    reports(&f, 0, plain);
    reports(&f, 0, plain);
    assert_string_equal(pushes(&f, 0, 2, 1), "");
    assert_string_equal(validates(&f, 0, 3, 0), "score s1 set 0: 2 samples, loss 1; validate w0 s2 [2]");
    assert_string_equal(validates(&f, 0, 1, 7), "score s1 set 1: 1 samples, loss 7; reduce s2.1");

    assert_string_equal(reduced(&f, 2, 1, 1), "commit s2; validate w0 s3 [0]");
    applied(&f);
    validates(&f, 0, 1, 1);
    validates(&f, 0, 1, 1);
    assert_string_equal(validates(&f, 0, 1, 5), "score s2 set 1: 1 samples, loss 5; end s2");
    dsp_ledger_free(&f.ledger);
}

static void start_streams(struct fixture *f, enum dsp_boundary boundary, int64_t quota)
{
    fixture_open(f, boundary, quota, NULL, 0, 2);
    joins(f, 0, NO_CAP, NO_CAP);
    assert_string_equal(joins(f, 1, NO_CAP, NO_CAP), "attempt s1.0");
}

TEST(streams_run_micro_steps_of_any_size_and_an_ended_one_stays_until_its_sum_commits)
{
    struct fixture f;
    start_streams(&f, DSP_BOUNDARY_MICRO_STEPS, 2);
    assert_string_equal(claims(&f, 0, 8), "grant w0 s1");
    reports(&f, 0, plain);
    assert_string_equal(claims(&f, 0, 2), "grant w0 s1");
    reports(&f, 0, plain);
    assert_string_equal(claims(&f, 0, 5), "");
    claims(&f, 1, 3);
    reports(&f, 1, plain);
    assert_string_equal(claims(&f, 1, 0), "push w0 s1.0; push w1 s1.0");
    finish_step(&f, 1, 1);
    assert_true(f.ledger.commit.amount.samples == 13 && f.ledger.commit.amount.tokens == 130);
    reports(&f, 0, plain);
    assert_string_equal(claims(&f, 0, 0), "push w0 s2.0");
    finish_step(&f, 1, 1);
    assert_string_equal(f.trace, "end s2");
    dsp_ledger_free(&f.ledger);
}

TEST(under_a_quota_the_oldest_claim_goes_first_and_a_step_ends_with_the_one_that_fills_it)
{
    struct fixture f;
    start_streams(&f, DSP_BOUNDARY_TOKENS, 50);
    assert_string_equal(claims(&f, 0, 4), "grant w0 s1");
    assert_string_equal(claims(&f, 0, 4), "grant w0 s1; push w0 s1.0");
    claims(&f, 1, 5);
    claims(&f, 0, 5);
    finish_step(&f, 1, 1);
    assert_true(f.ledger.workers[0].lease_count == 0 && f.ledger.workers[1].lease_count == 1);
    dsp_ledger_free(&f.ledger);
}

TEST(a_lost_streams_samples_are_counted_and_others_fill_the_step)
{
    struct fixture f;
    start_streams(&f, DSP_BOUNDARY_SAMPLES, 4);
    claims(&f, 0, 1);
    assert_contains(claims(&f, 1, 3), "push w1");
    reports(&f, 0, plain);
    claims(&f, 0, 3);
    assert_string_equal(leaves(&f, 1), "lost 3; attempt s1.1; grant w0 s1; push w0 s1.1");
    finish_step(&f, 1, 1);
    assert_true(f.ledger.commit.amount.samples == 4 && f.ledger.commit.lost_samples == 3);
    dsp_ledger_free(&f.ledger);
}

TEST(a_silent_stream_is_passed_over_only_once_it_keeps_another_waiting)
{
    struct fixture f;
    start_streams(&f, DSP_BOUNDARY_MICRO_STEPS, 1);
    claims(&f, 0, 1);
    reports(&f, 0, plain);
    assert_string_equal(ticks(&f, 100), "");
    claims(&f, 0, 1);
    assert_string_equal(ticks(&f, 102.9), "");
    assert_string_equal(ticks(&f, 103), "absent w1; push w0 s1.0");
    finish_step(&f, 1, 1);
    assert_string_equal(claims(&f, 1, 1), "");
    finish_step(&f, 1, 1);
    assert_string_equal(claims(&f, 0, 1), "grant w0 s3; push w0 s3.0; push w1 s3.0");
    dsp_ledger_free(&f.ledger);
}

TEST(the_last_stream_to_be_lost_gets_a_moment_to_be_replaced)
{
    for (int replaced = 0; replaced < 2; replaced++) {
        struct fixture f;
        start_streams(&f, DSP_BOUNDARY_MICRO_STEPS, 1);
        claims(&f, 0, 0);
        assert_string_equal(leaves(&f, 1), "");
        assert_true(f.ledger.deadline_s == 3);
        if (replaced)
            joins(&f, 1, NO_CAP, NO_CAP);
        assert_string_equal(ticks(&f, 3), replaced ? "" : "end s0");
        dsp_ledger_free(&f.ledger);
    }
}

TEST(a_curriculum_cannot_leave_a_streams_step_short_of_its_tokens)
{
    struct fixture f;
    start_streams(&f, DSP_BOUNDARY_TOKENS, 40);
    f.ledger.open.plan.max_length = 10;
    assert_string_equal(claims(&f, 0, 4), "grant w0 s1");
    claims(&f, 1, 1);
    assert_string_equal(reports(&f, 0, (struct dsp_report){.weight = 1, .tokens = 33}), "grant w1 s1");
    assert_string_equal(reports(&f, 1, plain), "push w0 s1.0; push w1 s1.0");
    dsp_ledger_free(&f.ledger);
}

TEST(a_drained_worker_stays_just_until_what_it_reported_is_committed)
{
    struct fixture f;
    start_pair(&f);
    reports(&f, 0, plain);
    assert_string_equal(send_event(&f, (struct dsp_event){DSP_EVENT_DRAIN, .worker = 0}), "");
    reports(&f, 1, plain);
    pushes(&f, 0, 1, 0);
    pushes(&f, 1, 1, 0);
    assert_string_equal(reduced(&f, 1, 0, 1),
                        "commit s1; release w0; attempt s2.0; lease w1 s2 [2]; push w1 s2.0");
    assert_contains(send_event(&f, (struct dsp_event){DSP_EVENT_DRAIN, .worker = 1}), "release w1");
    dsp_ledger_free(&f.ledger);
}

TEST(a_sample_that_crashes_every_worker_is_singled_out_and_the_innocent_are_not)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 8, ones, 8, 1);
    int crashes = 0;
    for (; f.ledger.state != DSP_LEDGER_ENDED; crashes++) {
        joins(&f, 0, NO_CAP, 4);
        for (bool fatal = false; !fatal;) {
            const struct dsp_samples *running = &f.ledger.workers[0].leases[0].samples;
            for (size_t i = 0; i < running->count; i++)
                fatal |= running->items[i].id == 6;
            if (!fatal)
                reports(&f, 0, plain);
        }
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_SUSPECTS_BEGUN});
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_CRASHED});
    }
    assert_int_equal(crashes, DSP_CRASHES_TO_FAIL);
    assert_contains(f.ledger.failure.text, "sample 6 has brought down");
    dsp_ledger_free(&f.ledger);
}

TEST(a_validation_sample_that_crashes_every_worker_is_singled_out_too)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, 1, 1);
    f.config.eval_every = 1;
    f.ledger.setup.set_sizes = (uint32_t[]){8};
    f.ledger.setup.set_count = 1;
    f.ledger.setup.length_count = 1 + 8;
    joins(&f, 0, NO_CAP, 4);
    finish_step(&f, 1, 1);
    int crashes = 0;
    for (; f.ledger.state != DSP_LEDGER_ENDED && crashes < 100; crashes++) {
        for (bool fatal = false; !fatal;) {
            const struct dsp_samples *running = &f.ledger.workers[0].validation.samples;
            for (size_t i = 0; i < running->count; i++)
                fatal |= running->items[i].id == 6;
            if (!fatal)
                validates(&f, 0, 1, 1);
        }
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_SUSPECTS_BEGUN});
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_CRASHED});
        joins(&f, 0, NO_CAP, 4);
    }
    /* A worker that meets the sample first has not shown itself healthy, and its crash does not count. */
    assert_in_range(crashes, DSP_CRASHES_TO_FAIL, 2 * DSP_CRASHES_TO_FAIL);
    assert_contains(f.ledger.failure.text, "validation sample 6 has brought down");
    dsp_ledger_free(&f.ledger);
}

/* Leaves both workers of start_pair() with only worker 1's push to come. */
static void all_but_the_last_push(struct fixture *f)
{
    start_pair(f);
    reports(f, 0, plain);
    reports(f, 1, plain);
    pushes(f, 0, 1, 0);
}

static const char *checkpoint_blocks(struct fixture *f, bool blocks)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_CHECKPOINT, .blocks = blocks});
}

static const char *flows(struct fixture *f, uint32_t worker, struct dsp_flow_control flow)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_FLOW_CONTROL, .worker = worker, .flow = flow});
}

TEST(a_push_counts_only_when_all_its_parts_are_of_one_attempt)
{
    struct fixture f;
    all_but_the_last_push(&f);
    f.ledger.setup.push_parts = 2;
    pushes(&f, 0, 1, 0);
    assert_string_equal(pushes(&f, 1, 1, 0), "");
    assert_string_equal(pushes(&f, 1, 1, 1), "");
    assert_string_equal(pushes(&f, 1, 1, 0), "reduce s1.0");
    dsp_ledger_free(&f.ledger);
}

TEST(a_checkpoint_delays_the_commit_and_not_the_reduction)
{
    struct fixture f;
    all_but_the_last_push(&f);
    checkpoint_blocks(&f, true);
    assert_string_equal(pushes(&f, 1, 1, 0), "reduce s1.0");
    assert_string_equal(reduced(&f, 1, 0, 16), "");
    assert_contains(checkpoint_blocks(&f, false), "commit s1");
    assert_true(f.ledger.commit.grad_norm == 2);
    dsp_ledger_free(&f.ledger);
}

TEST(a_hold_voids_a_sum_that_waits_for_a_checkpoint)
{
    struct fixture f;
    all_but_the_last_push(&f);
    checkpoint_blocks(&f, true);
    pushes(&f, 1, 1, 0);
    reduced(&f, 1, 0, 1);
    assert_string_equal(flows(&f, 0, (struct dsp_flow_control){.hold = true}),
                        "attempt s1.1; push w0 s1.1; push w1 s1.1");
    assert_string_equal(checkpoint_blocks(&f, false), "");
    pushes(&f, 0, 1, 1);
    assert_string_equal(pushes(&f, 1, 1, 1), "");
    assert_true(isinf(f.ledger.deadline_s));
    assert_string_equal(flows(&f, 0, (struct dsp_flow_control){0}), "reduce s1.1");
    dsp_ledger_free(&f.ledger);
}

TEST(a_commit_waits_until_the_main_worker_has_acknowledged_the_one_before)
{
    struct fixture f;
    start_pair(&f);
    flows(&f, 1, (struct dsp_flow_control){.main = true});
    finish_step(&f, 1, 1);
    reports(&f, 0, plain);
    reports(&f, 1, plain);
    pushes(&f, 0, 2, 0);
    assert_string_equal(pushes(&f, 1, 2, 0), "");
    assert_string_equal(flows(&f, 1, (struct dsp_flow_control){.main = true, .acked_step = 1}),
                        "reduce s2.0");
    dsp_ledger_free(&f.ledger);
}

TEST(a_pause_leases_nothing_commits_nothing_and_times_nobody)
{
    struct fixture f;
    start_pair(&f);
    reports(&f, 0, plain);
    f.now_s = 2;
    assert_string_equal(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_PAUSE}), "");
    assert_true(isinf(f.ledger.deadline_s));
    assert_string_equal(ticks(&f, 1000), "");
    assert_string_equal(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_UNPAUSE}), "");
    assert_true(f.ledger.deadline_s == 1010 && f.ledger.time.opened_s == 998);

    reports(&f, 1, plain);
    pushes(&f, 0, 1, 0);
    assert_string_equal(pushes(&f, 1, 1, 0), "reduce s1.0");
    assert_string_equal(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_PAUSE}), "attempt s1.1");
    assert_string_equal(reduced(&f, 1, 0, 1), "");
    assert_string_equal(send_event(&f, (struct dsp_event){DSP_EVENT_DRAIN, .worker = 1}), "release w1");
    assert_contains(send_event(&f, (struct dsp_event){.kind = DSP_EVENT_UNPAUSE}), "lease w0 s1 [1]");
    dsp_ledger_free(&f.ledger);
}

TEST(a_lower_cap_waits_for_a_step_that_is_not_planned)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 4, ones, 16, 1);
    assert_contains(joins(&f, 0, NO_CAP, 4), "lease w0 s2 [4 5 6 7]");
    send_event(&f, (struct dsp_event){DSP_EVENT_LIMITED, .limit.samples = 1});
    assert_int_equal(dsp_ledger_unplanned_step(&f.ledger), 3);
    for (uint64_t step = 1; step <= 3; step++) {
        finish_step(&f, 1, 1);
        assert_int_equal(f.ledger.commit.micro_steps, step < 3 ? 1 : 4);
    }
    dsp_ledger_free(&f.ledger);
}

TEST(the_straggler_is_whoever_keeps_others_waiting)
{
    struct fixture f;
    start_pair(&f);
    const struct dsp_ledger *l = &f.ledger;
    assert_null(dsp_stats_straggler(l, 5)); /* Both are busy. */
    f.now_s = 1;
    reports(&f, 1, plain);
    pushes(&f, 1, 1, 0);
    assert_ptr_equal(dsp_stats_straggler(l, 4), &l->workers[0]);
    f.now_s = 4;
    finish_step(&f, 1, 1);
    assert_ptr_equal(dsp_stats_straggler(l, 4), &l->workers[0]);
    assert_true(l->workers[1].stats.busy_s == 1 && l->workers[1].stats.all_s == 4);
    dsp_ledger_free(&f.ledger);

    start_pair(&f);
    f.now_s = 4;
    finish_step(&f, 1, 1);
    assert_null(dsp_stats_straggler(l, 4)); /* They were done together. */
    dsp_ledger_free(&f.ledger);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_closes_when_all_is_reported_and_pushed_in_any_order),
        cmocka_unit_test(the_sum_is_divided_once_by_the_whole_weight_and_clipped_once),
        cmocka_unit_test(a_micro_batch_without_targets_counts_its_samples_and_not_its_loss),
        cmocka_unit_test(a_skipped_step_uses_up_its_samples_and_no_update),
        cmocka_unit_test(only_an_unbroken_run_of_bad_gradients_fails_the_job),
        cmocka_unit_test(a_tensor_is_used_if_any_committed_micro_batch_used_it),
        cmocka_unit_test(a_lost_worker_voids_the_attempt_and_only_its_samples_are_run_again),
        cmocka_unit_test(losing_a_worker_with_no_share_in_the_step_voids_nothing),
        cmocka_unit_test(with_no_worker_left_the_job_waits_for_another),
        cmocka_unit_test(a_workers_clock_runs_only_while_it_has_something_to_do),
        cmocka_unit_test(a_report_that_cannot_be_true_evicts),
        cmocka_unit_test(stopping_waits_for_the_update_and_drops_the_open_step),
        cmocka_unit_test(a_long_sample_goes_to_a_worker_that_can_hold_it),
        cmocka_unit_test(a_sample_that_no_worker_could_ever_hold_is_named),
        cmocka_unit_test(a_micro_steps_boundary_gives_every_worker_its_micro_steps_at_its_own_size),
        cmocka_unit_test(shares_follow_speed),
        cmocka_unit_test(what_rounding_leaves_over_joins_the_last_lease),
        cmocka_unit_test(on_a_network_nearly_equal_workers_keep_one_full_micro_batch_each),
        cmocka_unit_test(a_small_share_is_not_taken_for_a_remainder),
        cmocka_unit_test(a_loss_scale_is_divided_out_and_backs_off_without_counting_as_a_fault),
        cmocka_unit_test(validation_is_shared_out_survives_a_loss_and_holds_up_the_next_commit),
        cmocka_unit_test(streams_run_micro_steps_of_any_size_and_an_ended_one_stays_until_its_sum_commits),
        cmocka_unit_test(
            under_a_quota_the_oldest_claim_goes_first_and_a_step_ends_with_the_one_that_fills_it),
        cmocka_unit_test(a_lost_streams_samples_are_counted_and_others_fill_the_step),
        cmocka_unit_test(a_silent_stream_is_passed_over_only_once_it_keeps_another_waiting),
        cmocka_unit_test(the_last_stream_to_be_lost_gets_a_moment_to_be_replaced),
        cmocka_unit_test(a_curriculum_cannot_leave_a_streams_step_short_of_its_tokens),
        cmocka_unit_test(a_drained_worker_stays_just_until_what_it_reported_is_committed),
        cmocka_unit_test(a_sample_that_crashes_every_worker_is_singled_out_and_the_innocent_are_not),
        cmocka_unit_test(a_validation_sample_that_crashes_every_worker_is_singled_out_too),
        cmocka_unit_test(a_push_counts_only_when_all_its_parts_are_of_one_attempt),
        cmocka_unit_test(a_checkpoint_delays_the_commit_and_not_the_reduction),
        cmocka_unit_test(a_hold_voids_a_sum_that_waits_for_a_checkpoint),
        cmocka_unit_test(a_commit_waits_until_the_main_worker_has_acknowledged_the_one_before),
        cmocka_unit_test(a_pause_leases_nothing_commits_nothing_and_times_nobody),
        cmocka_unit_test(a_lower_cap_waits_for_a_step_that_is_not_planned),
        cmocka_unit_test(the_straggler_is_whoever_keeps_others_waiting),
    };
    return cmocka_run_group_tests_name("ledger", tests, NULL, NULL);
}
