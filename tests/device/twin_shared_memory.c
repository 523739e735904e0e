/* Memory that one process creates, and another imports. The creator is a worker, and this process its daemon.
 */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "tests/device/twin.h"

/* The memory has a gradient of this many elements, and then as many parameters. */
#define COUNT 5003

enum order { ORDER_RENEW, ORDER_SHOW_PARAMS };

struct peer {
    pid_t process;
    int socket;
    int fd; /* These two are from its last offer. */
    size_t size;
};

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static void send_offer(struct dsp_shared_memory *m)
{
    union control control = {
        .header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &m->fd, sizeof m->fd);
    struct msghdr message = {.msg_iov = &(struct iovec){&m->size, sizeof m->size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    assert_int_equal(sendmsg(STDIN_FILENO, &message, 0), sizeof m->size);
}

static void receive_offer(struct peer *p)
{
    union control control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&p->size, sizeof p->size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    assert_int_equal(recvmsg(p->socket, &message, MSG_CMSG_CLOEXEC), sizeof p->size);
    memcpy(&p->fd, CMSG_DATA(&control.header), sizeof p->fd);
}

int serve_as_peer(void)
{
    static float values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = (float)i;
    struct dsp_shared_memory m;
    struct dsp_error err;
    assert_ok(device->sharing->create(device, 2 * sizeof values, &m, &err), &err);
    float *gradient = m.memory; /* It must outlast a renewal. */
    device->ops->upload(device, gradient, values, sizeof values);
    sync_device(device);
    send_offer(&m);
    for (enum order order; read(STDIN_FILENO, &order, sizeof order) == sizeof order;) {
        if (order == ORDER_RENEW) {
            assert_ok(device->sharing->renew(device, &m, 60, &err), &err);
            send_offer(&m);
        } else {
            device->ops->download(device, values, gradient + COUNT, sizeof values);
            sync_device(device);
            assert_int_equal(write(STDIN_FILENO, values, sizeof values), sizeof values);
        }
    }
    device->sharing->destroy(device, &m);
    sync_device(device);
    device->ops->close(device);
    return EXIT_SUCCESS;
}

static void give(const struct peer *p, enum order order)
{
    assert_int_equal(write(p->socket, &order, sizeof order), sizeof order);
}

/* Returns its wait status. */
static int end_peer(const struct peer *p)
{
    int status;
    close(p->socket);
    assert_int_equal(waitpid(p->process, &status, 0), p->process);
    return status;
}

static void skip_unless_shareable(void)
{
    struct dsp_shared_memory m;
    struct dsp_error err;
    assert_ok(device->sharing->create(device, 1, &m, &err), &err);
    bool shareable = m.fd >= 0;
    device->sharing->destroy(device, &m);
    if (!shareable)
        skip();
}

/* The peer is on the last GPU that this one can reach, so that a machine with several tests their links. */
static struct peer meet_peer(struct dsp_shared_memory *theirs)
{
    skip_unless_shareable();
    for (int gpu = gpu_count() - 1;; gpu--) {
        struct peer p = {0};
        struct dsp_error err;
        p.process = start_peer(gpu, &p.socket);
        receive_offer(&p);
        if (device->sharing->import(device, p.fd, p.size, theirs, &err) == DSP_OK)
            return p;
        require(gpu > 0, "%s", err.text);
        print_message("passing over GPU %d: %s\n", gpu, err.text);
        close(p.fd);
        assert_int_equal(end_peer(&p), 0);
    }
}

/* Enqueues a step that makes each parameter `factor` times its gradient. */
static void step(const struct dsp_shared_memory *theirs, const struct twin *sum, float factor)
{
    struct dsp_part gradient = {theirs->memory, DSP_F32, factor};
    struct dsp_span keep = {0, COUNT, {.kind = DSP_RULE_KEEP}};
    float *params = (float *)theirs->memory + COUNT;
    device->ops->reduce(device,
                        &(struct dsp_reduce){sum->on_device, COUNT, false, &gradient, .part_count = 1});
    device->ops->update(device, &(struct dsp_update){sum->on_device, .spans = &keep, .span_count = 1,
                                                     .copies = &params, .copy_count = 1});
    for (size_t i = 0; i < COUNT; i++)
        sum->want[i] = factor * (float)i;
}

static void check_peer(const struct peer *p, float factor)
{
    static float params[COUNT];
    give(p, ORDER_SHOW_PARAMS);
    assert_int_equal(recv(p->socket, params, sizeof params, MSG_WAITALL), sizeof params);
    for (size_t i = 0; i < COUNT; i++)
        require(params[i] == factor * (float)i, "the peer's parameter %zu is %g", i, params[i]);
}

TEST(created_memory_is_zero_even_if_it_was_used_before)
{
    static const size_t sizes[] = {0, 1000, 1000, (2 << 20) + 1};
    for (size_t i = 0; i < DSP_COUNT_OF(sizes); i++) {
        struct dsp_shared_memory m;
        struct dsp_error err;
        assert_ok(device->sharing->create(device, sizes[i], &m, &err), &err);
        assert_true(m.size >= sizes[i] && (uintptr_t)m.memory % 64 == 0);
        assert_true(m.fd == -1 || fcntl(m.fd, F_GETFD) == FD_CLOEXEC);
        DSP_AUTOFREE char *got = memset(dsp_alloc(m.size, 1), 1, m.size);
        device->ops->download(device, got, m.memory, m.size);
        sync_device(device);
        for (size_t at = 0; at < m.size; at++)
            require(got[at] == 0, "byte %zu of %zu is %d", at, m.size, got[at]);
        device->ops->upload(device, m.memory, memset(got, 1, m.size), m.size);
        int fd = m.fd;
        device->sharing->destroy(device, &m);
        assert_int_equal(fcntl(fd, F_GETFD), -1);
        device->sharing->destroy(device, &m);
    }
    device->sharing->destroy(device, &(struct dsp_shared_memory){0});
    sync_device(device);
}

TEST(a_gradient_comes_from_another_process_and_parameters_go_back)
{
    struct dsp_shared_memory theirs, again;
    struct dsp_error err;
    struct peer p = meet_peer(&theirs);
    struct twin sum = twin_new(device, COUNT, 0);
    assert_ok(device->sharing->import(device, p.fd, p.size, &again, &err), &err);
    assert_int_equal(close(p.fd), 0);
    step(&theirs, &sum, 2);
    device->sharing->destroy(device, &theirs);
    check_peer(&p, 2);
    step(&again, &sum, 3);
    device->sharing->destroy(device, &again);
    check_peer(&p, 3);
    assert_int_equal(end_peer(&p), 0);
    twin_check(&sum, "sum", 0);
    twin_free(&sum);
}

/* A daemon hears of a worker's end only after it. */
static void outlive(bool killed)
{
    struct dsp_shared_memory theirs;
    struct peer p = meet_peer(&theirs);
    struct twin sum = twin_new(device, COUNT, 0);
    close(p.fd);
    step(&theirs, &sum, 2);
    if (killed)
        assert_int_equal(kill(p.process, SIGKILL), 0);
    assert_int_equal(end_peer(&p), killed ? SIGKILL : 0);
    twin_check(&sum, "sum", 0);
    step(&theirs, &sum, 3);
    device->ops->copy(device, sum.on_device, (float *)theirs.memory + COUNT, sizeof(float[COUNT]));
    device->sharing->destroy(device, &theirs);
    twin_check(&sum, "params", 0);
    twin_free(&sum);
}

TEST(imported_memory_outlives_its_creator)
{
    outlive(true);
    outlive(false);
}

TEST(renewed_memory_keeps_its_values_and_is_out_of_an_old_importers_reach)
{
    struct dsp_shared_memory old, fresh;
    struct dsp_error err;
    struct peer p = meet_peer(&old);
    struct twin sum = twin_new(device, COUNT, 0);
    close(p.fd);
    step(&old, &sum, 2);
    sync_device(device);

    give(&p, ORDER_RENEW);
    receive_offer(&p);
    step(&old, &sum, 5);
    twin_check(&sum, "sum", 0);
    check_peer(&p, 2);

    assert_ok(device->sharing->import(device, p.fd, p.size, &fresh, &err), &err);
    close(p.fd);
    step(&fresh, &sum, 3);
    device->sharing->destroy(device, &fresh);
    device->sharing->destroy(device, &old);
    check_peer(&p, 3);
    assert_int_equal(end_peer(&p), 0);
    twin_free(&sum);
}

TEST(importing_what_is_not_memory_does_the_device_no_harm)
{
    struct dsp_shared_memory m;
    struct dsp_error err;
    int fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    assert_int_equal(device->sharing->import(device, fd, 2 << 20, &m, &err), DSP_ERR_DEVICE);
    assert_contains(err.text, "cannot reach another process's memory");
    assert_null(m.memory);
    assert_int_equal(close(fd), 0);
    sync_device(device);
}

int run_shared_memory_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(created_memory_is_zero_even_if_it_was_used_before),
        cmocka_unit_test(a_gradient_comes_from_another_process_and_parameters_go_back),
        cmocka_unit_test(imported_memory_outlives_its_creator),
        cmocka_unit_test(renewed_memory_keeps_its_values_and_is_out_of_an_old_importers_reach),
        cmocka_unit_test(importing_what_is_not_memory_does_the_device_no_harm),
    };
    return cmocka_run_group_tests_name("shared memory", tests, NULL, NULL);
}
