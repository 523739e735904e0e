/* The labelled images that a config names. IDX files are kept in memory. For a folder, only the list of files
 * is kept, and an image is decoded each time that it is asked for. The validation sets' images follow the
 * training set's. */
#pragma once

#include "worker/data/catalog.h"
#include "worker/data/picture.h"

struct dsp_images;

/* Reads "dsparam.data", and fills in `catalog`, which then points into the result. An image's length is its
 * number of patches. The catalog must start zeroed, and be freed whatever the outcome.
 *
 * `classes` maps each class's name to its label, from 0 in order. If it is empty, it gets the training set's.
 */
enum dsp_status dsp_images_open(struct dsp_catalog *catalog, const struct dsp_data_request *request,
                                struct dsp_patching patching, json_t *classes, struct dsp_images **out,
                                struct dsp_error *err);
void dsp_images_free(struct dsp_images *images); /* Takes NULL. */

struct dsp_image {
    struct dsp_sides grid; /* Of patches. */
    int32_t label;
};

/* Writes an image's patches, as dsp_picture_cut() does. Fails if its file is damaged or has changed in size.
 */
enum dsp_status dsp_images_get(const struct dsp_images *images, size_t index, float *patches,
                               struct dsp_image *out, struct dsp_error *err);
