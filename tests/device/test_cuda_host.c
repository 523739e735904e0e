/* The CUDA device's host code, on emulated machines that lack things or fail. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/device.h"
#include "tests/check.h"
#include "tests/device/emulator/machine.h"
#include "worker/models/gpt2.h"

#define COUNT 100
#define DRIVER .driver_version = CUDART_VERSION
#define GOOD DSP_CUDA_OLDEST

extern const struct dsp_cuda_entry dsp_cuda;

static const struct machine two_gpus = {DRIVER, .gpu_count = 2, .architectures = {GOOD, GOOD}};

TEST(a_gpu_that_cannot_be_had_is_explained)
{
    static const struct {
        struct machine machine;
        const char *visible;
        int index, count;
        const char *reason;
    } rows[] = {
        {{0}, NULL, 0, 0, "no NVIDIA driver is installed"},
        {{.driver_version = 10020}, NULL, 0, 0, "driver supports CUDA 10.2, and this build needs"},
        {{DRIVER}, NULL, 0, 0, "the NVIDIA driver finds no GPU"},
        {{DRIVER}, "7", 0, 0, "no GPU is visible with CUDA_VISIBLE_DEVICES='7'"},
        {{DRIVER, 2, .architectures = {GOOD, GOOD}}, NULL, 2, 2, "there is no GPU 2; this process sees 2"},
        {{DRIVER, 2, .architectures = {GOOD, 30}},
         NULL,
         1,
         1,
         "GPU 1 (emulated on the CPU) is too old for this build"},
        {{DRIVER, 1, {990}, .lacking_code = 990}, NULL, 0, 1, "rebuild with -Dgpu_architectures=990"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        machine = rows[i].machine;
        if (rows[i].visible)
            setenv("CUDA_VISIBLE_DEVICES", rows[i].visible, true);
        else
            unsetenv("CUDA_VISIBLE_DEVICES");
        struct dsp_device *d;
        struct dsp_error err;
        assert_int_equal(dsp_cuda.open(rows[i].index, &d, &err), DSP_ERR_DEVICE);
        assert_contains(err.text, rows[i].reason);
        assert_int_equal(dsp_cuda.count(), rows[i].count);
    }
}

static struct dsp_device *open_second_gpu(void)
{
    machine = two_gpus;
    struct dsp_device *d;
    struct dsp_error err;
    assert_ok(dsp_cuda.open(1, &d, &err), &err);
    assert_contains(d->name, "cuda:1 (emulated");
    return d;
}

/* Uses every operation. If the device reports no fault, its results must be right. */
static enum dsp_status exercise(struct dsp_device *d, struct dsp_error *err)
{
    void *memory;
    DSP_TRY(d->ops->alloc(d, sizeof(float[4][COUNT]), &memory, err));
    float *params = memory, *sum = params + COUNT, *m = sum + COUNT, *v = m + COUNT;
    float ones[COUNT], copy[COUNT] = {0}, got[COUNT] = {0};
    for (size_t i = 0; i < COUNT; i++)
        ones[i] = 1;
    uint16_t half = 0;
    double squared_norm = 0;
    struct dsp_part part = {ones, DSP_F32, 3};
    struct dsp_span span = {0, COUNT, {DSP_RULE_SGD, .shrink = 1, .rate = 1}};
    struct dsp_span lamb = {0, COUNT, {DSP_RULE_LAMB, .gain1 = 2, .gain2 = 1}};
    struct dsp_norms norms = {0};

    d->ops->upload(d, params, ones, sizeof ones);
    d->ops->reduce(d, &(struct dsp_reduce){sum, COUNT, true, &part, 1, &squared_norm});
    d->ops->lamb_norms(d, &(struct dsp_update){params, m, v, sum, 1, &lamb, .span_count = 1}, &norms);
    d->ops->update(d, &(struct dsp_update){params, NULL, NULL, sum, 1, &span, 1, (float *[]){copy}, 1,
                                           .copy_type = DSP_BF16});
    d->ops->download(d, got, params, sizeof got);
    d->ops->download_as(d, &half, DSP_F16, params, 1, 1);
    d->ops->release(d, memory);
    DSP_TRY(d->ops->sync(d, err));
    DSP_ASSERT(squared_norm == 9 * COUNT && copy[COUNT - 1] == -2 && got[COUNT - 1] == -2 && half == 0xc000);
    DSP_ASSERT(norms.params == COUNT && norms.direction == 4 * COUNT);
    return DSP_OK;
}

/* Returns the device if all went well. */
static void *exercise_on_thread(void *d)
{
    struct dsp_error err;
    return exercise(d, &err) == DSP_OK ? d : NULL;
}

/* A new thread's current GPU is the first. */
TEST(any_thread_may_use_a_device)
{
    struct dsp_device *d = open_second_gpu();
    pthread_t thread;
    void *result = NULL;
    assert_int_equal(pthread_create(&thread, NULL, exercise_on_thread, d), 0);
    pthread_join(thread, &result);
    assert_non_null(result);
    d->ops->close(d);
}

TEST(running_out_of_memory_does_not_harm_the_device)
{
    struct dsp_device *d = open_second_gpu();
    struct dsp_error err;
    void *memory;
    assert_int_equal(d->ops->alloc(d, 500000000000, &memory, &err), DSP_ERR_MEMORY);
    assert_string_equal(err.text, "GPU 1: cannot allocate 500GB: out of memory");
    assert_ok(exercise(d, &err), &err);
    d->ops->close(d);
}

TEST(whichever_call_fails_in_opening_is_reported_and_nothing_leaks)
{
    for (long call = 1;; call++) {
        machine = two_gpus;
        machine.calls_to_failure = call;
        struct dsp_device *d;
        struct dsp_error err;
        if (dsp_cuda.open(1, &d, &err) == DSP_OK) {
            require(machine.calls_to_failure > 0, "the failure of call %ld went unreported", call);
            d->ops->close(d);
            assert_int_equal(machine.live_objects, 0);
            return;
        }
        assert_contains(err.text, "emulated failure");
        assert_int_equal(machine.live_objects, 0);
    }
}

TEST(whichever_call_fails_in_working_is_reported_once)
{
    struct dsp_device *d = open_second_gpu();
    for (long call = 1; machine.calls_to_failure <= 0; call++) {
        machine.calls_to_failure = call;
        struct dsp_error err;
        enum dsp_status status = exercise(d, &err);
        if (machine.calls_to_failure > 0) {
            assert_ok(status, &err);
        } else {
            require(status == DSP_ERR_DEVICE, "the failure of call %ld went unreported", call);
            assert_contains(err.text, "emulated failure");
            assert_ok(exercise(d, &err), &err);
        }
    }
    d->ops->close(d);
    assert_int_equal(machine.live_objects, 0);
}

TEST(whichever_call_leaves_a_sticky_error_it_stays_and_the_device_closes)
{
    bool failed = true;
    for (long call = 1; failed; call++) {
        machine = two_gpus;
        machine.calls_to_failure = call;
        machine.failure_sticks = machine.skips_nans = true;
        struct dsp_device *d;
        struct dsp_error err;
        if (dsp_cuda.open(1, &d, &err) == DSP_OK) {
            failed = exercise(d, &err) != DSP_OK;
            require(failed == (machine.calls_to_failure <= 0), "the failure of call %ld went unreported",
                    call);
            assert_true(!failed || d->ops->sync(d, &err) == DSP_ERR_DEVICE);
            d->ops->close(d);
        }
        assert_int_equal(machine.live_objects, 0);
    }
}

/* Returns whether a process of its own could do that. */
static bool survives(void (*act)(struct dsp_device *d, float *memory))
{
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        signal(SIGSEGV, SIG_DFL); /* cmocka catches it. */
        close(STDERR_FILENO);
        struct dsp_device *d = open_second_gpu();
        struct dsp_error err;
        void *memory;
        if (d->ops->alloc(d, COUNT * sizeof(float), &memory, &err) == DSP_OK)
            act(d, memory);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}

static void clear(struct dsp_device *d, float *memory)
{
    d->ops->reduce(d, &(struct dsp_reduce){memory, .count = COUNT});
    d->ops->sync(d, &(struct dsp_error){0});
}

static void clear_and_touch(struct dsp_device *d, float *memory)
{
    clear(d, memory);
    *(volatile float *)memory = 1;
}

static void clear_host_memory(struct dsp_device *d, float *memory DSP_UNUSED)
{
    clear(d, (float[COUNT]){0});
}

TEST(the_emulator_keeps_the_two_memories_apart)
{
    assert_true(survives(clear));
    assert_false(survives(clear_and_touch));
#if __has_builtin(__builtin_clear_padding)
    assert_false(survives(clear_host_memory));
#else
    (void)clear_host_memory;
#endif
}

TEST(only_models_need_cublas)
{
    struct dsp_device *d = open_second_gpu();
    struct dsp_error err;
    machine.lacks_cublas = true;
    assert_ok(exercise(d, &err), &err);
    assert_int_equal(dsp_cuda.add_layers(d, &err), DSP_ERR_DEVICE);
    assert_contains(err.text, "models need cuBLAS");
    d->ops->close(d);
    assert_int_equal(machine.live_objects, 0);
}

TEST(whichever_call_fails_in_adding_layers_is_reported_and_nothing_leaks)
{
    bool failed = true;
    for (long call = 1; failed; call++) {
        struct dsp_device *d = open_second_gpu();
        struct dsp_error err;
        machine.calls_to_failure = call;
        failed = dsp_cuda.add_layers(d, &err) != DSP_OK;
        require(failed == (machine.calls_to_failure <= 0), "the failure of call %ld went unreported", call);
        d->ops->close(d);
        assert_int_equal(machine.live_objects, 0);
    }
}

static struct {
    struct dsp_device *device;
    struct dsp_weights weights;
    struct dsp_gpt2 *model;
    void *memory;
} tiny;

static int open_model(void **state DSP_UNUSED)
{
    static const struct dsp_gpt2_config config = {{1, 8, 1, 8, 1e-5F, 0.1F, true, DSP_BF16}, 5, 3};
    struct dsp_error err;
    tiny.device = open_second_gpu();
    tiny.weights = (struct dsp_weights){0};
    assert_ok(dsp_cuda.add_layers(tiny.device, &err), &err);
    tiny.model = dsp_gpt2_new(&config, tiny.device, &tiny.weights);
    assert_ok(dsp_weights_allocate(&tiny.weights, tiny.device, true, &tiny.memory, &err), &err);
    assert_ok(dsp_gpt2_reserve(tiny.model, 3, &err), &err);
    assert_ok(dsp_weights_randomize(&tiny.weights, tiny.device, 0, &err), &err);
    return 0;
}

static int close_model(void **state DSP_UNUSED)
{
    machine.calls_to_failure = 0;
    dsp_gpt2_free(tiny.model);
    dsp_weights_free(&tiny.weights);
    tiny.device->ops->release(tiny.device, tiny.memory);
    tiny.device->ops->close(tiny.device);
    return machine.live_objects == 0 ? 0 : -1;
}

static enum dsp_status micro_batch(struct dsp_marks *score, struct dsp_error *err)
{
    struct dsp_text_batch batch = {1, (uint32_t[]){0, 3}, (int32_t[]){1, 2, 3}, (int32_t[]){2, 3, -1}};
    return dsp_gpt2_run(tiny.model, &batch, (struct dsp_pass){true, 1}, score, err);
}

TEST(a_micro_batch_allocates_nothing_and_waits_once)
{
    struct dsp_marks score;
    struct dsp_error err;
    for (int i = 0; i < 2; i++) {
        struct machine before = machine;
        assert_ok(micro_batch(&score, &err), &err);
        assert_int_equal(machine.allocations, before.allocations);
        assert_int_equal(machine.kernel_waits, before.kernel_waits + 1);
    }
}

TEST(whichever_call_fails_in_a_micro_batch_is_reported)
{
    struct dsp_marks want, got = {0};
    struct dsp_error err;
    assert_ok(micro_batch(&want, &err), &err);
    for (long call = 1; machine.calls_to_failure <= 0; call++) {
        machine.calls_to_failure = call;
        bool failed = micro_batch(&got, &err) != DSP_OK;
        require(failed == (machine.calls_to_failure <= 0), "the failure of call %ld went unreported", call);
    }
    assert_true(got.loss_sum == want.loss_sum);
}

/* The head skips a step whose gradient is not finite, so a layer must not hide the cause. */
TEST(a_nan_is_passed_on)
{
    struct dsp_device *d = tiny.device;
    struct dsp_error err;
    for (const struct dsp_named_weight *w = tiny.weights.items + 2;
         w < tiny.weights.items + tiny.weights.count; w++) {
        struct dsp_marks score;
        float value, gradient;
        d->ops->download(d, &value, w->slot->values, sizeof value);
        d->ops->upload(d, w->slot->values, &(float){NAN}, sizeof value);
        d->ops->upload(d, w->slot->gradient, &(float){0}, sizeof value);
        assert_ok(micro_batch(&score, &err), &err);
        d->ops->download(d, &gradient, w->slot->gradient, sizeof value);
        d->ops->upload(d, w->slot->values, &value, sizeof value);
        assert_ok(d->ops->sync(d, &err), &err);
        require(isnan(score.loss_sum) && score.correct == 0 && isnan(gradient), "a NaN in %s was lost",
                w->name);
    }
}

#define MODEL_TEST(name) cmocka_unit_test_setup_teardown(name, open_model, close_model)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_that_cannot_be_had_is_explained),
        cmocka_unit_test(any_thread_may_use_a_device),
        cmocka_unit_test(running_out_of_memory_does_not_harm_the_device),
        cmocka_unit_test(whichever_call_fails_in_opening_is_reported_and_nothing_leaks),
        cmocka_unit_test(whichever_call_fails_in_working_is_reported_once),
        cmocka_unit_test(whichever_call_leaves_a_sticky_error_it_stays_and_the_device_closes),
        cmocka_unit_test(the_emulator_keeps_the_two_memories_apart),
        cmocka_unit_test(only_models_need_cublas),
        cmocka_unit_test(whichever_call_fails_in_adding_layers_is_reported_and_nothing_leaks),
        MODEL_TEST(a_micro_batch_allocates_nothing_and_waits_once),
        MODEL_TEST(whichever_call_fails_in_a_micro_batch_is_reported),
        MODEL_TEST(a_nan_is_passed_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
