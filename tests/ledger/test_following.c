/* The ledger's rules for followers. The simulator has them under faults. */
#include "server/ledger/following.h"
#include "tests/check.h"
#include "tests/ledger/fixture.h"

static const uint32_t ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};

/* Worker 0 is the main worker. It has acknowledged every record, so that only the rules for followers delay a
 * step. */
static const char *follows(struct fixture *f, uint32_t worker, bool in_step)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_JOINED, .worker = worker, .caps = {NO_CAP, 1, false},
                                            .follows = true, .in_step = in_step,
                                            .flow = {.main = worker == 0, .acked_step = UINT64_MAX}});
}

static const char *is_done(struct fixture *f, uint32_t worker, uint64_t step)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_STEP_DONE, .worker = worker, .step = step});
}

static const char *state_is(struct fixture *f, bool blocks, bool saved)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_TRAINING_STATE, .blocks = blocks, .saved = saved});
}

static const char *drains(struct fixture *f, uint32_t worker)
{
    return send_event(f, (struct dsp_event){DSP_EVENT_DRAIN, .worker = worker});
}

/* Each of the followers has a sample of step 1, which is then committed. */
static void run_first_step(struct fixture *f, uint32_t workers, bool update_on_workers)
{
    fixture_open(f, DSP_BOUNDARY_SAMPLES, workers, ones, DSP_COUNT_OF(ones), workers);
    f->config.update_on_workers = update_on_workers;
    for (uint32_t w = 0; w < workers; w++)
        follows(f, w, false);
    assert_contains(f->trace, "begin s1");
    finish_step(f, 1, 1);
}

TEST(a_step_begins_once_the_main_worker_is_done_and_is_pushed_once_all_are)
{
    struct fixture f;
    run_first_step(&f, 2, false);
    assert_string_equal(is_done(&f, 0, 0), ""); /* That is not the last step. */
    assert_string_equal(is_done(&f, 0, 1), "begin s2");
    assert_contains(is_done(&f, 1, 1), "push w0 s2.0; push w1 s2.0");
    dsp_ledger_free(&f.ledger);
}

TEST(another_follower_does_not_begin_a_step)
{
    struct fixture f;
    run_first_step(&f, 2, false);
    assert_string_equal(is_done(&f, 1, 1), "");
    assert_contains(is_done(&f, 0, 1), "begin s2; push w0 s2.0");
    dsp_ledger_free(&f.ledger);
}

TEST(a_follower_that_is_not_done_in_time_is_evicted_and_one_that_waits_for_it_is_not)
{
    struct fixture f;
    run_first_step(&f, 2, true);
    is_done(&f, 1, 1);
    assert_string_equal(ticks(&f, 9.9), "");
    assert_contains(ticks(&f, 10), "evict w0; begin s2");
    assert_int_equal(f.ledger.live_count, 1);
    dsp_ledger_free(&f.ledger);
}

TEST(the_head_keeps_the_workers_between_two_steps_for_as_long_as_it_needs)
{
    struct fixture f;
    run_first_step(&f, 1, true);
    state_is(&f, true, false);
    assert_string_equal(is_done(&f, 0, 1), "");
    assert_string_equal(ticks(&f, 100), "");
    assert_contains(state_is(&f, false, false), "begin s2");
    dsp_ledger_free(&f.ledger);
}

TEST(a_survivor_goes_on_with_the_step_that_it_had_begun)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 1, ones, DSP_COUNT_OF(ones), 1);
    f.config.update_on_workers = true;
    state_is(&f, true, false);
    assert_contains(follows(&f, 0, true), "begin s1");
    assert_contains(f.trace, "push w0 s1.0");
    dsp_ledger_free(&f.ledger);
}

TEST(the_last_worker_to_drain_is_kept_until_its_state_is_saved)
{
    struct fixture f;
    run_first_step(&f, 2, true);
    assert_string_equal(drains(&f, 1), "");
    assert_contains(is_done(&f, 1, 1), "release w1");
    drains(&f, 0);
    assert_string_equal(is_done(&f, 0, 1), "");
    assert_string_equal(state_is(&f, false, true), "release w0");
    dsp_ledger_free(&f.ledger);
}

TEST(a_step_that_no_worker_can_finish_comes_to_rest_after_the_streams_timeout)
{
    struct fixture f;
    fixture_open(&f, DSP_BOUNDARY_SAMPLES, 4, NULL, 0, 1);
    f.config.update_on_workers = true;
    assert_null(strstr(follows(&f, 0, false), "begin"));
    assert_true(dsp_following_is_at_rest(&f.ledger));
    assert_string_equal(claims(&f, 0, 1), "begin s1; grant w0 s1");
    reports(&f, 0, (struct dsp_report){.weight = 1});
    ticks(&f, 2.9);
    assert_false(dsp_following_is_at_rest(&f.ledger));
    assert_true(f.ledger.deadline_s == 3);
    ticks(&f, 3);
    assert_true(dsp_following_is_at_rest(&f.ledger));
    claims(&f, 0, 1);
    assert_false(dsp_following_is_at_rest(&f.ledger));
    dsp_ledger_free(&f.ledger);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_begins_once_the_main_worker_is_done_and_is_pushed_once_all_are),
        cmocka_unit_test(another_follower_does_not_begin_a_step),
        cmocka_unit_test(a_follower_that_is_not_done_in_time_is_evicted_and_one_that_waits_for_it_is_not),
        cmocka_unit_test(the_head_keeps_the_workers_between_two_steps_for_as_long_as_it_needs),
        cmocka_unit_test(a_survivor_goes_on_with_the_step_that_it_had_begun),
        cmocka_unit_test(the_last_worker_to_drain_is_kept_until_its_state_is_saved),
        cmocka_unit_test(a_step_that_no_worker_can_finish_comes_to_rest_after_the_streams_timeout),
    };
    return cmocka_run_group_tests_name("following", tests, NULL, NULL);
}
