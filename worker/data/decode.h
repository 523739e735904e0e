/* PNG and JPEG files, known by their content. Errors name the path. */
#pragma once

#include "worker/data/picture.h"

/* Finds an image's size. It reads only the two ends of a file, unless they suggest that it is damaged. */
enum dsp_status dsp_decode_size(const char *path, struct dsp_sides *size, struct dsp_error *err);

/* Release `out->bytes` with free(). */
enum dsp_status dsp_decode(const char *path, struct dsp_picture *out, struct dsp_error *err);
