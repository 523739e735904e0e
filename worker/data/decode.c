#include "worker/data/decode.h"

#include <stb_image.h>
#include <zlib.h>

#include "common/file.h"
#include "worker/data/buffer.h"
#include "worker/data/idx.h"

#define MAX_FILE_BYTES (1 << 30)

#define PNG_START "\x89PNG\r\n\x1a\n"
#define PNG_END "IEND\xae\x42\x60\x82"
#define JPEG_START "\xff\xd8\xff"
#define JPEG_END "\xff\xd9"
#define MARK_BYTES 8 /* The size of the longest of those. */

static enum dsp_status damaged(const char *path, const char *why, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_INPUT, "%s is damaged, or of a kind that cannot be read (%s)", path, why);
}

static enum dsp_status check_size(const char *path, int height, int width, struct dsp_error *err)
{
    if ((int64_t)height * width <= DSP_MAX_PIXELS)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_INPUT, "%s has %d x %d pixels; the limit is %d in all", path, width, height,
                    DSP_MAX_PIXELS);
}

/* stb_image skips the checksums, and would turn a flipped bit into other pixels. */
static bool png_is_whole(const unsigned char *bytes, size_t size)
{
    enum { FRAME = 12 }; /* Around a chunk's data: its size, its type, and a checksum of type and data. */
    for (size_t at = strlen(PNG_START); size - at >= FRAME;) {
        size_t data = dsp_big_endian(bytes + at);
        if (data > size - at - FRAME ||
            crc32_z(0, bytes + at + 4, 4 + data) != dsp_big_endian(bytes + at + 8 + data))
            return false;
        if (memcmp(bytes + at + 4, "IEND", 4) == 0)
            return true;
        at += FRAME + data;
    }
    return false;
}

enum dsp_status dsp_decode(const char *path, struct dsp_picture *out, struct dsp_error *err)
{
    DSP_AUTOFREE char *content = NULL;
    size_t size;
    DSP_TRY(dsp_file_read(path, MAX_FILE_BYTES, &content, &size, err));
    const unsigned char *bytes = (const unsigned char *)content;

    /* stb_image reads other formats too, but one of them has no signature, so any file might pass for it. */
    bool is_png = dsp_starts_with(bytes, size, PNG_START);
    if (!is_png && !dsp_starts_with(bytes, size, JPEG_START))
        return dsp_fail(err, DSP_ERR_INPUT, "%s is %s", path,
                        size ? "neither a PNG nor a JPEG image" : "empty");
    if (is_png && !png_is_whole(bytes, size))
        return damaged(path, "it is cut short, or a checksum is wrong", err);
    int width, height, channels;
    if (!stbi_info_from_memory(bytes, (int)size, &width, &height, &channels))
        return damaged(path, "bad header, or far too many pixels", err);
    DSP_TRY(check_size(path, height, width, err));

    /* Only asking for RGBA gets the transparency of every kind of PNG. */
    unsigned char *pixels =
        stbi_load_from_memory(bytes, (int)size, &width, &height, &channels, STBI_rgb_alpha);
    if (!pixels)
        return damaged(path, stbi_failure_reason(), err);
    *out = (struct dsp_picture){{(uint32_t)height, (uint32_t)width}, STBI_rgb_alpha, pixels};
    return DSP_OK;
}

static bool has_mark(FILE *file, const char *mark, int whence)
{
    char bytes[MARK_BYTES];
    return fseek(file, whence == SEEK_END ? -(long)strlen(mark) : 0, whence) == 0 &&
           dsp_starts_with(bytes, fread(bytes, 1, strlen(mark), file), mark);
}

static bool looks_whole(FILE *file)
{
    return (has_mark(file, PNG_START, SEEK_SET) && has_mark(file, PNG_END, SEEK_END)) ||
           (has_mark(file, JPEG_START, SEEK_SET) && has_mark(file, JPEG_END, SEEK_END));
}

enum dsp_status dsp_decode_size(const char *path, struct dsp_sides *size, struct dsp_error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", path);
    int width, height, channels;
    bool plausible = looks_whole(file) && fseek(file, 0, SEEK_SET) == 0 &&
                     stbi_info_from_file(file, &width, &height, &channels);
    fclose(file);
    if (plausible) {
        *size = (struct dsp_sides){(uint32_t)height, (uint32_t)width};
        return check_size(path, height, width, err);
    }

    /* Some cameras append data to a good file, so only decoding it shows whether it is damaged. */
    struct dsp_picture picture;
    DSP_TRY(dsp_decode(path, &picture, err));
    *size = picture.size;
    free(picture.bytes);
    return DSP_OK;
}
