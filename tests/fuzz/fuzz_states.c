/* The input's parts are packed Frames, each with a piece of a worker's State. Whatever the head accepts must
 * come back from a checkpoint unchanged. */
#include <unistd.h>

#include "server/checkpoint/user_state_file.h"
#include "tests/fuzz/receive.h"

/* The disk would set the pace. */
int fsync(DSP_UNUSED int fd)
{
    return 0;
}

static bool same_bytes(const void *a, const void *b, size_t size)
{
    return size == 0 || memcmp(a, b, size) == 0;
}

static void check_round_trip(const struct dsp_user_states *sent)
{
    struct fuzz_path path = fuzz_path("workers.safetensors");
    struct dsp_user_states read = {0};
    struct dsp_error err;
    DSP_ASSERT(dsp_user_states_write(sent, path.text, &err) == DSP_OK);
    DSP_ASSERT(dsp_user_states_read(&read, path.text, &err) == DSP_OK && read.count == sent->count);
    for (size_t i = 0; i < sent->count; i++) {
        const Dsp__UserState *want = sent->items[i],
                             *got = dsp_user_states_find(&read, want->name, want->owner);
        DSP_ASSERT(got && got->own == want->own && strcmp(got->type, want->type) == 0);
        DSP_ASSERT(got->n_shape == want->n_shape && got->bytes.len == want->bytes.len);
        DSP_ASSERT(same_bytes(got->shape, want->shape, want->n_shape * sizeof *want->shape));
        DSP_ASSERT(same_bytes(got->bytes.data, want->bytes.data, want->bytes.len));
    }
    dsp_user_states_clear(&read);
    unlink(path.text);
}

void fuzz(struct fuzz_input in)
{
    struct dsp_user_states states = {0};
    struct dsp_error err = {0};
    for (bool welcome = true; welcome && in.size > 0;) {
        Dsp__Frame *frame = fuzz_receive(fuzz_part(&in));
        welcome = frame && frame->body_case == DSP__FRAME__BODY_USER_STATE &&
                  fuzz_ok(dsp_user_states_receive(&states, frame->user_state, "worker@host", &err), &err);
        dsp_message_free(frame);
    }
    if (states.count > 0)
        check_round_trip(&states);
    dsp_user_states_clear(&states);
}
