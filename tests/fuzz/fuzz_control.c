/* The input is what a client writes to the control socket, with '*' for half of the longest line. However it
 * is cut up, each line must get its own reply, in order. A request that starts with 'w' has to wait. */
#include <ctype.h>
#include <stdio.h>
#include <unistd.h>

#include "proto/address.h"
#include "server/io/control_socket.h"
#include "tests/fuzz/fuzz.h"

#define MAX_STARS 6
#define STAR_BYTES (DSP_REQUEST_LIMIT / 2 - 2)
#define RELEASED "released"
#define TOO_LONG "{\"error\":\"a request is one line of at most 65536 bytes\"}"

struct text {
    char *bytes;
    size_t size;
};

static uv_loop_t loop;
static struct dsp_control *control;
static LIST_HEAD(, dsp_request) pending;

static char *describe(const char *request, size_t size)
{
    return dsp_format("%zu bytes, from %d to %d", size, request[0], request[size - 1]);
}

static void on_request(DSP_UNUSED void *owner, struct dsp_request *r, const char *text, size_t size)
{
    DSP_ASSERT(LIST_EMPTY(&pending));
    char *description = describe(text, size);
    if (text[0] == 'w') {
        r->wait = DSP_REQUEST_END;
        LIST_INSERT_HEAD(&pending, r, pending);
    } else {
        r->reply(r, description);
    }
    free(description);
}

static struct text expand(struct fuzz_input in)
{
    struct text t = {dsp_alloc(in.size + MAX_STARS * STAR_BYTES, 1), 0};
    for (size_t i = 0, stars = 0; i < in.size; i++) {
        size_t count = in.bytes[i] == '*' && stars++ < MAX_STARS ? STAR_BYTES : 1;
        memset(t.bytes + t.size, in.bytes[i], count);
        t.size += count;
    }
    return t;
}

static void expect_reply(FILE *replies, const char *line, size_t size)
{
    bool too_long = size > DSP_REQUEST_LIMIT;
    while (!too_long && size > 0 && isspace((unsigned char)line[size - 1]))
        size--;
    if (size == 0)
        return;
    char *description = describe(line, size), got[128];
    DSP_ASSERT(fscanf(replies, "%127[^\n]", got) == 1 && fgetc(replies) == '\n');
    DSP_ASSERT(strcmp(got, too_long ? TOO_LONG : line[0] == 'w' ? RELEASED : description) == 0);
    free(description);
}

/* Gives the daemon a turn, and copies what it has sent. Returns false once it has hung up. */
static bool turn(int client, FILE *replies)
{
    uv_run(&loop, UV_RUN_NOWAIT);
    for (struct dsp_request *r; (r = LIST_FIRST(&pending)); uv_run(&loop, UV_RUN_NOWAIT)) {
        dsp_request_cancel(r);
        r->reply(r, RELEASED);
    }
    char bytes[4096];
    ssize_t got;
    while ((got = read(client, bytes, sizeof bytes)) > 0)
        fwrite(bytes, 1, (size_t)got, replies);
    return got != 0;
}

static struct text converse(struct text sent, size_t write_size)
{
    struct fuzz_path path = fuzz_path("control.sock");
    if (!control) {
        uv_loop_init(&loop);
        DSP_ASSERT(dsp_control_open(&loop, path.text, false, on_request, NULL, &control,
                                    &(struct dsp_error){0}) == DSP_OK);
    }
    int client = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    DSP_ASSERT(dsp_local_socket_attach(client, path.text, false) == 0);

    struct text got;
    FILE *replies = open_memstream(&got.bytes, &got.size);
    for (size_t at = 0; turn(client, replies); at += write_size) {
        size_t size = at < sent.size ? DSP_MIN(write_size, sent.size - at) : 0;
        DSP_ASSERT(size > 0 ? write(client, sent.bytes + at, size) == (ssize_t)size
                            : shutdown(client, SHUT_WR) == 0);
    }
    fclose(replies);
    close(client);
    uv_run(&loop, UV_RUN_NOWAIT);
    return got;
}

void fuzz(struct fuzz_input in)
{
    size_t writes = 1 + fuzz_choose(&in, 16);
    struct text sent = expand(in);
    /* A client that waits is dropped if it fills the daemon's buffer meanwhile. */
    struct text got = converse(sent, DSP_MIN(sent.size / writes + 1, DSP_REQUEST_LIMIT));

    FILE *replies = fmemopen(got.bytes, got.size, "r");
    for (const char *line = sent.bytes, *end = line + sent.size; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        size_t size = (size_t)((newline ? newline : end) - line);
        expect_reply(replies, line, size);
        line += size + (newline != NULL);
    }
    DSP_ASSERT(fgetc(replies) == EOF);
    fclose(replies);
    free(got.bytes);
    free(sent.bytes);
}
