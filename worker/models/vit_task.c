/* A vit that learns to classify images. */

#include "worker/data/images.h"
#include "worker/models/task.h"
#include "worker/models/vit_config.h"

#define NO_CURRICULUM "cuts samples to a length, and an image has none to cut; a vit cannot have one"

struct vit_task {
    struct dsp_task task;
    struct dsp_vit_config config;
    struct dsp_vit *model;
    struct dsp_images *images;

    /* The micro-batch being put together. */
    uint32_t *starts;
    float *patches, *places;
    int32_t *labels;
};

static struct vit_task *vit_of(struct dsp_task *t)
{
    return DSP_OWNER_OF(t, struct vit_task, task);
}

static void free_batch(struct vit_task *v)
{
    free(v->labels);
    free(v->places);
    free(v->patches);
    free(v->starts);
}

static enum dsp_status reserve(struct dsp_task *t, size_t max_tokens, struct dsp_error *err)
{
    struct vit_task *v = vit_of(t);
    DSP_TRY(dsp_vit_reserve(v->model, max_tokens, err));
    free_batch(v);
    v->starts = calloc(max_tokens + 1, sizeof *v->starts);
    v->patches = calloc(max_tokens, dsp_vit_patch_values(&v->config) * sizeof *v->patches);
    v->places = calloc(max_tokens, 2 * sizeof *v->places);
    v->labels = calloc(max_tokens, sizeof *v->labels);
    return v->starts && v->patches && v->places && v->labels
               ? DSP_OK
               : dsp_fail(err, DSP_ERR_MEMORY, "out of host memory");
}

static void write_places(struct dsp_sides grid, float *places)
{
    for (uint32_t y = 0; y < grid.height; y++) {
        for (uint32_t x = 0; x < grid.width; x++) {
            *places++ = ((float)y + 0.5F) / (float)grid.height;
            *places++ = ((float)x + 0.5F) / (float)grid.width;
        }
    }
}

static enum dsp_status run(struct dsp_task *t, const struct dsp_task_batch *batch,
                           struct dsp_task_result *result, struct dsp_error *err)
{
    struct vit_task *v = vit_of(t);
    if (batch->max_length != UINT32_MAX)
        return dsp_fail(err, DSP_ERR_INPUT, "a curriculum " NO_CURRICULUM);
    size_t first = batch->pass.learn ? 0 : t->catalog.train.count;
    for (size_t i = 0; i < batch->count; i++) {
        size_t start = v->starts[i];
        float *patches = v->patches + start * dsp_vit_patch_values(&v->config);
        struct dsp_image image;
        DSP_TRY(dsp_images_get(v->images, first + batch->samples[i], patches, &image, err));
        write_places(image.grid, v->places + 2 * start);
        v->labels[i] = image.label;
        v->starts[i + 1] = v->starts[i] + image.grid.height * image.grid.width;
    }
    result->weight = (double)batch->count;
    struct dsp_image_batch packed = {batch->count, v->starts, v->patches, v->places, v->labels};
    return dsp_vit_run(v->model, &packed, batch->pass, &result->score, err);
}

static void close_vit(struct dsp_task *t)
{
    struct vit_task *v = vit_of(t);
    free_batch(v);
    dsp_vit_free(v->model);
    dsp_images_free(v->images);
    free(v);
}

static const struct dsp_task_ops ops = {dsp_task_load_or_randomize, reserve, run, close_vit};

enum dsp_status dsp_vit_task_open(const struct dsp_data_request *request, struct dsp_device *d,
                                  struct dsp_task **out, struct dsp_error *err)
{
    struct vit_task *v = DSP_NEW(struct vit_task);
    struct dsp_task *t = *out = &v->task;
    *t = (struct dsp_task){.ops = &ops, .device = d, .init_folder = dsp_task_init_folder(request)};
    struct dsp_settings *s = request->settings;
    json_auto_t *classes = json_object();
    dsp_vit_config_read(&v->config, s, t->init_folder, classes);
    static const char *const curricula[] = {"curriculum_learning",
                                            "data_efficiency.data_sampling.curriculum_learning"};
    for (size_t i = 0; i < DSP_COUNT_OF(curricula); i++)
        if (dsp_task_config_enables(s, curricula[i]))
            dsp_settings_refuse(s, curricula[i], NO_CURRICULUM);
    DSP_TRY(dsp_task_check_keys(s, err));

    struct dsp_patching patching = {(uint32_t)v->config.patch_size, (uint32_t)v->config.channels};
    DSP_TRY(dsp_images_open(&t->catalog, request, patching, classes, &v->images, err));
    v->config.classes = json_object_size(classes);
    t->export_config = dsp_vit_config_export(&v->config, classes);
    v->config.blocks.precision = dsp_task_precision(s, d);
    v->model = dsp_vit_new(&v->config, d, &t->weights);
    return DSP_OK;
}
