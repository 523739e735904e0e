/* Allocating, and moving bytes to and from a device. */
#include <stdlib.h>

#include "tests/device/twin.h"

#define MIB ((size_t)1 << 20)

static char *allocate(size_t bytes)
{
    struct dsp_error err;
    void *memory;
    assert_ok(device->ops->alloc(device, bytes, &memory, &err), &err);
    return memory;
}

static char *random_bytes(size_t count)
{
    char *bytes = dsp_alloc(count, 1);
    for (size_t i = 0; i < count; i++)
        bytes[i] = (char)(127 * random_float());
    return bytes;
}

TEST(new_memory_is_aligned_and_zero_even_if_it_was_used_before)
{
    static const size_t sizes[] = {0, 1, 1000, 1000, 3 * MIB};
    for (size_t i = 0; i < DSP_COUNT_OF(sizes); i++) {
        char *memory = allocate(sizes[i]), *junk = random_bytes(sizes[i]), *got = random_bytes(sizes[i]);
        assert_int_equal((uintptr_t)memory % 64, 0);
        device->ops->download(device, got, memory, sizes[i]);
        device->ops->upload(device, memory, junk, sizes[i]);
        sync_device(device);
        for (size_t at = 0; at < sizes[i]; at++)
            require(got[at] == 0, "byte %zu of %zu is %d", at, sizes[i], got[at]);
        device->ops->release(device, memory);
        free(got);
        free(junk);
    }
}

TEST(memory_may_be_released_unused)
{
    device->ops->release(device, allocate(1000));
    device->ops->release(device, NULL);
    sync_device(device);
}

/* Up and down again at an odd address, with no sync() between. */
TEST(bytes_come_back_as_they_went)
{
    static const size_t sizes[] = {0, 1, MIB - 1, MIB, MIB + 1, 4 * MIB, 9 * MIB + 1};
    for (size_t i = 0; i < DSP_COUNT_OF(sizes); i++) {
        size_t size = sizes[i];
        char *memory = allocate(size + 2), *sent = random_bytes(size), *got = random_bytes(size + 3);
        char guard = got[size + 2];
        device->ops->upload(device, memory + 1, sent, size);
        device->ops->download(device, got, memory, size + 2);
        sync_device(device);
        require(memcmp(got + 1, sent, size) == 0, "%zu bytes came back changed", size);
        require(got[0] == 0 && got[size + 1] == 0, "an upload of %zu bytes wrote outside them", size);
        require(got[size + 2] == guard, "a download of %zu bytes wrote past them", size + 2);
        device->ops->release(device, memory);
        free(got);
        free(sent);
    }
}

TEST(operations_run_in_order_through_host_memory_too)
{
    struct twin from = twin_new(device, 100, 0), to = twin_new(device, 100, 0);
    float relay[100] = {0};
    device->ops->download(device, relay, from.on_device, sizeof relay);
    device->ops->upload(device, to.on_device, relay, sizeof relay);
    memcpy(to.want, from.want, sizeof relay);
    twin_check(&to, "to", 0);
    twin_free(&to);
    twin_free(&from);
}

int run_memory_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_memory_is_aligned_and_zero_even_if_it_was_used_before),
        cmocka_unit_test(memory_may_be_released_unused),
        cmocka_unit_test(bytes_come_back_as_they_went),
        cmocka_unit_test(operations_run_in_order_through_host_memory_too),
    };
    return cmocka_run_group_tests_name("memory", tests, NULL, NULL);
}
