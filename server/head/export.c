/* Writes model/: the tensors and the buffers, and config.json if the manifest has one. If there is an
 * average, the subdirectory ema/ gets the same files for that. */
#include <stdlib.h>
#include <unistd.h>

#include "server/head/internal.h"

struct export
{
    struct dsp_head *head;
    enum dsp_vector vector;
    char *directory, *weights, *config;
    bool begun;
    struct dsp_safetensors_writer file;
    struct dsp_error error;
};

static void export_vector(struct dsp_head *h, enum dsp_vector vector);

static void on_closed(void *export)
{
    struct export *x = export;
    if (x->error.code == DSP_OK && x->vector == DSP_VECTOR_PARAMETERS)
        export_vector(x->head, DSP_VECTOR_AVERAGE);
    else
        dsp_head_on_exported(x->head, x->error.code != DSP_OK ? &x->error : NULL);
    free(x->directory);
    free(x->weights);
    free(x->config);
    free(x);
}

/* On the lane. Nothing that it reads of the head's changes once the job has ended. */
static void open_file(void *export)
{
    struct export *x = export;
    const Dsp__Manifest *manifest = x->head->foundation.manifest;
    const struct dsp_user_states *states = &x->head->states;
    struct dsp_named_shape *shapes = dsp_alloc(manifest->n_tensors + states->count, sizeof *shapes);
    const char **types = dsp_alloc(manifest->n_tensors + states->count, sizeof *types);
    size_t count = 0;
    for (; count < manifest->n_tensors; count++) {
        const Dsp__Tensor *t = manifest->tensors[count];
        shapes[count] = (struct dsp_named_shape){t->name, t->shape, (uint32_t)t->n_shape};
        types[count] = "F32";
    }
    for (size_t i = 0; i < states->count; i++) {
        const Dsp__UserState *item = states->items[i];
        shapes[count] = (struct dsp_named_shape){item->name, item->shape, (uint32_t)item->n_shape};
        types[count] = item->type;
        count += dsp_user_state_is_buffer(item);
    }
    x->begun = dsp_directory_make(x->directory, &x->error) == DSP_OK &&
               dsp_safetensors_create_typed(&x->file, x->weights, shapes, types, count, &x->error) == DSP_OK;
    free(shapes);
    free(types);
}

static void close_file(void *export)
{
    struct export *x = export;
    const char *config = x->head->foundation.manifest->export_config;
    const struct dsp_user_states *states = &x->head->states;
    if (x->error.code != DSP_OK) {
        dsp_safetensors_discard(&x->file);
        return;
    }
    for (size_t i = 0; i < states->count; i++)
        if (dsp_user_state_is_buffer(states->items[i]))
            dsp_safetensors_append_bytes(&x->file, states->items[i]->bytes.data, states->items[i]->bytes.len);
    if (dsp_safetensors_publish(&x->file, &x->error) == DSP_OK && config[0])
        dsp_file_write(x->config, 0666, config, &x->error);
}

static void on_hauled(void *export, const struct dsp_error *failure)
{
    struct export *x = export;
    if (failure)
        dsp_error_set(&x->error, DSP_ERR_SYSTEM, "cannot write %s: %s", x->weights, failure->text);
    dsp_journal_run(&x->head->journal, close_file, on_closed, x);
}

static void on_opened(void *export)
{
    struct export *x = export;
    struct dsp_head *h = x->head;
    if (!x->begun) {
        on_closed(x);
        return;
    }
    const struct dsp_layout *layout = &h->foundation.layout;
    struct dsp_stretch *stretches = dsp_alloc(layout->tensor_count, sizeof *stretches);
    for (size_t i = 0; i < layout->tensor_count; i++)
        stretches[i] = (struct dsp_stretch){x->vector, layout->tensors[i]};
    char *saved = h->saving.step == h->progress.step
                      ? dsp_checkpoint_dir_vectors_path(h->setup.dir->checkpoints, h->saving.step)
                      : NULL;
    dsp_haul_start(
        h, &(struct dsp_haul_request){stretches, layout->tensor_count, saved, &x->file, on_hauled, x});
    free(saved);
    free(stretches);
}

/* An earlier run of the job may have had an average. */
static void remove_files(void *export)
{
    struct export *x = export;
    unlink(x->weights);
    unlink(x->config);
    rmdir(x->directory);
}

static void export_vector(struct dsp_head *h, enum dsp_vector vector)
{
    struct export *x = DSP_NEW(struct export);
    x->head = h;
    x->vector = vector;
    x->directory =
        dsp_job_dir_file(h->setup.dir, vector == DSP_VECTOR_AVERAGE ? DSP_MODEL_DIR "/ema" : DSP_MODEL_DIR);
    x->weights = dsp_format("%s/model.safetensors", x->directory);
    x->config = dsp_format("%s/config.json", x->directory);
    if (dsp_store_has(h->foundation.shape, vector))
        dsp_journal_run(&h->journal, open_file, on_opened, x);
    else
        dsp_journal_run(&h->journal, remove_files, on_closed, x);
}

void dsp_export_begin(struct dsp_head *h)
{
    export_vector(h, DSP_VECTOR_PARAMETERS);
}
