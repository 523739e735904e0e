#include "worker/data/stream.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/log.h"
#include "worker/data/store.h"

bool dsp_stream_is_pipe(const char *path)
{
    struct stat about;
    return strcmp(path, DSP_STDIN) == 0 || (stat(path, &about) == 0 && S_ISFIFO(about.st_mode));
}

/* The pipe is opened again for this, since workers that inherit one descriptor would share its lock too. */
static enum dsp_status lock_pipe(struct dsp_stream *s, struct dsp_error *err)
{
    struct stat about;
    if (fstat(s->reader.lines.input.fd, &about) != 0 || !S_ISFIFO(about.st_mode))
        return DSP_OK;
    s->lock = open(s->reader.path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (s->lock >= 0 && flock(s->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "another worker reads the pipe %s, and two would tear its lines; give each its own with "
            "--stream",
            s->reader.path);
    return DSP_OK;
}

enum dsp_status dsp_stream_open(const char *path, struct dsp_text_layout layout,
                                struct dsp_corpus_limits limits, bool skip_oversize, struct dsp_stream **out,
                                struct dsp_error *err)
{
    struct dsp_reader reader;
    if (layout.format == DSP_FORMAT_BY_NAME)
        layout.format = DSP_FORMAT_BY_CONTENT;
    DSP_TRY(dsp_reader_open(&reader, path, layout, err));

    struct dsp_stream *s = DSP_NEW(struct dsp_stream);
    *s = (struct dsp_stream){.skip_oversize = skip_oversize, .reader = reader, .lock = -1};
    dsp_corpus_init(&s->window, limits);
    *out = s;
    return lock_pipe(s, err);
}

void dsp_stream_close(struct dsp_stream *s)
{
    if (!s)
        return;
    if (s->lock >= 0)
        close(s->lock);
    dsp_corpus_free(&s->window);
    dsp_reader_close(&s->reader);
    free(s);
}

/* Adds to the window the next sample that fits in a micro-batch. */
static enum dsp_status read_sample(struct dsp_stream *s, uint32_t max_tokens, struct dsp_error *err)
{
    for (;;) {
        bool had_cut = s->window.tally.lost_tokens > 0;
        DSP_TRY(dsp_reader_next(&s->reader, &s->window, err));
        if (!had_cut && s->window.tally.lost_tokens > 0) /* The stream's end may be days away. */
            dsp_corpus_report(&s->window, "the stream so far");
        uint32_t length = s->window.lengths[s->window.count - 1];
        if (length <= max_tokens)
            return DSP_OK;
        dsp_corpus_remove(&s->window, s->window.count - 1, 1);
        dsp_error_set(err, DSP_ERR_INPUT, "%s:%zu: a sample of %u tokens is over this worker's cap of %u",
                      s->reader.path, s->reader.lines.number, length, max_tokens);
        if (!s->skip_oversize)
            return dsp_fail(err, DSP_ERR_INPUT, "%s; raise --max-tokens, or set dsparam.oversize to \"skip\"",
                            err->text);
        if (s->skipped++ == 0)
            dsp_warn("%s; skipping all such", err->text);
    }
}

enum dsp_status dsp_stream_next(struct dsp_stream *s, struct dsp_stream_caps caps, struct dsp_error *err)
{
    struct dsp_corpus *window = &s->window;
    dsp_corpus_remove(window, 0, s->count);
    s->passed += s->count;

    size_t most = caps.micro_batch ? caps.micro_batch : SIZE_MAX;
    while (s->end.code == DSP_OK && window->count < most && window->token_count < caps.max_tokens)
        s->end.code = read_sample(s, caps.max_tokens, &s->end);

    s->count = (uint32_t)window->count;
    s->tokens = window->token_count;
    if (s->tokens > caps.max_tokens)
        s->tokens -= window->lengths[--s->count];
    if (s->count > 0)
        return DSP_OK;
    *err = s->end;
    return err->code;
}
