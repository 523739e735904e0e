#include "worker/models/vit.h"

struct dsp_vit {
    struct dsp_device *device;
    struct dsp_waves waves;
    struct dsp_linear embedding;
    struct dsp_transformer blocks;
    struct dsp_average average;
    struct dsp_classifier head;

    size_t max_patches;
    void *memory; /* On the device. It contains the blocks' buffers, the head's and those below. */
    uint32_t *starts;
    float *patches, *places, *means;
};

struct dsp_vit *dsp_vit_new(const struct dsp_vit_config *config, struct dsp_device *d,
                            struct dsp_weights *weights)
{
    size_t width = config->blocks.width, inputs = dsp_vit_patch_values(config);
    struct dsp_vit *m = DSP_NEW(struct dsp_vit);
    *m = (struct dsp_vit){.device = d, .waves.width = width, .average.width = width};
    /* The waves are of size 1, and would drown patches that started as small as the other layers do. */
    dsp_weights_add_linear(weights, "", "patch", inputs, width, 1 / sqrtf((float)inputs), &m->embedding);
    dsp_transformer_init(&m->blocks, &config->blocks, "", weights);
    dsp_weights_add_linear(weights, "", "head", width, config->classes, config->blocks.deviation,
                           &m->head.layer);
    m->embedding.precision = m->head.layer.precision = config->blocks.precision;
    return m;
}

void dsp_vit_free(struct dsp_vit *m)
{
    if (!m)
        return;
    m->device->ops->release(m->device, m->memory);
    dsp_transformer_free(&m->blocks);
    free(m);
}

/* Returns the bytes that it takes. There may be as many images as patches. */
static size_t place(struct dsp_vit *m, void *memory)
{
    struct dsp_arena arena = {.base = memory};
    size_t rows = m->max_patches;
    m->average.starts = m->starts = dsp_arena_take(&arena, rows + 1, 1);
    m->waves.places = m->places = dsp_arena_take(&arena, rows, 2);
    m->embedding.in = m->patches = dsp_arena_take(&arena, rows, m->embedding.inputs);
    dsp_arena_take_workspace(&arena, m->device, &m->embedding, rows);
    dsp_transformer_place(&m->blocks, m->device, &arena, rows);
    m->average.in = m->blocks.out;
    m->head.layer.in = m->means = dsp_arena_take(&arena, rows, m->average.width);
    m->head.d_in = dsp_arena_take(&arena, rows, m->average.width);
    dsp_classifier_place(&m->head, m->device, &arena, rows);
    return arena.used;
}

enum dsp_status dsp_vit_reserve(struct dsp_vit *m, size_t max_patches, struct dsp_error *err)
{
    DSP_ASSERT(max_patches > 0);
    m->device->ops->release(m->device, m->memory);
    m->memory = NULL;
    m->max_patches = max_patches;
    DSP_TRY(m->device->ops->alloc(m->device, place(m, NULL), &m->memory, err));
    place(m, m->memory);
    return DSP_OK;
}

enum dsp_status dsp_vit_run(struct dsp_vit *m, const struct dsp_image_batch *batch, struct dsp_pass pass,
                            struct dsp_marks *score, struct dsp_error *err)
{
    struct dsp_device *d = m->device;
    size_t rows = batch->starts[batch->images];
    DSP_ASSERT(rows <= m->max_patches && batch->images <= rows);
    d->ops->upload(d, m->starts, batch->starts, (batch->images + 1) * sizeof *m->starts);
    d->ops->upload(d, m->places, batch->places, 2 * rows * sizeof *m->places);
    d->ops->upload(d, m->patches, batch->patches, rows * m->embedding.inputs * sizeof *m->patches);
    dsp_classifier_aim(&m->head, d, batch->images, batch->labels);
    m->waves.rows = m->embedding.rows = rows;
    m->average.sequences = batch->images;

    d->layers->waves(d, &m->waves, m->blocks.in);
    d->layers->linear(d, &m->embedding, m->blocks.in, m->blocks.in);
    dsp_transformer_forward(&m->blocks, d, (struct dsp_sequences){batch->images, rows, m->starts});
    d->layers->average(d, &m->average, m->means);
    dsp_classifier_run(&m->head, d, pass);
    if (pass.learn) {
        d->layers->average_backward(d, &m->average, m->head.d_in, m->blocks.d_out);
        dsp_transformer_backward(&m->blocks, d);
        d->layers->linear_backward(d, &m->embedding, m->blocks.d_in, NULL);
    }
    return dsp_classifier_score(&m->head, d, score, err);
}
