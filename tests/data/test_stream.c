/* Streams: how they are cut into micro-batches, how they end, and what is special about pipes. */
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/data/scratch.h"
#include "worker/data/texts.h"

static const struct dsp_corpus_limits limits = {.vocab_size = 256, .max_length = 8};

struct fixture {
    struct dsp_texts texts;
    struct dsp_catalog catalog;
    struct dsp_error err;
    char seen[256];
};

static enum dsp_status set_up(struct fixture *f, const char *keys, const char *more, const char *stream)
{
    struct dsp_data_request *request = scratch_request(keys, more);
    request->stream = stream;
    *f = (struct fixture){0};
    return dsp_texts_open(&f->texts, &f->catalog, request, limits, &f->err);
}

static void tear_down(struct fixture *f)
{
    dsp_catalog_free(&f->catalog);
    dsp_texts_free(&f->texts);
}

/* Adds to `seen` each sample with a ',' after it, and then a '|'. */
static enum dsp_status take(struct fixture *f, struct dsp_stream_caps caps)
{
    struct dsp_stream *s = f->texts.stream;
    require(s, "there is no stream");
    DSP_TRY(dsp_stream_next(s, caps, &f->err));
    char *end = strchr(f->seen, '\0');
    uint64_t total = 0;
    for (size_t sample = 0; sample < s->count; sample++) {
        int32_t tokens[8] = {0}, targets[8];
        uint32_t length = s->window.lengths[sample];
        dsp_corpus_get(&s->window, sample, length, tokens, targets);
        for (uint32_t i = 0; i < length; i++)
            *end++ = (char)tokens[i];
        *end++ = ',';
        total += length;
    }
    *end = '|';
    assert_int_equal(s->tokens, total);
    return DSP_OK;
}

TEST(a_stream_is_cut_by_both_caps_and_ends_after_its_last_good_sample)
{
    static const struct {
        const char *text, *keys, *more;
        struct dsp_stream_caps caps;
        const char *want, *fault;
    } rows[] = {
        {"", "", "", {9, 0}, "", NULL},
        {"a\nbb\n\nc\ndd\ne", "", "", {9, 2}, "a,bb,|c,dd,|e,|", NULL},
        {"aa\nbbb\ncccc\nd\nee\n", "", "", {4, 0}, "aa,|bbb,|cccc,|d,ee,|", NULL},
        {"0123456789\n", "", "", {8, 0}, "01234567,|", NULL},
        {"0123456789abcdefg\nh", "'long': 'split'", "", {8, 0}, "01234567,|789abcde,|efg,h,|", NULL},
        {"a\nb\n%\nc\n\n", "'separator': '%'", "", {9, 1}, "a\nb,|c,|", NULL},
        {"\n{\"text\": \"a\"}\n{\"input_ids\": [98, 99], \"labels\": [1, 2]}\n{\"text\": \"d\"}",
         "",
         "",
         {2, 0},
         "a,|bc,|d,|",
         NULL},
        {"{\"a\"}\n", "'format': 'text'", "", {9, 0}, "{\"a\"},|", NULL},
        {"{a}\n{\"b\"}\n", "", "", {9, 0}, "{a},{\"b\"},|", NULL},
        {"a\nbbbb\nc\n", "", "'oversize': 'skip'", {3, 0}, "a,c,|", NULL},
        {"a\nbbbb\nc\n", "", "", {3, 0}, "a,|", "s:2: a sample of 4 tokens is over this worker's cap of 3"},
        {"{\"text\": \"a\"}\n{\"text\"\n{\"text\": \"b\"}", "", "", {9, 0}, "a,|", "s:2: bad JSON"},
        {"{\"body\": \"a\"}\n", "", "", {9, 0}, "", "s:1: the object has neither"},
        {"// a\n{\"text\": \"b\"}\n", "", "", {9, 0}, "// a,|", "s:2: this looks like JSON Lines"},
        {"\x1f\x8b\x08", "", "", {9, 0}, "", "s has gzip data that is cut short"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct fixture f;
        scratch_write("s", rows[i].text, strlen(rows[i].text));
        assert_ok(set_up(&f, rows[i].keys, rows[i].more, "s"), &f.err);
        enum dsp_status status = DSP_OK;
        while (status == DSP_OK)
            status = take(&f, rows[i].caps);
        assert_string_equal(f.seen, rows[i].want);
        assert_int_equal(status, rows[i].fault ? DSP_ERR_INPUT : DSP_DONE);
        if (rows[i].fault)
            assert_contains(f.err.text, rows[i].fault);
        tear_down(&f);
    }
}

/* Sends each byte only once the last has been read. */
static void *drip(void *text)
{
    int fd = open("fifo", O_WRONLY), unread = 0;
    for (const char *byte = text; *byte && write(fd, byte, 1) == 1; byte++)
        while (ioctl(fd, FIONREAD, &unread) == 0 && unread > 0)
            sched_yield();
    close(fd);
    return NULL;
}

TEST(a_fifo_waits_for_its_writer_and_takes_lines_in_any_pieces)
{
    struct fixture f;
    pthread_t writer;
    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_ok(set_up(&f, "'train': 'fifo'", "", NULL), &f.err);
    assert_int_equal(pthread_create(&writer, NULL, drip, "\xef\xbb\xbfx\ry\r\nz"), 0);
    assert_ok(take(&f, (struct dsp_stream_caps){9, 0}), &f.err);
    pthread_join(writer, NULL);
    assert_string_equal(f.seen, "x\ry,z,|");
    tear_down(&f);
}

/* The writer stays, so looking past a full micro-batch would hang. */
TEST(a_full_micro_batch_waits_for_nothing_more)
{
    struct fixture f;
    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_ok(set_up(&f, "", "", "fifo"), &f.err);
    int writer = open("fifo", O_WRONLY);
    assert_int_equal(write(writer, BYTES("a\nb\n")), 4);
    assert_ok(take(&f, (struct dsp_stream_caps){9, 2}), &f.err);
    assert_int_equal(write(writer, BYTES("cde\n")), 4);
    assert_ok(take(&f, (struct dsp_stream_caps){3, 2}), &f.err);
    assert_string_equal(f.seen, "a,b,|cde,|");
    close(writer);
    tear_down(&f);
}

TEST(a_pipe_has_one_reader_and_stands_alone)
{
    static const char *const rows[][2] = {
        {"'train': 'fifo'", "another worker reads the pipe ./fifo"},
        {"'train': ['t', 'fifo']", "dsparam.data.train: ./fifo is a stream"},
        {"'train': 't', 'validation': '/dev/stdin'", "dsparam.data.validation: /dev/stdin is a stream"},
    };
    struct fixture first, second;
    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_ok(set_up(&first, "", "", "fifo"), &first.err);
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        assert_int_equal(set_up(&second, rows[i][0], "'eval_every': 1", NULL), DSP_ERR_INPUT);
        assert_contains(second.err.text, rows[i][1]);
        tear_down(&second);
    }
    tear_down(&first);
}

static size_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

TEST(memory_does_not_grow_with_the_stream)
{
    enum { LINES = 500000 };
    FILE *file = fopen("s", "w");
    require(file, "cannot write the stream");
    for (int i = 0; i < LINES; i++)
        fprintf(file, "%d\n", i);
    fclose(file);

    struct fixture f;
    assert_ok(set_up(&f, "", "", "s"), &f.err);
    size_t before = heap_bytes();
    while (dsp_stream_next(f.texts.stream, (struct dsp_stream_caps){100, 0}, &f.err) == DSP_OK)
        continue;
    assert_int_equal(f.texts.stream->passed, LINES);
    assert_true(heap_bytes() < before + 300000);
    tear_down(&f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_stream_is_cut_by_both_caps_and_ends_after_its_last_good_sample),
        SCRATCH_TEST(a_fifo_waits_for_its_writer_and_takes_lines_in_any_pieces),
        SCRATCH_TEST(a_full_micro_batch_waits_for_nothing_more),
        SCRATCH_TEST(a_pipe_has_one_reader_and_stands_alone),
        SCRATCH_TEST(memory_does_not_grow_with_the_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
