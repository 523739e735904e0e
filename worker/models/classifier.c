#include "worker/models/classifier.h"

/* A micro-batch is taken in slices: the logits of 8,192 tokens would be 1.6 GB with GPT-2's vocabulary. A
 * slice has at least this many rows, since each one makes a pass over the whole matrix. */
#define MIN_SLICE_ROWS 256

/* Rows' results reach the host through buffers of this many. */
#define PIECE ((size_t)1 << 13)

void dsp_classifier_place(struct dsp_classifier *c, const struct dsp_device *d, struct dsp_arena *arena,
                          size_t max_rows)
{
    size_t slice_rows = DSP_MAX(d->layers->slice_logits / c->layer.outputs, MIN_SLICE_ROWS);
    c->slice_rows = DSP_MIN(slice_rows, max_rows);
    c->targets = dsp_arena_take(arena, max_rows, 1);
    c->logits = dsp_arena_take(arena, c->slice_rows, c->layer.outputs);
    c->losses = dsp_arena_take(arena, max_rows, 1);
    c->hits = dsp_arena_take(arena, max_rows, 1);
    dsp_arena_take_workspace(arena, d, &c->layer, c->slice_rows);
}

static struct dsp_linear slice_of(const struct dsp_classifier *c, size_t first, size_t rows)
{
    struct dsp_linear slice = c->layer;
    slice.rows = rows;
    slice.in += first * slice.inputs;
    return slice;
}

void dsp_classifier_aim(struct dsp_classifier *c, struct dsp_device *d, size_t rows, const int32_t *targets)
{
    c->layer.rows = rows;
    d->ops->upload(d, c->targets, targets, rows * sizeof *targets);
}

void dsp_classifier_run(const struct dsp_classifier *c, struct dsp_device *d, struct dsp_pass pass)
{
    size_t rows = c->layer.rows;
    for (size_t first = 0; first < rows; first += c->slice_rows) {
        struct dsp_linear slice = slice_of(c, first, DSP_MIN(c->slice_rows, rows - first));
        struct dsp_cross_entropy loss = {
            .rows = slice.rows,
            .classes = slice.outputs,
            .targets = c->targets + first,
            .logits = c->logits,
            .losses = c->losses + first,
            .hits = c->hits + first,
            .scale = pass.loss_scale,
        };
        d->layers->linear(d, &slice, NULL, c->logits);
        d->layers->cross_entropy(d, &loss);
        if (pass.learn)
            d->layers->linear_backward(d, &slice, c->logits, c->d_in + first * slice.inputs);
    }
}

enum dsp_status dsp_classifier_score(const struct dsp_classifier *c, struct dsp_device *d,
                                     struct dsp_marks *score, struct dsp_error *err)
{
    float losses[PIECE], hits[PIECE];
    *score = (struct dsp_marks){0};
    for (size_t first = 0; first < c->layer.rows; first += PIECE) {
        size_t count = DSP_MIN(PIECE, c->layer.rows - first);
        d->ops->download(d, losses, c->losses + first, count * sizeof *losses);
        d->ops->download(d, hits, c->hits + first, count * sizeof *hits);
        DSP_TRY(d->ops->sync(d, err));
        for (size_t i = 0; i < count; i++) {
            score->loss_sum += losses[i];
            score->correct += hits[i];
        }
    }
    return DSP_OK;
}

enum dsp_status dsp_classifier_predict(const struct dsp_classifier *c, struct dsp_device *d, size_t row,
                                       float *logits, struct dsp_error *err)
{
    struct dsp_linear slice = slice_of(c, row, 1);
    d->layers->linear(d, &slice, NULL, c->logits);
    d->ops->download(d, logits, c->logits, slice.outputs * sizeof *logits);
    return d->ops->sync(d, err);
}
