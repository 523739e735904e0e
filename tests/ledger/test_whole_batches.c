/* dsparam.whole_micro_batches in the ledger. test_histories.c has it under random faults. */
#include "tests/check.h"
#include "tests/ledger/fixture.h"

enum { SAMPLES = 400, SIZE = 4 };

static void open_whole(struct fixture *f, int64_t quota, uint32_t quorum)
{
    static uint32_t ones[SAMPLES];
    for (size_t i = 0; i < SAMPLES; i++)
        ones[i] = 1;
    fixture_open(f, DSP_BOUNDARY_SAMPLES, quota, ones, SAMPLES, quorum);
    f->config.whole_micro_batches = true;
    f->config.micro_batch = SIZE;
    f->config.lease_timeout_s = INFINITY;
}

/* Runs the open step on a clock, and counts each worker's micro-batches. */
static void run_step(struct fixture *f, const double seconds[2], uint32_t counts[2])
{
    const struct dsp_ledger *l = &f->ledger;
    uint64_t step = l->open.plan.step;
    double due_s[2] = {f->now_s + seconds[0], f->now_s + seconds[1]};
    counts[0] = counts[1] = 0;
    for (;;) {
        bool busy[2] = {dsp_ledger_leases_in(&l->workers[0], step),
                        dsp_ledger_leases_in(&l->workers[1], step)};
        if (!busy[0] && !busy[1])
            break;
        uint32_t w = busy[1] && (!busy[0] || due_s[1] < due_s[0]);
        assert_int_equal(l->workers[w].leases[0].samples.count, SIZE);
        f->now_s = fmax(f->now_s, due_s[w]);
        due_s[w] = f->now_s + seconds[w];
        reports(f, w, (struct dsp_report){.weight = SIZE, .loss_sum = SIZE, .seconds = seconds[w]});
        counts[w]++;
    }
    finish_step(f, SIZE, 1);
}

TEST(a_faster_worker_runs_more_micro_batches_and_not_larger_ones)
{
    static const struct {
        int64_t quota;
        double seconds[2];
        uint32_t counts[2];
    } rows[] = {{8, {1, 1.2}, {1, 1}}, {32, {1, 3}, {6, 2}}, {8, {1, 5}, {2, 0}}};
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct fixture f;
        open_whole(&f, rows[i].quota, 2);
        joins(&f, 0, NO_CAP, SIZE);
        joins(&f, 1, NO_CAP, SIZE);
        uint32_t counts[2];
        for (int step = 0; step < 6; step++)
            run_step(&f, rows[i].seconds, counts);
        require(counts[0] == rows[i].counts[0] && counts[1] == rows[i].counts[1], "row %zu: %u and %u", i,
                counts[0], counts[1]);
        dsp_ledger_free(&f.ledger);
    }
}

TEST(a_limit_from_an_earlier_run_does_not_shrink_them)
{
    struct fixture f;
    open_whole(&f, 8, 1);
    assert_contains(
        send_event(&f, (struct dsp_event){DSP_EVENT_JOINED, .caps = {NO_CAP, SIZE, false}, .limit = {0, 3}}),
        "lease w0 s1 [0 1 2 3]; lease w0 s1 [4 5 6 7]");
    dsp_ledger_free(&f.ledger);
}

static bool holds(const struct dsp_samples *batch, uint32_t id)
{
    assert_int_equal(batch->count, SIZE);
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].id == id)
            return true;
    return false;
}

TEST(a_sample_that_crashes_every_worker_ends_the_job_without_being_leased_alone)
{
    struct fixture f;
    open_whole(&f, 12, 1);
    for (int crashes = 0; f.ledger.state != DSP_LEDGER_ENDED; crashes++) {
        assert_true(crashes < 3 * DSP_CRASHES_TO_FAIL);
        joins(&f, 0, NO_CAP, SIZE);
        while (!holds(&f.ledger.workers[0].leases[0].samples, 6))
            reports(&f, 0, (struct dsp_report){.weight = SIZE, .seconds = 1});
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_SUSPECTS_BEGUN});
        send_event(&f, (struct dsp_event){.kind = DSP_EVENT_CRASHED});
    }
    assert_contains(f.ledger.failure.text, "the micro-batch with sample ");
    dsp_ledger_free(&f.ledger);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_faster_worker_runs_more_micro_batches_and_not_larger_ones),
        cmocka_unit_test(a_limit_from_an_earlier_run_does_not_shrink_them),
        cmocka_unit_test(a_sample_that_crashes_every_worker_ends_the_job_without_being_leased_alone),
    };
    return cmocka_run_group_tests_name("whole_batches", tests, NULL, NULL);
}
