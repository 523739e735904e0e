/* The input is a text or JSON Lines file. Read whole, or streamed in pieces, it must give the same samples.
 */
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "common/file.h"
#include "tests/fuzz/fuzz.h"
#include "worker/data/store.h"
#include "worker/data/stream.h"

#define MAX_LENGTH 64
#define PIPE_PACKETS 16 /* What a pipe holds before its writer must wait. */

struct sample {
    int32_t tokens[MAX_LENGTH], targets[MAX_LENGTH];
    uint32_t length;
};

static struct sample sample_of(const struct dsp_corpus *c, size_t index, struct dsp_corpus_limits limits)
{
    DSP_ASSERT(index < c->count);
    struct sample s = {.length = c->lengths[index]};
    DSP_ASSERT(s.length <= limits.max_length);
    uint32_t target_count = dsp_corpus_get(c, index, s.length, s.tokens, s.targets);
    /* A model uses these as indices, unchecked. */
    for (uint32_t i = 0; i < s.length; i++) {
        DSP_ASSERT((uint32_t)s.tokens[i] < limits.vocab_size);
        DSP_ASSERT(s.targets[i] == DSP_NO_LABEL || (uint32_t)s.targets[i] < limits.vocab_size);
        target_count -= s.targets[i] != DSP_NO_LABEL;
    }
    DSP_ASSERT(target_count == 0);
    return s;
}

/* Returns why the reading ended. */
static enum dsp_status read_whole(struct fuzz_input in, struct dsp_text_layout layout, struct dsp_corpus *c)
{
    struct dsp_reader reader;
    struct dsp_error err = {0};
    DSP_ASSERT(dsp_reader_open(&reader, fuzz_write("data", in).text, layout, &err) == DSP_OK);
    enum dsp_status status;
    do
        status = dsp_reader_next(&reader, c, &err);
    while (status != DSP_DONE && fuzz_ok(status, &err));
    dsp_reader_close(&reader);
    return status;
}

/* With O_DIRECT, a pipe gives its reader one write at a time. */
static struct dsp_stream *stream_of(struct fuzz_input in, struct dsp_text_layout layout,
                                    struct dsp_corpus_limits limits)
{
    int ends[2];
    DSP_ASSERT(pipe2(ends, O_DIRECT | O_NONBLOCK) == 0);
    for (size_t size = dsp_ceil_div(in.size, PIPE_PACKETS); in.size > 0;) {
        struct fuzz_input piece = fuzz_take(&in, size);
        DSP_ASSERT(dsp_write_all(ends[1], piece.bytes, piece.size) == 0);
    }
    char *path = dsp_format("/proc/self/fd/%d", ends[0]);
    struct dsp_stream *stream;
    DSP_ASSERT(dsp_stream_open(path, layout, limits, true, &stream, &(struct dsp_error){0}) == DSP_OK);
    free(path);
    close(ends[0]);
    close(ends[1]);
    return stream;
}

void fuzz(struct fuzz_input in)
{
    static const enum dsp_format formats[] = {DSP_FORMAT_BY_CONTENT, DSP_FORMAT_TEXT, DSP_FORMAT_JSONL};
    static const char *const separators[] = {NULL, "", "%"};
    static const uint32_t vocab_sizes[] = {256, 100, 70000, INT32_MAX}, max_lengths[] = {MAX_LENGTH, 5, 1};
    static const struct dsp_stream_caps all_caps[] = {{MAX_LENGTH, 0}, {MAX_LENGTH, 2}, {4, 0}};
    static const bool splits[] = {false, true};
    struct dsp_text_layout layout = {.format = FUZZ_PICK(&in, formats)};
    layout.separator = FUZZ_PICK(&in, separators);
    struct dsp_corpus_limits limits = {.vocab_size = FUZZ_PICK(&in, vocab_sizes)};
    limits.max_length = FUZZ_PICK(&in, max_lengths);
    struct dsp_stream_caps caps = FUZZ_PICK(&in, all_caps);
    layout.split = FUZZ_PICK(&in, splits) && limits.max_length > 1;
    in.size = DSP_MIN(in.size, PIPE_PACKETS * PIPE_BUF);

    struct dsp_corpus whole;
    dsp_corpus_init(&whole, limits);
    enum dsp_status end = read_whole(in, layout, &whole);

    struct dsp_stream *stream = stream_of(in, layout, limits);
    struct dsp_error err = {0};
    size_t next = 0;
    while (dsp_stream_next(stream, caps, &err) == DSP_OK) {
        DSP_ASSERT(stream->tokens <= caps.max_tokens &&
                   (!caps.micro_batch || stream->count <= caps.micro_batch));
        for (size_t i = 0; i < stream->count; i++) {
            while (next < whole.count && whole.lengths[next] > caps.max_tokens)
                next++;
            struct sample got = sample_of(&stream->window, i, limits),
                          want = sample_of(&whole, next++, limits);
            DSP_ASSERT(memcmp(&got, &want, sizeof got) == 0);
        }
    }
    DSP_ASSERT(err.code == end && stream->passed + stream->skipped == whole.count);
    dsp_stream_close(stream);
    dsp_corpus_free(&whole);
}
