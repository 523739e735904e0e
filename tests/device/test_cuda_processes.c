/* Processes that load the emulated module as the programs do, and share its machine. This one never loads it,
 * so each child starts afresh, with the environment that it inherits. */
#include <fcntl.h>
#include <glob.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/device.h"
#include "cpu/cpu.h"
#include "tests/check.h"

static char directory[64];
static struct dsp_error err;

static int set_up(void **state DSP_UNUSED)
{
    strcpy(directory, "/tmp/dsparam-machine-XXXXXX");
    if (!mkdtemp(directory) || chdir(directory) != 0)
        return -1;
    setenv("DSPARAM_EMULATED_MACHINE", directory, true);
    setenv("DSPARAM_EMULATED_FAULTS", directory, true);
    setenv("DSPARAM_EMULATED_GPUS", "16", true);
    unsetenv("DSPARAM_EMULATED_QUIRK");
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("SLURM_LOCALID");
    return 0;
}

static int tear_down(void **state DSP_UNUSED)
{
    glob_t files = {0};
    glob("*", 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++)
        unlink(files.gl_pathv[i]);
    globfree(&files);
    return rmdir(directory);
}

static void touch(const char *name)
{
    close(creat(name, 0600));
}

static bool exists(const char *name)
{
    return access(name, F_OK) == 0;
}

static pid_t start(int (*act)(void))
{
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL); /* cmocka catches it. */
        _exit(act());
    }
    return child;
}

/* Returns what `act` does in a process of its own, or -1 if that crashes. */
static int run(int (*act)(void))
{
    int status;
    pid_t child = start(act);
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static struct dsp_device *open_first(void)
{
    struct dsp_device *d;
    DSP_ASSERT(dsp_device_open_gpu(0, &d, &err) == DSP_OK);
    return d;
}

static int can_open(void)
{
    struct dsp_device *d;
    return dsp_device_open_gpu(0, &d, &err) == DSP_OK;
}

/* A child that has the first GPU, and has sent a word over this socket. It lives until that is closed. */
static int holder_socket[2];

static int hold(const void *word, size_t size)
{
    close(holder_socket[0]);
    return write(holder_socket[1], word, size) != (ssize_t)size || read(holder_socket[1], &(char){0}, 1) != 0;
}

static pid_t start_holder(int (*act)(void), void *word, size_t size)
{
    DSP_ASSERT(socketpair(AF_UNIX, SOCK_STREAM, 0, holder_socket) == 0);
    pid_t holder = start(act);
    close(holder_socket[1]);
    DSP_ASSERT(read(holder_socket[0], word, size) == (ssize_t)size);
    return holder;
}

static void kill_holder(pid_t holder)
{
    DSP_ASSERT(kill(holder, SIGKILL) == 0 && waitpid(holder, NULL, 0) == holder);
    close(holder_socket[0]);
}

TEST(visible_devices_are_read_as_cuda_reads_them)
{
    static const struct {
        const char *list;
        int count;
    } rows[] = {{"", 0},       {"15", 1},   {"2,1", 2}, {"0,2,-1,1", 2},
                {"0,16,1", 1}, {"none", 0}, {"1,1", 0}, {"3,", 1}};
    assert_int_equal(run(dsp_device_gpu_count), 16);
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        setenv("CUDA_VISIBLE_DEVICES", rows[i].list, true);
        require(run(dsp_device_gpu_count) == rows[i].count, "'%s'", rows[i].list);
    }
}

static int are_exclusive(void)
{
    return dsp_device_gpus_are_exclusive();
}

static struct dsp_device_request request = {.open_cpu = dsp_cpu_open};

/* Its log becomes a file of that name. */
static int gets_a_gpu(void)
{
    struct dsp_device *d;
    dup2(creat("log", 0600), STDERR_FILENO);
    DSP_ASSERT(dsp_device_open(&request, &d, &err) == DSP_OK);
    return d->gpu > 0;
}

TEST(a_daemon_leaves_an_exclusive_gpu_to_its_worker)
{
    request.choice = "auto";
    request.shares_gpu = true;
    assert_int_equal(run(are_exclusive), false);
    assert_int_equal(run(gets_a_gpu), true);

    setenv("DSPARAM_EMULATED_QUIRK", "exclusive", true);
    assert_int_equal(run(are_exclusive), true);
    assert_int_equal(run(gets_a_gpu), false);
    assert_false(exists("context-0"));
    char log[512] = "";
    int file = open("log", O_RDONLY);
    assert_true(read(file, log, sizeof log - 1) > 0);
    close(file);
    assert_contains(log, "not a GPU: GPU 0 is in exclusive-process compute mode");

    request.choice = "cuda";
    assert_int_equal(run(gets_a_gpu), true);
    assert_true(exists("context-0"));
    request.choice = "auto";
    request.shares_gpu = false;
    assert_int_equal(run(gets_a_gpu), true);
}

static int hold_gpu(void)
{
    open_first();
    return hold("", 1);
}

TEST(an_exclusive_gpu_takes_one_process_at_a_time)
{
    setenv("DSPARAM_EMULATED_QUIRK", "exclusive", true);
    pid_t holder = start_holder(hold_gpu, &(char){0}, 1);
    assert_int_equal(run(can_open), false);
    setenv("CUDA_VISIBLE_DEVICES", "1,0", true);
    assert_int_equal(run(can_open), true);
    unsetenv("CUDA_VISIBLE_DEVICES");
    kill_holder(holder);
    assert_int_equal(run(can_open), true);
}

static int touch_device_memory(void)
{
    struct dsp_device *d = open_first();
    struct dsp_shared_memory m;
    void *memory;
    float got = 0;
    DSP_ASSERT(d->ops->alloc(d, sizeof got, &memory, &err) == DSP_OK);
    DSP_ASSERT(d->sharing->create(d, sizeof got, &m, &err) == DSP_OK);
    *(float *)memory = 3;
    d->ops->reduce(
        d, &(struct dsp_reduce){m.memory, 1, false, &(struct dsp_part){memory, DSP_F32, 2}, .part_count = 1});
    DSP_ASSERT(d->sharing->renew(d, &m, &err) == DSP_OK);
    *(float *)m.memory += 1;
    d->ops->download(d, &got, m.memory, sizeof got);
    return (int)got;
}

TEST(open_memory_is_the_hosts_to_touch)
{
    setenv("DSPARAM_EMULATED_QUIRK", "open-memory", true);
    assert_int_equal(run(touch_device_memory), 7);
}

/* The fault file goes while work is enqueued. Returns whether the device works then. */
static int outlast_fault(void)
{
    struct dsp_device *d = open_first();
    void *memory;
    DSP_ASSERT(d->ops->alloc(d, 4, &memory, &err) == DSP_OK);
    touch("fail");
    DSP_ASSERT(d->ops->sync(d, &err) == DSP_ERR_DEVICE);
    unlink("fail");
    bool works = d->ops->sync(d, &err) == DSP_OK || can_open();
    d->ops->release(d, memory);
    d->ops->close(d);
    return works;
}

TEST(a_failure_lasts_as_long_as_its_process)
{
    assert_int_equal(run(outlast_fault), false);
    assert_int_equal(run(can_open), true);
}

static int can_open_at_second_try(void)
{
    (void)can_open();
    return can_open();
}

TEST(one_process_takes_a_failure_that_is_meant_for_its_gpu_and_its_program)
{
    touch("fail-once-3");
    touch("fail-once-0-dsparamd");
    assert_int_equal(run(can_open), true);
    setenv("CUDA_VISIBLE_DEVICES", "3", true);
    assert_int_equal(run(dsp_device_gpu_count), 1);
    assert_int_equal(run(can_open_at_second_try), false);
    assert_int_equal(run(can_open), true);

    touch("fail-once-3-test_cuda_processes");
    assert_int_equal(run(can_open_at_second_try), false);
    assert_int_equal(run(can_open), true);
}

#define MACHINE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        MACHINE_TEST(visible_devices_are_read_as_cuda_reads_them),
        MACHINE_TEST(a_daemon_leaves_an_exclusive_gpu_to_its_worker),
        MACHINE_TEST(an_exclusive_gpu_takes_one_process_at_a_time),
        MACHINE_TEST(open_memory_is_the_hosts_to_touch),
        MACHINE_TEST(a_failure_lasts_as_long_as_its_process),
        MACHINE_TEST(one_process_takes_a_failure_that_is_meant_for_its_gpu_and_its_program),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
