/* One thread enqueues, and another waits. */
#include <pthread.h>

#include "tests/device/twin.h"

#define ROUNDS 200
#define COUNT 1000

/* Round r adds its ones to the sum, and downloads half of that. */
static struct {
    float ones[COUNT], halves[COUNT];
} rounds[ROUNDS];

static int events[2]; /* A pipe. */
static size_t rounds_right;

static void *wait_for_rounds(void *unused)
{
    void *event;
    for (size_t r = 0; read(events[0], &event, sizeof event) == sizeof event; r++) {
        bool right = device->ops->wait(device, event, &(struct dsp_error){0}) == DSP_OK;
        for (size_t i = 0; i < COUNT; i++) {
            right &= rounds[r].halves[i] == 0.5F * (float)(r + 1);
            rounds[r].ones[i] = NAN; /* It is no longer borrowed. */
        }
        rounds_right += right;
    }
    return unused;
}

TEST(a_thread_waits_for_each_event_while_more_is_enqueued)
{
    struct twin sum = twin_new(device, COUNT, 0);
    struct dsp_error err;
    pthread_t waiter;
    assert_ok(device->sharing->pin(device, rounds, sizeof rounds, &err), &err);
    assert_int_equal(pipe(events), 0);
    assert_int_equal(pthread_create(&waiter, NULL, wait_for_rounds, NULL), 0);
    for (size_t r = 0; r < ROUNDS; r++) {
        for (size_t i = 0; i < COUNT; i++) {
            rounds[r].ones[i] = 1;
            sum.want[i] = (float)(r + 1);
        }
        struct dsp_part part = {rounds[r].ones, DSP_F32, 1};
        struct dsp_device_event *event;
        device->ops->reduce(device,
                            &(struct dsp_reduce){sum.on_device, COUNT, r > 0, &part, .part_count = 1});
        device->ops->download_as(device, rounds[r].halves, DSP_F32, sum.on_device, COUNT, 0.5F);
        assert_ok(device->ops->record(device, &event, &err), &err);
        assert_int_equal(write(events[1], &event, sizeof(void *)), sizeof(void *));
    }
    close(events[1]);
    pthread_join(waiter, NULL);
    close(events[0]);
    assert_int_equal(rounds_right, ROUNDS);
    device->sharing->unpin(device, rounds);
    twin_check(&sum, "sum", 0);
    twin_free(&sum);
}

int run_event_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thread_waits_for_each_event_while_more_is_enqueued),
    };
    return cmocka_run_group_tests_name("events", tests, NULL, NULL);
}
