/* Usage: twin cpu | wide | MODULE [PEER_GPU]. The first takes its SIMD level from DSPARAM_SIMD. */
#include "tests/device/twin.h"

#include <dlfcn.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/random.h"
#include "cpu/cpu.h"
#include "cpu/simd/kernels.h"

#define EXIT_SKIP 77
#define GUARD ((size_t)32)

#define AROUND(n) (n) - 1, (n), (n) + 1
const size_t awkward_counts[] = {
    AROUND(1),    AROUND(4),    AROUND(8),    AROUND(16),      AROUND(32),      AROUND(128),
    AROUND(1024), AROUND(2048), AROUND(4096), AROUND(1 << 16), AROUND(1 << 18),
};
const size_t awkward_count_count = DSP_COUNT_OF(awkward_counts);

struct dsp_device *device;
static const char *subject;
static const struct dsp_cuda_entry *cuda;
static int own_gpu;

float random_float(void)
{
    static uint64_t state;
    return (float)(dsp_random(&state) >> 40) * 0x1p-23F - 1;
}

void sync_device(struct dsp_device *d)
{
    struct dsp_error err;
    assert_ok(d->ops->sync(d, &err), &err);
}

static size_t bytes_with_guards(const struct twin *t)
{
    return (t->lead + t->count + GUARD) * sizeof(float);
}

struct twin twin_new(struct dsp_device *d, size_t count, size_t skew)
{
    struct twin t = {.owner = d, .count = count, .lead = GUARD + skew};
    struct dsp_error err;
    void *memory;
    assert_ok(d->ops->alloc(d, bytes_with_guards(&t), &memory, &err), &err);
    float *values = dsp_alloc(1, bytes_with_guards(&t));
    for (size_t i = 0; i < t.lead + count + GUARD; i++)
        values[i] = random_float();
    t.on_device = (float *)memory + t.lead;
    t.want = values + t.lead;
    twin_upload(&t);
    return t;
}

void twin_free(struct twin *t)
{
    t->owner->ops->release(t->owner, t->on_device - t->lead);
    free(t->want - t->lead);
}

void twin_upload(const struct twin *t)
{
    t->owner->ops->upload(t->owner, t->on_device - t->lead, t->want - t->lead, bytes_with_guards(t));
    sync_device(t->owner);
}

void twin_check(const struct twin *t, const char *name, double tolerance)
{
    float *all = dsp_alloc(1, bytes_with_guards(t)), *got = all + t->lead;
    t->owner->ops->download(t->owner, all, t->on_device - t->lead, bytes_with_guards(t));
    sync_device(t->owner);
    for (ptrdiff_t i = -(ptrdiff_t)t->lead; i < (ptrdiff_t)(t->count + GUARD); i++) {
        bool inside = i >= 0 && (size_t)i < t->count;
        require(got[i] == t->want[i] || (inside && is_close(got[i], t->want[i], tolerance, tolerance)),
                "%s[%td] is %.9g, not %.9g (%zu elements, skew %zu)", name, i, got[i], t->want[i], t->count,
                t->lead - GUARD);
    }
    free(all);
}

static enum dsp_status try_open(unsigned threads, struct dsp_device **out, struct dsp_error *err)
{
    if (cuda)
        return cuda->open(own_gpu, out, err);
    if (strcmp(subject, "wide") == 0)
        return dsp_cpu_open_at(&dsp_simd_wide, threads, out, err);
    return dsp_cpu_open(threads, out, err);
}

struct dsp_device *open_device(unsigned threads)
{
    struct dsp_device *d;
    struct dsp_error err;
    assert_ok(try_open(threads, &d, &err), &err);
    return d;
}

int gpu_count(void)
{
    return cuda->count();
}

pid_t start_peer(int gpu, int *socket)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    DSP_AUTOFREE char *index = dsp_format("%d", gpu);
    pid_t peer;
    assert_int_equal(posix_spawn(&peer, "/proc/self/exe", &files, NULL,
                                 (char *[]){"twin", (char *)subject, index, NULL}, environ),
                     0);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    *socket = ends[0];
    return peer;
}

int main(int argc, char **argv)
{
    DSP_ASSERT(argc == 2 || argc == 3);
    subject = argv[1];
    own_gpu = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    if (strstr(subject, ".so")) {
        void *module = dlopen(subject, RTLD_NOW);
        cuda = module ? dlsym(module, DSP_CUDA_ENTRY) : NULL;
        if (!cuda) {
            puts(dlerror());
            return EXIT_FAILURE;
        }
    }

    struct dsp_error err;
    if (try_open(2, &device, &err) != DSP_OK) {
        bool absent = cuda && cuda->count() == 0;
        printf("%s: %s\n", absent ? "skipped" : "failed", err.text);
        return absent ? EXIT_SKIP : EXIT_FAILURE;
    }
    if (argc == 3)
        return serve_as_peer();
    printf("testing %s\n", device->name);
    int failures = run_memory_tests() + run_convert_tests() + run_reduce_tests() + run_merge_tests() +
                   run_update_tests() + run_repeat_tests();
    if (device->sharing)
        failures += run_sharing_tests() + run_shared_memory_tests() + run_event_tests();
    device->ops->close(device);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
