#include "server/head/model_dir.h"

#include "proto/layout.h"

#define CONFIG_FILE "config.json"
#define GENERATION_FILE "generation_config.json"
#define BLOCK_BYTES (DSP_CHUNK_ELEMENTS * sizeof(float))

/* Gathers short runs of elements into writes of a useful size. */
struct output {
    struct dsp_safetensors_writer file;
    struct dsp_work_queue *queue;
    unsigned char *block;
    size_t used;
};

static void flush(struct output *out)
{
    dsp_safetensors_append_bytes(&out->file, out->block, out->used);
    dsp_work_queue_note_progress(out->queue);
    out->used = 0;
}

static void put(struct output *out, const unsigned char *bytes, size_t size)
{
    for (size_t part; size > 0; bytes += part, size -= part) {
        part = DSP_MIN(size, BLOCK_BYTES - out->used);
        memcpy(out->block + out->used, bytes, part);
        out->used += part;
        if (out->used == BLOCK_BYTES)
            flush(out);
    }
}

/* Writes the part of the view that starts at element `offset` of the source, along the axes from `axis` on.
 */
static void put_view(struct output *out, const struct dsp_view *view, size_t element_size, uint32_t axis,
                     uint64_t offset)
{
    if (axis == view->rank)
        put(out, view->source->bytes + offset * element_size, element_size);
    else if (axis + 1 == view->rank && view->strides[axis] == 1)
        put(out, view->source->bytes + offset * element_size, view->shape[axis] * element_size);
    else
        for (uint64_t i = 0; i < view->shape[axis] && !out->file.draft.fault; i++)
            put_view(out, view, element_size, axis + 1, offset + i * view->strides[axis]);
}

/* Wider types go first, so that every tensor is aligned. */
static int by_width_and_name(const void *first, const void *second)
{
    const struct dsp_exported_tensor *a = first, *b = second;
    int wider = (int)dsp_safetensors_type_size(b->type) - (int)dsp_safetensors_type_size(a->type);
    return wider ? wider : strcmp(a->name, b->name);
}

static enum dsp_status write_weights(const char *path, struct dsp_export_plan *plan,
                                     struct dsp_work_queue *queue, struct dsp_error *err)
{
    qsort(plan->tensors, plan->tensor_count, sizeof *plan->tensors, by_width_and_name);
    const struct dsp_exported_tensor *tensors = plan->tensors;
    DSP_AUTOFREE struct dsp_named_shape *shapes = dsp_alloc(plan->tensor_count, sizeof *shapes);
    for (size_t i = 0; i < plan->tensor_count; i++)
        shapes[i] =
            (struct dsp_named_shape){tensors[i].name, tensors[i].shape, tensors[i].rank, tensors[i].type};

    DSP_AUTOFREE unsigned char *block = dsp_alloc(BLOCK_BYTES, 1);
    struct output out = {.queue = queue, .block = block};
    DSP_TRY(dsp_safetensors_create(&out.file, path, shapes, plan->tensor_count, err));
    for (const struct dsp_exported_tensor *t = tensors; t < tensors + plan->tensor_count; t++)
        for (const struct dsp_view *view = t->views; view < t->views + t->view_count; view++)
            if (view->count > 0 && !out.file.draft.fault)
                put_view(&out, view, dsp_safetensors_type_size(t->type), 0, view->offset);
    flush(&out);
    return dsp_safetensors_publish(&out.file, err);
}

static enum dsp_status write_text(const char *directory, const char *name, const char *text,
                                  struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    return text && text[0] ? dsp_file_write(path, 0666, text, err) : DSP_OK;
}

static enum dsp_status write_blob(const char *directory, const Dsp__UserState *item, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, dsp_user_state_file_name(item));
    struct dsp_draft draft;
    DSP_TRY(dsp_draft_open(&draft, path, 0666, err));
    dsp_draft_write(&draft, item->bytes.data, item->bytes.len);
    return dsp_draft_publish(&draft, err);
}

enum dsp_status dsp_model_dir_write_files(const char *directory, const Dsp__Manifest *manifest,
                                          const struct dsp_user_states *states, struct dsp_error *err)
{
    for (size_t i = 0; i < states->count; i++)
        if (dsp_user_state_file_name(states->items[i]))
            DSP_TRY(write_blob(directory, states->items[i], err));
    DSP_AUTOFREE char *generation = dsp_export_plan_generation_config(manifest);
    DSP_TRY(write_text(directory, GENERATION_FILE, generation, err));
    return write_text(directory, CONFIG_FILE, manifest->export_config, err);
}

enum dsp_status dsp_model_dir_write(const char *directory, const Dsp__Manifest *manifest,
                                    const struct dsp_stored_tensor *tensors, size_t count,
                                    const struct dsp_user_states *states, struct dsp_work_queue *queue,
                                    struct dsp_error *err)
{
    DSP_SCOPED(dsp_export_plan_free) struct dsp_export_plan plan = {0};
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_WEIGHTS_FILE, directory);
    DSP_TRY(dsp_export_plan_make(&plan, manifest, tensors, count, states, err));
    DSP_TRY(dsp_directory_make(directory, err));
    DSP_TRY(write_weights(path, &plan, queue, err));
    return dsp_model_dir_write_files(directory, manifest, states, err);
}

static void remove_file(const char *directory, const char *name)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    unlink(path);
}

void dsp_model_dir_remove(const char *directory, const struct dsp_user_states *states)
{
    remove_file(directory, DSP_WEIGHTS_FILE);
    remove_file(directory, CONFIG_FILE);
    remove_file(directory, GENERATION_FILE);
    for (size_t i = 0; i < states->count; i++)
        if (dsp_user_state_file_name(states->items[i]))
            remove_file(directory, dsp_user_state_file_name(states->items[i]));
    rmdir(directory);
}
