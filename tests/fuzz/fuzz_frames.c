/* The input is all that a peer without the key sends, to a daemon or to a client: TLS, or else frames. */
#include "proto/frame.h"
#include "proto/tls.h"
#include "tests/fuzz/fuzz.h"

#define MAX_HELD_BYTES (16 << 10)

static void check_round_trip(const Dsp__Frame *frame)
{
    struct dsp_stamp stamp = dsp_frame_stamp(frame);
    struct dsp_decoder d = {0};
    d.bytes = dsp_frame_encode(frame, &stamp, &d.end);
    Dsp__Frame *again;
    DSP_ASSERT(dsp_decoder_next(&d, DSP_FRAME_LIMIT, &again, &(struct dsp_error){0}) == DSP_OK && again);
    size_t size;
    uint8_t *bytes = dsp_frame_encode(again, NULL, &size);
    DSP_ASSERT(size == d.end && memcmp(bytes, d.bytes, size) == 0);
    free(bytes);
    dsp_message_free(again);
    dsp_decoder_free(&d);
}

/* Returns false at a bad frame. */
static bool take_frames(struct dsp_decoder *d)
{
    struct dsp_error err = {0};
    for (Dsp__Frame *frame; fuzz_ok(dsp_decoder_next(d, DSP_CLEARTEXT_FRAME_LIMIT, &frame, &err), &err);) {
        if (!frame)
            return true;
        check_round_trip(frame);
        dsp_message_free(frame);
    }
    return false;
}

static void read_cleartext(struct fuzz_input in, size_t read_size)
{
    struct dsp_decoder d = {0};
    do {
        size_t room;
        uint8_t *space = dsp_decoder_space(&d, &room);
        DSP_ASSERT(room > 0 && d.capacity <= MAX_HELD_BYTES);
        struct fuzz_input piece = fuzz_take(&in, DSP_MIN(room, read_size));
        memcpy(space, piece.bytes, piece.size);
        d.end += piece.size;
    } while (take_frames(&d) && in.size > 0);
    dsp_decoder_free(&d);
}

static void read_tls(struct fuzz_input in, size_t read_size, bool is_client)
{
    struct dsp_tls *t = dsp_tls_open(is_client, &(struct dsp_key){.bytes = "secret"});
    for (bool ok = true; ok && in.size > 0;) {
        struct fuzz_input piece = fuzz_take(&in, read_size);
        struct dsp_error err = {0};
        uint8_t plain[64];
        size_t count;
        dsp_tls_feed(t, piece.bytes, piece.size);
        ok = fuzz_ok(dsp_tls_read(t, plain, sizeof plain, &count, &err), &err);
        DSP_ASSERT(count == 0 && !dsp_tls_is_established(t));
        free(dsp_tls_seal(t, NULL, 0, &count));
    }
    dsp_tls_close(t);
}

void fuzz(struct fuzz_input in)
{
    static const size_t read_sizes[] = {SIZE_MAX, 1, 3, 41};
    bool is_client = fuzz_choose(&in, 2);
    size_t read_size = FUZZ_PICK(&in, read_sizes);
    if (in.size > 0 && dsp_tls_may_begin_with(in.bytes[0]))
        read_tls(in, read_size, is_client);
    else
        read_cleartext(in, read_size);
}
