/* A task is a model with its data: all that dsworker needs to know about what it trains. */
#pragma once

#include "worker/data/texts.h"
#include "worker/models/classifier.h"
#include "worker/models/weights.h"

struct dsp_task;

struct dsp_task_batch {
    struct dsp_pass pass;    /* One that does not learn is over the validation samples. */
    const uint32_t *samples; /* NULL for the stream's current micro-batch. */
    size_t count;
    uint32_t max_length; /* Cut every sample to this. At least 1. */
};

static inline size_t dsp_task_batch_sample(const struct dsp_task_batch *batch, size_t i)
{
    return batch->samples ? batch->samples[i] : i;
}

struct dsp_task_result {
    double weight;
    struct dsp_marks score;
};

/* The weights need memory before any of the first three is called. */
struct dsp_task_ops {
    /* Writes the weights' first values. */
    enum dsp_status (*initialize)(struct dsp_task *t, uint64_t seed, struct dsp_error *err);
    /* Takes the memory for micro-batches of up to `max_tokens`. Before run(); after a failure,
     * it may be asked for less. */
    enum dsp_status (*reserve)(struct dsp_task *t, size_t max_tokens, struct dsp_error *err);
    enum dsp_status (*run)(struct dsp_task *t, const struct dsp_task_batch *batch,
                           struct dsp_task_result *result, struct dsp_error *err);
    void (*close)(struct dsp_task *t);
};

/* Each model's own struct embeds this. */
struct dsp_task {
    const struct dsp_task_ops *ops;
    struct dsp_device *device;
    struct dsp_weights weights;
    char *init_folder;    /* Where the weights start from, or NULL. */
    bool on_host;         /* The weights must be in host memory, whatever the device. */
    char *export_config;  /* JSON, or NULL. */
    json_t *export_files; /* The names of more files for the export -> their bytes, as strings; or NULL. */
    struct dsp_catalog catalog;
    struct dsp_texts
        texts; /* Empty unless the data is text. The caller advances its stream, if it has one. */
};

/* Opens what "dsparam.model" and "dsparam.data" describe. The caller asks for its own keys in the former
 * first, since any other is refused. The device is borrowed for the task's life. If it sets `*out`, close
 * that whatever the outcome. */
typedef enum dsp_status dsp_task_open_fn(const struct dsp_data_request *request, struct dsp_device *d,
                                         struct dsp_task **out, struct dsp_error *err);

dsp_task_open_fn dsp_task_open; /* Chooses among the others by "dsparam.model.type". */
dsp_task_open_fn dsp_gpt2_task_open, dsp_vit_task_open, dsp_synthetic_task_open;

/* Returns the path of "dsparam.model.init", or NULL. Release it with free(). */
char *dsp_task_init_folder(const struct dsp_data_request *request);

/* Refuses the keys that the model has not asked for, and returns the first fault. */
enum dsp_status dsp_task_check_keys(struct dsp_settings *s, struct dsp_error *err);

/* The `initialize` of a model that can start from a folder. */
enum dsp_status dsp_task_load_or_randomize(struct dsp_task *t, uint64_t seed, struct dsp_error *err);

/* The 16-bit type that the config enables, or DSP_F32. */
enum dsp_dtype dsp_task_wanted_precision(const struct dsp_settings *s);

/* The same type if the device can compute in it, or else DSP_F32. */
enum dsp_dtype dsp_task_precision(const struct dsp_settings *s, const struct dsp_device *d);

/* Whether one of DeepSpeed's sections, such as "fp16", is switched on. The head has checked it already. */
bool dsp_task_config_enables(const struct dsp_settings *s, const char *section);

void dsp_task_close(struct dsp_task *t); /* Takes NULL. */
