/* Fits y = 3x - 2 with an update of its own, SGD with momentum, and with its gradient buffers on a GPU. The
 * offset is frozen for the first steps. A padding of zeros gives the gradient two chunks, and the training
 * state two pieces. */
#include <dsparam.h>

#include "common/device.h"

enum { POINTS = 64, SLOPE = 0, OFFSET = 1, PADDING = 2, PADDING_COUNT = 300000, UNFREEZING_STEP = 3 };

static struct dsp_device *gpu;
static struct {
    float line[2], momentum[2], padding[PADDING_COUNT];
} state;

static const char header[] = "{\"line\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
                             "\"@rest\":{\"dtype\":\"F32\",\"shape\":[300002],\"data_offsets\":[8,1200016]}}";

static enum dsp_status join(struct dsp_worker *w, struct dsp_error *err)
{
    const struct dsp_tensor tensors[] = {{.name = "slope"},
                                         {.name = "offset"},
                                         {.name = "padding", .shape = &(uint64_t){PADDING_COUNT}, .rank = 1}};
    struct dsp_model model = {sizeof model,
                              tensors,
                              DSP_COUNT_OF(tensors),
                              sizeof *tensors,
                              .gpu = 1,
                              .update_on_workers = true,
                              .frozen = (bool[]){[OFFSET] = true, [PADDING] = false}};
    DSP_TRY(dsp_worker_declare(w, &model, err));
    DSP_TRY(dsp_device_open_gpu(0, &gpu, err));
    uint32_t lengths[POINTS];
    for (size_t i = 0; i < POINTS; i++)
        lengths[i] = 1;
    return dsp_worker_join(w, &(struct dsp_data){sizeof(struct dsp_data), lengths, POINTS, .follows = true},
                           err);
}

/* Adds to a tensor's gradient, and gives what that then is. */
static enum dsp_status add(struct dsp_worker *w, size_t tensor, float *value, struct dsp_error *err)
{
    float *gradient = dsp_worker_gradient(w, tensor), before;
    gpu->ops->download(gpu, &before, gradient, sizeof before);
    DSP_TRY(gpu->ops->sync(gpu, err));
    *value += before;
    gpu->ops->upload(gpu, gradient, value, sizeof *value);
    return gpu->ops->sync(gpu, err);
}

static enum dsp_status compute(struct dsp_worker *w, const struct dsp_batch *batch, struct dsp_error *err)
{
    struct dsp_result result = {sizeof result, .weight = (double)batch->sample_count};
    float sums[2] = {0};
    for (size_t i = 0; i < batch->sample_count; i++) {
        float x = 2.0F * (float)batch->samples[i] / POINTS - 1;
        float miss = state.line[SLOPE] * x + state.line[OFFSET] - (3 * x - 2);
        result.loss_sum += miss * miss;
        sums[SLOPE] += 2 * miss * x;
        sums[OFFSET] += 2 * miss;
    }
    for (size_t t = SLOPE; t <= OFFSET && dsp_worker_gradient(w, t); t++)
        DSP_TRY(add(w, t, &sums[t], err));
    return dsp_worker_report(w, &result, err);
}

static enum dsp_status update(struct dsp_worker *w, const struct dsp_batch *batch, struct dsp_error *err)
{
    for (size_t t = SLOPE; t <= OFFSET && batch->record && batch->used[t]; t++) {
        float mean = 0;
        DSP_TRY(add(w, t, &mean, err));
        state.momentum[t] = 0.5F * state.momentum[t] + mean;
        state.line[t] -= 0.1F * state.momentum[t];
    }
    struct dsp_result result = {.size = sizeof result};
    memcpy(&result.digest, state.line, sizeof state.line);
    return dsp_worker_report(w, &result, err);
}

static enum dsp_status hand_over(struct dsp_worker *w, bool saves, struct dsp_error *err)
{
    uint64_t size = strlen(header);
    char start[sizeof size + sizeof header];
    memcpy(start, &size, sizeof size);
    memcpy(start + sizeof size, header, sizeof header);
    DSP_TRY(saves ? dsp_worker_save(w, start, sizeof size + size, err)
                  : dsp_worker_load(w, start, sizeof size + size, err));
    DSP_TRY(saves ? dsp_worker_save(w, &state, sizeof state, err)
                  : dsp_worker_load(w, &state, sizeof state, err));
    return dsp_worker_report(w, &(struct dsp_result){.size = sizeof(struct dsp_result)}, err);
}

static enum dsp_status take_batch(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_batch batch = {.size = sizeof batch};
    DSP_TRY(dsp_worker_next(w, &batch, err));
    if (batch.kind < DSP_BATCH_SAVE && batch.update != batch.step) /* No step is skipped. */
        return dsp_fail(err, DSP_ERR_TRAINING, "a batch of kind %d has another step's update", batch.kind);
    switch (batch.kind) {
    case DSP_BATCH_STEP_BEGIN:
        return batch.step >= UNFREEZING_STEP ? dsp_worker_unfreeze(w, OFFSET, err) : DSP_OK;
    case DSP_BATCH_LEASED:
        return compute(w, &batch, err);
    case DSP_BATCH_STEP_END:
        return update(w, &batch, err);
    default:
        return hand_over(w, batch.kind == DSP_BATCH_SAVE, err);
    }
}

int main(void)
{
    struct dsp_worker *w = NULL;
    struct dsp_error err;
    enum dsp_status status =
        dsp_worker_connect(&(struct dsp_worker_options){.size = sizeof(struct dsp_worker_options)}, &w, &err);
    if (status == DSP_OK)
        status = join(w, &err);
    while (status == DSP_OK)
        status = take_batch(w, &err);
    dsp_worker_close(w);
    if (gpu)
        gpu->ops->close(gpu);
    if (status != DSP_DONE)
        fprintf(stderr, "own_update_worker: %s\n", err.text);
    return status != DSP_DONE;
}
