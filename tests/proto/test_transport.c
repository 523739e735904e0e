/* Links between two transports of one process, whose UCX could not start. */
#include "proto/loop.h"
#include "proto/transport.h"
#include "tests/check.h"

#define MANY 5000 /* More than a socket's queue takes. */

static struct {
    uv_loop_t near_loop, far_loop; /* Apart, so that the far end can stand still. */
    struct dsp_ucx *ucx;
    struct dsp_transport *near, *far;
    struct dsp_link *link;
    uint32_t arrived, breaks;
} rig;

static void on_packet(DSP_UNUSED void *owner, const struct dsp_packet *packet, struct dsp_payload payload)
{
    assert_null(payload.descriptor);
    assert_int_equal(packet->serial, rig.arrived++);
}

static void on_broken(DSP_UNUSED void *owner, const struct dsp_error *why)
{
    assert_int_equal(why->code, DSP_ERR_LOST);
    rig.breaks++;
}

static int set_up(DSP_UNUSED void **state)
{
    struct dsp_error err;
    union dsp_address nowhere;
    memset(&rig, 0, sizeof rig);
    assert_ok(dsp_address_resolve("192.0.2.77:0", &nowhere, &err), &err);
    assert_ok(dsp_loop_open(&rig.near_loop, &err), &err);
    assert_ok(dsp_loop_open(&rig.far_loop, &err), &err);
    rig.ucx = dsp_ucx_open(&nowhere, "the test");
    assert_ok(dsp_transport_open(&rig.near_loop, rig.ucx, on_packet, NULL, &rig.near, &err), &err);
    assert_ok(dsp_transport_open(&rig.far_loop, rig.ucx, on_packet, NULL, &rig.far, &err), &err);
    assert_ok(dsp_link_open(rig.near, dsp_transport_address(rig.far), on_broken, NULL, &rig.link, &err),
              &err);
    return 0;
}

static int tear_down(DSP_UNUSED void **state)
{
    dsp_link_close(rig.link);
    dsp_transport_close(rig.near);
    if (rig.far)
        dsp_transport_close(rig.far);
    dsp_loop_close(&rig.near_loop);
    dsp_loop_close(&rig.far_loop);
    dsp_ucx_close(rig.ucx);
    return 0;
}

static void notify(uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        dsp_link_notify(rig.link, &(struct dsp_packet){DSP_PACKET_PULL, .serial = i});
}

static void close_far_end(void)
{
    dsp_transport_close(rig.far);
    rig.far = NULL;
}

TEST(packets_wait_in_order_for_a_peer_that_stands_still)
{
    notify(MANY);
    for (int turn = 0; turn < MANY && rig.arrived < MANY; turn++) {
        uv_run(&rig.near_loop, UV_RUN_NOWAIT);
        uv_run(&rig.far_loop, UV_RUN_NOWAIT);
    }
    assert_int_equal(rig.arrived, MANY);
    assert_int_equal(rig.breaks, 0);
}

static void expect_one_break(void)
{
    assert_int_equal(rig.breaks, 0); /* Not from inside a call. */
    for (int turn = 0; turn < 3; turn++) {
        uv_run(&rig.near_loop, UV_RUN_NOWAIT);
        assert_int_equal(rig.breaks, 1);
        notify(1);
    }
}

TEST(a_packet_to_a_peer_that_has_gone_breaks_the_link_once)
{
    close_far_end();
    notify(2);
    expect_one_break();
}

TEST(so_do_packets_that_were_waiting_for_it)
{
    notify(MANY);
    uv_run(&rig.near_loop, UV_RUN_NOWAIT);
    close_far_end();
    expect_one_break();
}

TEST(payloads_are_refused_with_the_cause)
{
    struct dsp_error err;
    assert_int_equal(dsp_link_allow_payloads(rig.link, &err), DSP_ERR_SYSTEM);
    assert_contains(err.text, "the test cannot use UCX: no network interface that is up has the address 192");
}

TEST(an_address_that_is_cut_short_is_refused)
{
    struct dsp_error err;
    struct dsp_link *link;
    ProtobufCBinaryData address = dsp_transport_address(rig.far);
    while (address.len-- > 0)
        assert_int_equal(dsp_link_open(rig.near, address, on_broken, NULL, &link, &err), DSP_ERR_PROTOCOL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(packets_wait_in_order_for_a_peer_that_stands_still, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_packet_to_a_peer_that_has_gone_breaks_the_link_once, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(so_do_packets_that_were_waiting_for_it, set_up, tear_down),
        cmocka_unit_test_setup_teardown(payloads_are_refused_with_the_cause, set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_address_that_is_cut_short_is_refused, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
