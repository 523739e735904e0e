#include "worker/data/lines.h"

#include <ctype.h>

#define MAX_HEAD_BYTES (1 << 20) /* If this many bytes have no LF, a CR ends a line. */
#define BOM "\xef\xbb\xbf"

/* Returns why a file that begins like this cannot be read, or NULL if it can. */
static const char *objection(const char *head, size_t size)
{
    static const char wide[] = "is UTF-16 or UTF-32 text; save it as UTF-8";
    static const struct {
        const char *magic, *objection;
    } kinds[] = {
        {"\xff\xfe", wide},
        {"\xfe\xff", wide},
        {"\x1f\x8b", "is compressed twice with gzip; unpack it first"},
        {"\x28\xb5\x2f\xfd", "is compressed with zstd; unpack it first"},
        {"\x04\x22\x4d\x18", "is compressed with lz4; unpack it first"},
        {"\xfd\x37zXZ", "is compressed with xz; unpack it first"},
        {"PK\x03\x04", "is a compressed zip archive; unpack it first"},
        {"PAR1\x15", "is a binary Parquet file; convert it to JSON Lines"},
        {"%PDF-", "is a binary PDF file, not text"},
        {"version https://git-lfs", "is a Git LFS pointer; fetch the file with git lfs pull"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(kinds); i++)
        if (dsp_starts_with(head, size, kinds[i].magic))
            return kinds[i].objection;
    if (dsp_starts_with(head, size, "BZh") && size > 4 && isdigit((unsigned char)head[3]) &&
        dsp_starts_with(head + 4, size - 4, "1AY&SY"))
        return "is compressed with bzip2; unpack it first";
    bool alternates = size >= 4 && !head[0] == !head[2] && !head[1] == !head[3] && !head[0] != !head[1];
    return alternates ? wide : NULL;
}

/* Drops what has been read from the buffer, and adds a block. */
static enum dsp_status refill(struct dsp_lines *l, struct dsp_error *err)
{
    struct dsp_buffer *b = &l->buffer;
    if (l->start > 0)
        memmove(b->bytes, b->bytes + l->start, b->size - l->start);
    b->size -= l->start;
    l->start = 0;
    return dsp_input_read(&l->input, b, err);
}

/* A pipe may bring its first line in pieces of any size. */
static enum dsp_status inspect_head(struct dsp_lines *l, struct dsp_error *err)
{
    const struct dsp_buffer *head = &l->buffer;
    bool has_lf = false;
    while (!has_lf && !l->input.exhausted && head->size < MAX_HEAD_BYTES) {
        size_t seen = head->size;
        DSP_TRY(refill(l, err));
        has_lf = memchr(head->bytes + seen, '\n', head->size - seen);
    }
    const char *why = objection(head->bytes, head->size);
    if (why)
        return dsp_fail(err, DSP_ERR_INPUT, "%s", why);
    bool has_cr = memchr(head->bytes, '\r', dsp_trimmed_size(head->bytes, head->size));
    l->line_end = has_cr && !has_lf ? '\r' : '\n';
    return DSP_OK;
}

enum dsp_status dsp_lines_open(struct dsp_lines *l, const char *path, struct dsp_error *err)
{
    *l = (struct dsp_lines){0};
    return dsp_input_open(&l->input, path, err);
}

void dsp_lines_close(struct dsp_lines *l)
{
    dsp_input_close(&l->input);
    free(l->buffer.bytes);
}

/* Reads until the buffer contains a whole line, and gives its size without the line end. */
static enum dsp_status find_line_end(struct dsp_lines *l, size_t *size, struct dsp_error *err)
{
    for (*size = 0;;) {
        const char *unsearched = l->buffer.bytes + l->start + *size;
        size_t available = l->buffer.size - l->start - *size;
        const char *end = memchr(unsearched, l->line_end, available);
        size_t searched = end ? (size_t)(end - unsearched) : available;
        if (memchr(unsearched, '\0', searched))
            return dsp_fail(err, DSP_ERR_INPUT, "a NUL byte; this is a binary file, not text");
        *size += searched;
        if (end || l->input.exhausted)
            return end || *size > 0 ? DSP_OK : DSP_DONE;
        DSP_TRY(refill(l, err));
    }
}

enum dsp_status dsp_lines_next(struct dsp_lines *l, struct dsp_line *line, struct dsp_error *err)
{
    if (!l->line_end)
        DSP_TRY(inspect_head(l, err));
    l->number++;
    size_t size;
    DSP_TRY(find_line_end(l, &size, err));
    char *text = l->buffer.bytes + l->start;
    l->start = DSP_MIN(l->start + size + 1, l->buffer.size);

    /* Files that were joined with cat have byte-order marks in the middle. */
    for (; dsp_starts_with(text, size, BOM); size -= strlen(BOM))
        text += strlen(BOM);
    while (size > 0 && text[size - 1] == '\r')
        size--;
    *line = (struct dsp_line){.text = text, .size = size};
    return DSP_OK;
}

size_t dsp_trimmed_size(const char *text, size_t size)
{
    while (size > 0 && isspace((unsigned char)text[size - 1]))
        size--;
    return size;
}
