/* Two channels over loopback: the order of what is sent, and the lifetime of user state on its way. */
#include <stdlib.h>

#include "proto/user_state.h"
#include "tests/check.h"

#define BLOB_BYTES (20 * DSP_CHANNEL_WINDOW + 3)

struct end {
    struct dsp_channel *channel;
    bool open;
    struct dsp_error closed;
    struct dsp_user_states states;
    char log[16]; /* A letter for each item or request that has arrived whole. */
};

static struct {
    uv_loop_t loop;
    uv_tcp_t listener;
    struct end sender, receiver;
} pair;

static const struct dsp_key key = {.bytes = {1}};

static void on_opened(void *end)
{
    ((struct end *)end)->open = true;
}

static void on_frame(void *end, const Dsp__Frame *frame)
{
    struct end *e = end;
    struct dsp_error err;
    if (frame->body_case == DSP__FRAME__BODY_REQUEST) {
        e->log[strlen(e->log)] = frame->request->text[0];
        return;
    }
    assert_int_equal(dsp_frame_stamp(frame).step, 7);
    assert_ok(dsp_user_states_receive(&e->states, frame->user_state, "", &err), &err);
    if (!frame->user_state->more)
        e->log[strlen(e->log)] = frame->user_state->name[0];
}

static void on_closed(void *end, const struct dsp_error *why)
{
    ((struct end *)end)->closed = *why;
}

static const struct dsp_channel_events events = {on_opened, on_frame, .closed = on_closed};

static void on_connection(DSP_UNUSED uv_stream_t *listener, DSP_UNUSED int status)
{
    pair.receiver.channel = dsp_channel_accept(&pair.listener, &key, &events, &pair.receiver);
    uv_close((uv_handle_t *)&pair.listener, NULL);
}

static void connect_pair(void)
{
    union dsp_address address;
    struct dsp_error err;
    memset(&pair, 0, sizeof pair);
    assert_ok(dsp_address_resolve("127.0.0.1:0", &address, &err), &err);
    uv_loop_init(&pair.loop);
    uv_tcp_init(&pair.loop, &pair.listener);
    assert_int_equal(uv_tcp_bind(&pair.listener, &address.any, 0), 0);
    assert_int_equal(uv_listen((uv_stream_t *)&pair.listener, 1, on_connection), 0);
    uv_tcp_getsockname(&pair.listener, &address.any, &(int){sizeof address});
    pair.sender.channel = dsp_channel_connect(&pair.loop, &address, &key, &events, &pair.sender);
    while (!pair.sender.open || !pair.receiver.open)
        assert_true(uv_run(&pair.loop, UV_RUN_ONCE));
}

static void run_until_closed(void)
{
    uv_run(&pair.loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&pair.loop), 0);
}

static const Dsp__UserState *put_blob(struct dsp_user_states *s, char *name, uint8_t *bytes, size_t size)
{
    Dsp__UserState item = DSP__USER_STATE__INIT;
    item.name = name;
    item.bytes = (ProtobufCBinaryData){size, bytes};
    return dsp_user_states_put(s, &item);
}

#define REQUEST(letter) \
    DSP_FRAME(REQUEST, request, (&(Dsp__Json){PROTOBUF_C_MESSAGE_INIT(&dsp__json__descriptor), letter}))

TEST(later_frames_and_the_close_stay_behind_a_blob_that_its_set_has_dropped)
{
    uint8_t *bytes = dsp_alloc(1, BLOB_BYTES);
    for (size_t i = 0; i < BLOB_BYTES; i++)
        bytes[i] = (uint8_t)(i % 251);
    connect_pair();
    struct dsp_channel *c = pair.sender.channel;
    struct dsp_user_states states = {0};
    const struct dsp_stamp stamp = {.step = 7};
    dsp_channel_post(c, REQUEST("a"), NULL);
    dsp_user_state_send(c, put_blob(&states, "b", bytes, BLOB_BYTES), &stamp);
    dsp_channel_post(c, REQUEST("c"), NULL);
    dsp_channel_send(c, REQUEST("d"), NULL);
    dsp_user_state_send(c, put_blob(&states, "empty", NULL, 0), &stamp);
    dsp_user_state_send(c, put_blob(&states, "full piece", bytes, DSP_CHANNEL_WINDOW), &stamp);
    dsp_channel_close(c, &(struct dsp_error){DSP_DONE, "that is all"});
    dsp_user_states_clear(&states);
    run_until_closed();

    assert_string_equal(pair.receiver.log, "abcdef");
    assert_string_equal(pair.receiver.closed.text, "that is all");
    const size_t sizes[] = {BLOB_BYTES, 0, DSP_CHANNEL_WINDOW};
    for (size_t i = 0; i < DSP_COUNT_OF(sizes); i++) {
        assert_int_equal(pair.receiver.states.items[i]->bytes.len, sizes[i]);
        assert_true(memcmp(pair.receiver.states.items[i]->bytes.data, bytes, sizes[i]) == 0);
    }
    dsp_user_states_clear(&pair.receiver.states);
    free(bytes);
}

static unsigned encoded, released;

static bool encode_thousand(DSP_UNUSED struct dsp_frame_source *source, uint8_t **bytes, size_t *size)
{
    char *text = dsp_format("%*s", DSP_CHANNEL_WINDOW, "");
    *bytes = dsp_frame_encode(REQUEST(text), NULL, size);
    free(text);
    return ++encoded < 1000;
}

static void count_release(DSP_UNUSED struct dsp_frame_source *source)
{
    released++;
}

TEST(a_source_waits_for_the_socket_and_is_released_when_the_peer_leaves)
{
    struct dsp_frame_source source = {encode_thousand, count_release};
    connect_pair();
    dsp_channel_send_source(pair.sender.channel, &source);
    assert_int_equal(encoded, 1);
    dsp_channel_close(pair.receiver.channel, &(struct dsp_error){DSP_DONE, "enough"});
    run_until_closed();
    assert_string_equal(pair.sender.closed.text, "enough");
    assert_in_range(encoded, 1, 100);
    assert_int_equal(released, 1);
}

TEST(a_paused_channel_still_learns_that_its_peer_has_gone)
{
    connect_pair();
    dsp_channel_pause(pair.receiver.channel, true);
    dsp_channel_close(pair.sender.channel, &(struct dsp_error){DSP_DONE, "revoked"});
    run_until_closed();
    assert_string_equal(pair.receiver.closed.text, "revoked");
}

TEST(a_shared_item_is_not_copied_and_outlives_its_replacement)
{
    struct dsp_user_states job = {0}, checkpoint = {0};
    const Dsp__UserState *first = put_blob(&job, "blob", (uint8_t *)"old", 4);
    dsp_user_states_share(&checkpoint, &job);
    dsp_user_states_share(&checkpoint, &job);
    assert_int_equal(checkpoint.count, 1);
    assert_ptr_equal(checkpoint.items[0], first);
    put_blob(&job, "blob", (uint8_t *)"new", 4);
    dsp_user_states_clear(&job);
    assert_string_equal(checkpoint.items[0]->bytes.data, "old");
    dsp_user_states_clear(&checkpoint);
}

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(later_frames_and_the_close_stay_behind_a_blob_that_its_set_has_dropped),
        cmocka_unit_test(a_source_waits_for_the_socket_and_is_released_when_the_peer_leaves),
        cmocka_unit_test(a_paused_channel_still_learns_that_its_peer_has_gone),
        cmocka_unit_test(a_shared_item_is_not_copied_and_outlives_its_replacement),
    };
    return cmocka_run_group_tests_name("channel", tests, NULL, NULL);
}
