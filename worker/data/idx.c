#include "worker/data/idx.h"

#include <zlib.h>

#include "worker/data/buffer.h"

#define UNSIGNED_BYTES 0x08
#define BLOCK_BYTES (1 << 20)

static enum dsp_status read_shape(struct dsp_idx *idx, gzFile file, struct dsp_error *err)
{
    unsigned char word[4];
    if (gzread(file, word, sizeof word) != sizeof word || word[0] || word[1] || word[2] < UNSIGNED_BYTES)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "not an IDX file; images come in those, or in a folder for each class");
    if (word[2] != UNSIGNED_BYTES || word[3] < 1 || word[3] > DSP_IDX_MAX_RANK)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "only IDX files of unsigned bytes in 1 to %d dimensions can be read",
                        DSP_IDX_MAX_RANK);
    *idx = (struct dsp_idx){.rank = word[3], .shape = {1, 1, 1, 1}, .size = 1};
    for (uint32_t i = 0; i < idx->rank; i++) {
        if (gzread(file, word, sizeof word) != sizeof word)
            return dsp_fail(err, DSP_ERR_INPUT, "cut short in its header");
        idx->shape[i] = dsp_big_endian(word);
        if (__builtin_mul_overflow(idx->size, idx->shape[i], &idx->size))
            return dsp_fail(err, DSP_ERR_INPUT, "its header is damaged");
    }
    return DSP_OK;
}

/* The buffer grows with what the file contains, since its header may be wrong. Reading to the end makes zlib
 * verify the checksum. */
static enum dsp_status read_values(struct dsp_buffer *values, size_t size, gzFile file, struct dsp_error *err)
{
    for (int got = 1; got > 0 && values->size <= size;) {
        DSP_TRY(dsp_buffer_reserve(values, BLOCK_BYTES, err));
        got = gzread(file, values->bytes + values->size, BLOCK_BYTES);
        values->size += (size_t)DSP_MAX(got, 0);
    }
    if (values->size != size)
        return dsp_fail(err, DSP_ERR_INPUT, "%s than the %zu bytes that its header promises",
                        values->size < size ? "cut short: fewer" : "more", size);
    return DSP_OK;
}

enum dsp_status dsp_idx_load(struct dsp_idx *idx, const char *path, struct dsp_error *err)
{
    gzFile file = gzopen(path, "rbe");
    if (!file)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", path);
    struct dsp_buffer values = {0};
    enum dsp_status status = read_shape(idx, file, err);
    if (status == DSP_OK)
        status = read_values(&values, idx->size, file, err);
    int fault; /* zlib reads ahead, so its own complaint is the true cause of any other. */
    gzerror(file, &fault);
    if (fault != Z_OK)
        status =
            dsp_fail(err, DSP_ERR_INPUT, "%s", fault == Z_ERRNO ? strerror(errno) : "damaged or cut short");
    gzclose(file);
    idx->bytes = (unsigned char *)values.bytes;
    return status == DSP_OK ? DSP_OK : dsp_wrap(err, "%s", path);
}
