#include "server/head/export.h"

#include "server/checkpoint/directory.h"
#include "server/head/model_dir.h"

#define SCRATCH_FILE ".unconverted.safetensors"

/* The export of one vector. Tensors that need no converting are copied straight into the file. Others are
 * read where they lie in the checkpoint; if there is none, or it has several parts, they are first copied
 * into a scratch file. A training state is always in a checkpoint. */
struct export_file {
    struct dsp_export_request request;
    enum dsp_vector vector;
    struct dsp_user_states user_states;
    char *directory;
    char *saved; /* Where a checkpoint of one part has its vectors, or NULL. */
    char *copy;  /* The file that a transfer fills. */
    bool converts, has_file;
    struct dsp_safetensors_writer file;
    struct dsp_error error;
};

static void on_closed(void *context)
{
    struct export_file *x = context;
    if (x->error.code == DSP_OK && x->vector == DSP_VECTOR_PARAMETERS)
        dsp_export_begin(&x->request, DSP_VECTOR_AVERAGE);
    else
        dsp_events_deliver(x->request.transfers->shards->events,
                           (struct dsp_head_event){DSP_HEAD_MODEL_EXPORTED, .error = &x->error});
    dsp_user_states_clear(&x->user_states);
    free(x->directory);
    free(x->saved);
    free(x->copy);
    free(x);
}

static enum dsp_status convert(struct export_file *x, const struct dsp_stored_tensor *tensors, size_t count)
{
    return dsp_model_dir_write(x->directory, x->request.spec->manifest, tensors, count, &x->user_states,
                               x->request.transfers->disk, &x->error);
}

static enum dsp_status convert_checkpoint(struct export_file *x)
{
    const struct dsp_spec *spec = x->request.spec;
    DSP_SCOPED(dsp_safetensors_close) struct dsp_safetensors file = {0};
    const struct dsp_stored_tensor *vector;
    DSP_TRY(dsp_safetensors_open(&file, x->saved, &x->error));
    DSP_TRY(dsp_vector_find(&file, x->vector, spec->layout.count, &vector, &x->error));
    DSP_AUTOFREE struct dsp_stored_tensor *tensors = dsp_manifest_sources(spec->manifest);
    for (size_t i = 0; i < spec->layout.tensor_count; i++)
        tensors[i].bytes = vector->bytes + spec->layout.tensors[i].offset * sizeof(float);
    return convert(x, tensors, spec->layout.tensor_count);
}

static enum dsp_status convert_training_state(struct export_file *x)
{
    DSP_SCOPED(dsp_safetensors_close) struct dsp_safetensors file = {0};
    DSP_TRY(dsp_safetensors_open(&file, x->saved, &x->error));
    DSP_AUTOFREE struct dsp_stored_tensor *model = dsp_alloc(file.tensor_count, sizeof *model);
    size_t count = 0;
    for (size_t i = 0; i < file.tensor_count; i++)
        if (file.tensors[i].name[0] != '@')
            model[count++] = file.tensors[i];
    return convert(x, model, count);
}

static enum dsp_status convert_copy(struct export_file *x)
{
    DSP_SCOPED(dsp_safetensors_close) struct dsp_safetensors file = {0};
    enum dsp_status status = dsp_safetensors_open(&file, x->copy, &x->error);
    unlink(x->copy);
    return status == DSP_OK ? convert(x, file.tensors, file.tensor_count) : status;
}

static void open_copy(struct export_file *x)
{
    const Dsp__Manifest *manifest = x->request.spec->manifest;
    const struct dsp_user_states *states = &x->user_states;
    DSP_AUTOFREE struct dsp_named_shape *shapes =
        dsp_alloc(manifest->n_tensors + states->count, sizeof *shapes);
    size_t count = 0;
    for (; count < manifest->n_tensors; count++) {
        const Dsp__Tensor *t = manifest->tensors[count];
        shapes[count] = (struct dsp_named_shape){t->name, t->shape, (uint32_t)t->n_shape, "F32"};
    }
    for (size_t i = 0; i < states->count; i++) {
        const Dsp__UserState *item = states->items[i];
        shapes[count] =
            (struct dsp_named_shape){item->name, item->shape, (uint32_t)item->n_shape, item->type};
        count += dsp_user_state_is_buffer(item);
    }
    x->copy = dsp_format("%s/%s", x->directory, x->converts ? SCRATCH_FILE : DSP_WEIGHTS_FILE);
    x->has_file = dsp_directory_make(x->directory, &x->error) == DSP_OK &&
                  dsp_safetensors_create(&x->file, x->copy, shapes, count, &x->error) == DSP_OK;
}

static void open_file(void *context)
{
    struct export_file *x = context;
    x->converts = dsp_export_plan_converts(x->request.spec->manifest);
    if (x->request.spec->manifest->update_on_workers)
        convert_training_state(x);
    else if (x->converts && x->saved && access(x->saved, F_OK) == 0)
        convert_checkpoint(x);
    else
        open_copy(x);
}

static void close_file(void *context)
{
    struct export_file *x = context;
    const struct dsp_user_states *states = &x->user_states;
    if (x->error.code != DSP_OK) {
        dsp_safetensors_discard(&x->file);
        return;
    }
    for (size_t i = 0; i < states->count; i++)
        if (dsp_user_state_is_buffer(states->items[i]))
            dsp_safetensors_append_bytes(&x->file, states->items[i]->bytes.data, states->items[i]->bytes.len);
    if (dsp_safetensors_publish(&x->file, &x->error) != DSP_OK)
        return;
    if (x->converts)
        convert_copy(x);
    else
        dsp_model_dir_write_files(x->directory, x->request.spec->manifest, states, &x->error);
}

static void on_copied(void *context, const struct dsp_error *error)
{
    struct export_file *x = context;
    if (error->code == DSP_ERR_SYSTEM)
        x->error = *error;
    else if (error->code != DSP_OK)
        dsp_error_set(&x->error, DSP_ERR_TRAINING, "cannot write %s: %s", x->copy, error->text);
    dsp_work_queue_submit(x->request.transfers->disk, close_file, on_closed, x);
}

static void on_opened(void *context)
{
    struct export_file *x = context;
    const struct dsp_export_request *r = &x->request;
    if (!x->has_file) {
        on_closed(x);
        return;
    }
    const struct dsp_layout *layout = &r->spec->layout;
    DSP_AUTOFREE struct dsp_range *ranges = dsp_alloc(layout->tensor_count, sizeof *ranges);
    for (size_t i = 0; i < layout->tensor_count; i++)
        ranges[i] = (struct dsp_range){x->vector, layout->tensors[i]};
    char *saved = x->saved ? dsp_checkpoint_dir_path(r->spec->setup->dir->checkpoints, r->checkpoint) : NULL;
    dsp_transfer_start(r->transfers, &(struct dsp_transfer_request){ranges, layout->tensor_count, saved,
                                                                    &x->file, on_copied, x});
}

/* An earlier run of the job may have had an average. */
static void remove_files(void *context)
{
    struct export_file *x = context;
    dsp_model_dir_remove(x->directory, &x->user_states);
}

void dsp_export_begin(const struct dsp_export_request *request, enum dsp_vector vector)
{
    struct export_file *x = DSP_NEW(struct export_file);
    *x = (struct export_file){*request, .vector = vector};
    dsp_user_states_share(&x->user_states, request->user_states);
    x->directory = dsp_job_dir_file(request->spec->setup->dir,
                                    vector == DSP_VECTOR_AVERAGE ? DSP_MODEL_DIR "/ema" : DSP_MODEL_DIR);
    if (request->checkpoint != DSP_NO_VERSION)
        x->saved =
            dsp_checkpoint_dir_vectors_path(request->spec->setup->dir->checkpoints, request->checkpoint);
    if (dsp_store_has(request->spec->shape, vector))
        dsp_work_queue_submit(request->transfers->disk, open_file, on_opened, x);
    else
        dsp_work_queue_submit(request->transfers->disk, remove_files, on_closed, x);
}
