#include "worker/data/picture.h"

struct dsp_sides dsp_patch_grid(struct dsp_sides size, uint32_t side)
{
    return (struct dsp_sides){(uint32_t)dsp_ceil_div(size.height, side),
                              (uint32_t)dsp_ceil_div(size.width, side)};
}

static void convert_row(const struct dsp_picture *p, size_t row, size_t channels, float *out)
{
    bool colour = p->channels >= 3, has_alpha = p->channels % 2 == 0;
    const unsigned char *pixel = p->bytes + row * p->size.width * p->channels;
    for (size_t x = 0; x < p->size.width; x++, pixel += p->channels) {
        float alpha = has_alpha ? (float)pixel[p->channels - 1] / 255 : 1;
        for (size_t c = 0; c < channels; c++) {
            float value = pixel[colour ? c : 0];
            if (colour && channels == 1)
                value = 0.299F * (float)pixel[0] + 0.587F * (float)pixel[1] + 0.114F * (float)pixel[2];
            *out++ = alpha * (value / 127.5F - 1);
        }
    }
}

/* Works out item `index` of `to`, from `from` items of `size` values each. The filter is a triangle, which
 * widens when shrinking so that every input counts: PyTorch's antialiased bilinear. */
static void resample(const float *restrict in, size_t from, size_t to, size_t index, size_t size,
                     float *restrict out)
{
    double scale = (double)from / (double)to, radius = DSP_MAX(scale, 1),
           centre = scale * ((double)index + 0.5);
    size_t first = (size_t)DSP_MAX(centre - radius + 0.5, 0),
           end = DSP_MIN((size_t)(centre + radius + 0.5), from);
    float total = 0;
    memset(out, 0, size * sizeof *out);
    for (size_t item = first; item < end; item++) {
        float weight = (float)(1 - fabs((double)item + 0.5 - centre) / radius);
        total += weight;
        for (size_t i = 0; i < size; i++)
            out[i] += weight * in[item * size + i];
    }
    for (size_t i = 0; i < size; i++)
        out[i] /= total;
}

/* Copies row `y` of the image into the patches that it crosses. */
static void scatter_row(const float *row, size_t y, struct dsp_sides size, struct dsp_patching patching,
                        float *patches)
{
    size_t side = patching.side, piece = side * patching.channels,
           values = (size_t)size.width * patching.channels;
    float *to = patches + (y / side * dsp_ceil_div(size.width, side) * side + y % side) * piece;
    for (size_t at = 0; at < values; at += piece, to += side * piece)
        memcpy(to, row + at, DSP_MIN(piece, values - at) * sizeof *row);
}

enum dsp_status dsp_picture_cut(const struct dsp_picture *p, struct dsp_sides size,
                                struct dsp_patching patching, float *patches, struct dsp_error *err)
{
    size_t channels = patching.channels, values = size.width * channels;
    size_t row_values = DSP_MAX(p->size.width, size.width) * channels;
    float *row = calloc(row_values + p->size.height * values, sizeof *row);
    if (!row)
        return dsp_fail(err, DSP_ERR_MEMORY, "no memory for %u x %u pixels", p->size.width, p->size.height);

    float *narrowed = row + row_values; /* At the old height and the new width. */
    for (size_t y = 0; y < p->size.height; y++) {
        bool same_width = p->size.width == size.width;
        convert_row(p, y, channels, same_width ? narrowed + y * values : row);
        for (size_t x = 0; !same_width && x < size.width; x++)
            resample(row, p->size.width, size.width, x, channels, narrowed + y * values + x * channels);
    }

    struct dsp_sides grid = dsp_patch_grid(size, patching.side);
    memset(patches, 0, channels * patching.side * patching.side * grid.height * grid.width * sizeof *patches);
    for (size_t y = 0; y < size.height; y++) {
        resample(narrowed, p->size.height, size.height, y, values, row);
        scatter_row(row, y, size, patching, patches);
    }
    free(row);
    return DSP_OK;
}
