#include "worker/data/input.h"

#include <fcntl.h>
#include <poll.h>
#include <zlib.h>

#define BLOCK_BYTES (1 << 16)
#define GZIP_MAGIC "\x1f\x8b"
#define GZIP_WINDOW (16 + MAX_WBITS)

/* zlib's own gzread() would block where this has to attend to the job. */
struct dsp_gzip {
    z_stream stream;
    bool between_members; /* Files that were joined with cat have several. */
    unsigned char block[BLOCK_BYTES];
};

enum dsp_status dsp_input_open(struct dsp_input *in, const char *path, struct dsp_error *err)
{
    /* Opening the standard input anew would rewind a file, and wait for a FIFO's next writer. */
    int fd = strcmp(path, DSP_STDIN) == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                          : open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", path);
    *in = (struct dsp_input){.fd = fd, .interruption.fd = -1};
    return DSP_OK;
}

void dsp_input_close(struct dsp_input *in)
{
    if (in->gzip)
        inflateEnd(&in->gzip->stream);
    free(in->gzip);
    close(in->fd);
}

static enum dsp_status read_some(struct dsp_input *in, void *to, size_t most, size_t *size,
                                 struct dsp_error *err)
{
    /* A FIFO that has yet to meet its writer would read as empty. */
    const struct dsp_interruption *other = &in->interruption;
    struct pollfd polled[] = {{.fd = in->fd, .events = POLLIN}, {.fd = other->fd, .events = POLLIN}};
    while (TEMP_FAILURE_RETRY(poll(polled, DSP_COUNT_OF(polled), -1)) > 0 && polled[1].revents)
        if (!other->go_on(other->context))
            return DSP_DONE;
    ssize_t got = TEMP_FAILURE_RETRY(read(in->fd, to, most));
    if (got < 0)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot be read: %m");
    *size = (size_t)got;
    return DSP_OK;
}

/* What comes before any damage is delivered first, since zlib reports the damage again on the next call. */
static enum dsp_status unpack(struct dsp_input *in, char *to, size_t *size, struct dsp_error *err)
{
    struct dsp_gzip *g = in->gzip;
    z_stream *z = &g->stream;
    z->next_out = (unsigned char *)to;
    z->avail_out = BLOCK_BYTES;
    for (;;) {
        if (g->between_members && z->avail_in > 0)
            g->between_members = inflateReset(z) != Z_OK;
        int outcome = inflate(z, Z_SYNC_FLUSH);
        g->between_members = outcome == Z_STREAM_END;
        if ((*size = BLOCK_BYTES - z->avail_out) > 0)
            return DSP_OK;
        if (outcome != Z_OK && outcome != Z_STREAM_END && outcome != Z_BUF_ERROR)
            return dsp_fail(err, DSP_ERR_INPUT, "has damaged gzip data: %s",
                            z->msg ? z->msg : zError(outcome));
        if (z->avail_in > 0)
            continue;
        size_t got;
        DSP_TRY(read_some(in, g->block, BLOCK_BYTES, &got, err));
        if (got == 0)
            return g->between_members ? DSP_OK
                                      : dsp_fail(err, DSP_ERR_INPUT, "has gzip data that is cut short");
        z->next_in = g->block;
        z->avail_in = (unsigned)got;
    }
}

/* A pipe may bring even the two bytes that mark gzip one at a time. */
static enum dsp_status begin(struct dsp_input *in, char *to, size_t *size, struct dsp_error *err)
{
    size_t more = 0;
    DSP_TRY(read_some(in, to, BLOCK_BYTES, size, err));
    if (*size == 1 && to[0] == GZIP_MAGIC[0])
        DSP_TRY(read_some(in, to + 1, BLOCK_BYTES - 1, &more, err));
    *size += more;
    in->has_begun = true;
    if (!dsp_starts_with(to, *size, GZIP_MAGIC))
        return DSP_OK;
    struct dsp_gzip *g = in->gzip = DSP_NEW(struct dsp_gzip);
    g->stream = (z_stream){.next_in = memcpy(g->block, to, *size), .avail_in = (unsigned)*size};
    if (inflateInit2(&g->stream, GZIP_WINDOW) != Z_OK)
        return dsp_fail(err, DSP_ERR_MEMORY, "cannot be unpacked for lack of memory");
    return unpack(in, to, size, err);
}

enum dsp_status dsp_input_read(struct dsp_input *in, struct dsp_buffer *to, struct dsp_error *err)
{
    DSP_TRY(dsp_buffer_reserve(to, BLOCK_BYTES, err));
    char *end = to->bytes + to->size;
    size_t size = 0;
    DSP_TRY(!in->has_begun ? begin(in, end, &size, err)
            : in->gzip     ? unpack(in, end, &size, err)
                           : read_some(in, end, BLOCK_BYTES, &size, err));
    to->size += size;
    in->exhausted = size == 0;
    return DSP_OK;
}
