/* Shared memory and events, on emulated machines that lack things or fail. */
#include "common/device.h"
#include "tests/check.h"
#include "tests/device/emulator/machine.h"

#define MIB ((size_t)1 << 20)

extern const struct dsp_cuda_entry dsp_cuda;

static const struct machine two_gpus = {CUDART_VERSION, 2,
                                        .architectures = {DSP_CUDA_OLDEST, DSP_CUDA_OLDEST}};
static struct dsp_device *gpus[2];
static struct dsp_error err;

/* The build points the device's clock here. Each look at it takes a second, and counts down to closing a
 * file. */
static struct {
    double seconds;
    int looks_to_close, fd;
} fake_clock;

double fake_now_s(void) __asm__("__wrap_dsp_now_s");
double fake_now_s(void)
{
    if (--fake_clock.looks_to_close == 0)
        close(fake_clock.fd);
    return ++fake_clock.seconds;
}

static struct dsp_device *open_gpu(int index)
{
    assert_ok(dsp_cuda.open(index, &gpus[index], &err), &err);
    return gpus[index];
}

/* Starts a machine of two GPUs, and opens the second. */
static struct dsp_device *start(const char *quirk)
{
    machine = two_gpus;
    machine.quirk = quirk;
    return open_gpu(1);
}

static void finish(void)
{
    for (size_t i = 0; i < DSP_COUNT_OF(gpus); i++) {
        if (gpus[i])
            gpus[i]->ops->close(gpus[i]);
        gpus[i] = NULL;
    }
    assert_int_equal(machine.live_objects, 0);
}

static void put(struct dsp_device *d, const struct dsp_shared_memory *m, float value)
{
    d->ops->upload(d, m->memory, &value, sizeof value);
    assert_ok(d->ops->sync(d, &err), &err);
}

static float get(struct dsp_device *d, const struct dsp_shared_memory *m)
{
    float value = 0;
    d->ops->download(d, &value, m->memory, sizeof value);
    assert_ok(d->ops->sync(d, &err), &err);
    return value;
}

enum reach { REFUSED, ELSEWHERE, READS_ONLY, REACHED };

static enum reach try_import(struct dsp_device *creator, struct dsp_device *d)
{
    struct dsp_shared_memory own, imported;
    assert_ok(creator->sharing->create(creator, 4, &own, &err), &err);
    enum reach reach = REFUSED;
    if (d->sharing->import(d, own.fd, own.size, &imported, &err) == DSP_OK) {
        put(creator, &own, 1);
        reach = get(d, &imported) == 1 ? READS_ONLY : ELSEWHERE;
        put(d, &imported, 2);
        struct dsp_part itself = {imported.memory, DSP_F32, 3};
        d->ops->reduce(d, &(struct dsp_reduce){imported.memory, 1, false, &itself, .part_count = 1});
        assert_true(get(d, &imported) == 6);
        float seen = get(creator, &own);
        assert_true(seen == 1 || seen == 6);
        reach = seen == 6 ? REACHED : reach;
    }
    d->sharing->destroy(d, &imported);
    creator->sharing->destroy(creator, &own);
    assert_ok(d->ops->sync(d, &err), &err);
    return reach;
}

TEST(each_quirk_spoils_imports_in_its_own_way)
{
    static const struct {
        const char *quirk;
        enum reach same_gpu, other_gpu;
    } rows[] = {
        {"", REACHED, REACHED},
        {"no-rdma", REACHED, REACHED},
        {"no-peer", REACHED, REFUSED},
        {"no-ipc", REFUSED, REFUSED},
        {"no-vmm", REFUSED, REFUSED},
        {"wrong-ipc", ELSEWHERE, ELSEWHERE},
        {"lost-writes", READS_ONLY, READS_ONLY},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_device *d = start(rows[i].quirk);
        require(try_import(d, d) == rows[i].same_gpu, "'%s', on one GPU", rows[i].quirk);
        require(try_import(open_gpu(0), d) == rows[i].other_gpu, "'%s', between two", rows[i].quirk);
        finish();
    }
}

/* The importer's first GPU is the creator's second. */
static enum dsp_status import_unseen(const char *quirk, int physical_gpu)
{
    struct dsp_shared_memory m;
    start(NULL);
    struct dsp_device *d = physical_gpu == 1 ? gpus[1] : open_gpu(0);
    assert_ok(d->sharing->create(d, 4, &m, &err), &err);
    int fd = dup(m.fd);
    size_t size = m.size;
    d->sharing->destroy(d, &m);
    finish();

    machine.quirk = quirk;
    machine.visible_count = machine.visible[0] = 1;
    d = open_gpu(0);
    enum dsp_status status = d->sharing->import(d, fd, size, &m, &err);
    d->sharing->destroy(d, &m);
    close(fd);
    finish();
    return status;
}

TEST(an_import_goes_by_the_physical_gpu)
{
    assert_int_equal(import_unseen("", 0), DSP_OK);
    assert_int_equal(import_unseen("isolated", 0), DSP_ERR_DEVICE);
    assert_int_equal(import_unseen("no-peer", 0), DSP_ERR_DEVICE);
    assert_int_equal(import_unseen("isolated,no-peer", 1), DSP_OK);
}

TEST(a_gpu_that_cannot_share_gives_ordinary_memory)
{
    struct dsp_device *d = start("no-vmm");
    struct dsp_shared_memory m;
    assert_ok(d->sharing->create(d, 4, &m, &err), &err);
    assert_true(m.fd == -1 && get(d, &m) == 0);
    put(d, &m, 7);
    assert_ok(d->sharing->renew(d, &m, 60, &err), &err);
    assert_true(m.fd == -1 && get(d, &m) == 7);
    d->sharing->destroy(d, &m);
    finish();
}

TEST(running_out_of_memory_does_not_harm_the_device)
{
    static const char *const quirks[] = {"", "no-vmm"};
    for (size_t i = 0; i < DSP_COUNT_OF(quirks); i++) {
        struct dsp_device *d = start(quirks[i]);
        struct dsp_shared_memory m;
        assert_int_equal(d->sharing->create(d, SIZE_MAX, &m, &err), DSP_ERR_MEMORY);
        assert_int_equal(d->sharing->create(d, 50000000000, &m, &err), DSP_ERR_MEMORY);
        assert_string_equal(err.text, "GPU 1: cannot allocate 50.0GB: out of memory");
        assert_null(m.memory);
        assert_ok(d->ops->sync(d, &err), &err);
        finish();
    }
}

static size_t spare_bytes(void)
{
    size_t spare, total;
    assert_int_equal(cudaMemGetInfo(&spare, &total), cudaSuccess);
    return spare;
}

/* A copy of the descriptor stands for another process. */
TEST(a_full_gpu_renews_memory_once_the_others_let_go_of_it)
{
    char directory[] = "/tmp/dsparam-machine-XXXXXX";
    machine = (struct machine){CUDART_VERSION, 1, {DSP_CUDA_OLDEST}, .directory = mkdtemp(directory)};
    struct dsp_device *d = open_gpu(0);
    struct dsp_shared_memory m, imported;
    size_t before = spare_bytes();
    assert_ok(d->sharing->create(d, 3 * MIB, &m, &err), &err);
    assert_ok(d->sharing->import(d, m.fd, m.size, &imported, &err), &err);
    assert_int_equal(spare_bytes(), before - 4 * MIB);
    d->sharing->destroy(d, &imported);
    machine.memory_bytes = ((size_t)16 << 30) - spare_bytes();
    void *address = m.memory;
    put(d, &m, 7);

    fake_clock.fd = dup(m.fd);
    fake_clock.looks_to_close = 4;
    assert_ok(d->sharing->renew(d, &m, 60, &err), &err);
    assert_true(fake_clock.looks_to_close == 0 && m.memory == address && get(d, &m) == 7);

    int kept = dup(m.fd);
    assert_int_equal(d->sharing->renew(d, &m, 0.1, &err), DSP_ERR_MEMORY);
    assert_contains(err.text, "out of memory");
    d->sharing->destroy(d, &m);
    assert_int_equal(spare_bytes(), 0);
    close(kept);
    assert_int_equal(spare_bytes(), 4 * MIB);
    finish();

    (void)spare_bytes();
    DSP_AUTOFREE char *peak = dsp_format("%s/peak-0", directory);
    assert_true(unlink(peak) == 0 && rmdir(directory) == 0);
}

TEST(pinned_memory_makes_nothing_wait_until_its_event)
{
    enum { COUNT = (1 << 21) + 9 }; /* More than is rounded at once. */
    struct dsp_device *d = start(NULL);
    DSP_AUTOFREE float *host = dsp_alloc(COUNT, sizeof *host);
    void *memory;
    assert_ok(d->ops->alloc(d, COUNT * sizeof *host, &memory, &err), &err);
    assert_ok(d->sharing->pin(d, host, COUNT * sizeof *host, &err), &err);
    host[0] = 1;

    long waits = machine.waits;
    struct dsp_device_event *first, *second;
    d->ops->upload(d, memory, host, COUNT * sizeof *host);
    d->ops->reduce(
        d, &(struct dsp_reduce){memory, 1, true, &(struct dsp_part){host, DSP_F32, 2}, .part_count = 1});
    d->ops->download(d, host, memory, COUNT * sizeof *host);
    assert_ok(d->ops->record(d, &first, &err), &err);
    d->ops->download_as(d, host, DSP_F32, memory, COUNT, 5);
    assert_ok(d->ops->record(d, &second, &err), &err);
    assert_true(machine.waits == waits && host[0] == 1);
    assert_ok(d->ops->wait(d, first, &err), &err);
    assert_true(host[0] == 3);
    assert_int_equal(cudaSetDevice(0), cudaSuccess);
    assert_ok(d->ops->wait(d, second, &err), &err);
    assert_true(host[0] == 15 && machine_current_gpu() == 1);

    d->sharing->unpin(d, host);
    d->ops->release(d, memory);
    finish();
}

/* Uses every operation on shared memory and events. If none reports a fault, the result must be right. */
static enum dsp_status use(struct dsp_device *d, struct dsp_shared_memory m[2], bool *fell_back)
{
    static float pinned;
    pinned = 3;
    DSP_TRY(d->sharing->create(d, 4, &m[0], &err));
    *fell_back = m[0].fd < 0;
    if (*fell_back)
        return DSP_OK;
    d->ops->upload(d, m[0].memory, &pinned, sizeof pinned);
    DSP_TRY(d->sharing->renew(d, &m[0], 60, &err));
    DSP_TRY(d->sharing->import(d, m[0].fd, m[0].size, &m[1], &err));
    DSP_TRY(d->sharing->pin(d, &pinned, sizeof pinned, &err));
    d->ops->download_as(d, &pinned, DSP_F32, m[1].memory, 1, 2);
    struct dsp_device_event *event;
    enum dsp_status status = d->ops->record(d, &event, &err);
    assert_int_equal(event != NULL, status == DSP_OK);
    if (event)
        status = d->ops->wait(d, event, &err);
    assert_true(status != DSP_OK || pinned == 6);
    d->sharing->unpin(d, &pinned);
    return status;
}

/* Returns whether a fault was reported, or else create() made do without the call that failed. */
static bool notices_failure(struct dsp_device *d, long call)
{
    struct dsp_shared_memory m[2] = {0};
    bool fell_back = false;
    machine.calls_to_failure = call;
    bool failed = use(d, m, &fell_back) != DSP_OK;
    d->sharing->destroy(d, &m[0]);
    d->sharing->destroy(d, &m[1]);
    return d->ops->sync(d, &err) != DSP_OK || failed || fell_back;
}

static int lowest_free_descriptor(void)
{
    int fd = dup(STDERR_FILENO);
    close(fd);
    return fd;
}

TEST(whichever_call_fails_is_reported_and_nothing_leaks)
{
    struct dsp_device *d = start(NULL);
    long objects = machine.live_objects;
    int descriptor = lowest_free_descriptor();
    for (long call = 1; machine.calls_to_failure <= 0; call++) {
        bool noticed = notices_failure(d, call);
        require(noticed == (machine.calls_to_failure <= 0), "the failure of call %ld went unreported", call);
        assert_int_equal(machine.live_objects, objects);
        assert_int_equal(lowest_free_descriptor(), descriptor);
    }
    finish();
}

TEST(whichever_call_leaves_a_sticky_error_it_stays_and_the_device_closes)
{
    for (long call = 1;; call++) {
        machine = two_gpus;
        machine.failure_sticks = machine.skips_nans = true;
        struct dsp_device *d = open_gpu(1);
        if (!notices_failure(d, call))
            break;
        assert_int_equal(d->ops->sync(d, &err), DSP_ERR_DEVICE);
        finish();
    }
    assert_true(machine.calls_to_failure > 0);
    finish();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_quirk_spoils_imports_in_its_own_way),
        cmocka_unit_test(an_import_goes_by_the_physical_gpu),
        cmocka_unit_test(a_gpu_that_cannot_share_gives_ordinary_memory),
        cmocka_unit_test(running_out_of_memory_does_not_harm_the_device),
        cmocka_unit_test(a_full_gpu_renews_memory_once_the_others_let_go_of_it),
        cmocka_unit_test(pinned_memory_makes_nothing_wait_until_its_event),
        cmocka_unit_test(whichever_call_fails_is_reported_and_nothing_leaks),
        cmocka_unit_test(whichever_call_leaves_a_sticky_error_it_stays_and_the_device_closes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
