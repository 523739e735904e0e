#include "server/checkpoint/vectors.h"

#include "server/checkpoint/manifest.h"

static const char *const names[DSP_VECTOR_COUNT] = {"parameters", "moment1", "moment2", "average"};

struct dsp_part_name dsp_part_name(size_t shard, size_t shard_count)
{
    struct dsp_part_name name = {DSP_VECTORS_FILE};
    if (shard_count > 1)
        snprintf(name.text, sizeof name.text, "vectors-%zu.safetensors", shard);
    return name;
}

enum dsp_status dsp_part_create(struct dsp_safetensors_writer *w, const char *directory,
                                const struct dsp_slice *slice, struct dsp_store_shape shape,
                                struct dsp_error *err)
{
    struct dsp_named_shape shapes[DSP_VECTOR_COUNT];
    size_t count = 0;
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        if (dsp_store_has(shape, v))
            shapes[count++] = (struct dsp_named_shape){names[v], &slice->count, 1, "F32"};
    DSP_AUTOFREE char *path =
        dsp_format("%s/%s", directory, dsp_part_name(slice->shard, slice->shard_count).text);
    return dsp_safetensors_create(w, path, shapes, count, err);
}

enum dsp_status dsp_vector_find(const struct dsp_safetensors *file, enum dsp_vector vector, size_t count,
                                const struct dsp_stored_tensor **out, struct dsp_error *err)
{
    *out = dsp_safetensors_find(file, names[vector]);
    if (!*out && vector == DSP_VECTOR_AVERAGE)
        *out = dsp_safetensors_find(file, names[DSP_VECTOR_PARAMETERS]);
    if (!*out || (*out)->count < count || strcmp((*out)->type, "F32") != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s has no '%s' of the model's size", file->path, names[vector]);
    return DSP_OK;
}

static enum dsp_status read_cut(struct dsp_parts_reader *r, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_MANIFEST_FILE, r->directory), *text = NULL;
    DSP_SCOPED(dsp_checkpoint_free) struct dsp_checkpoint c = {0};
    DSP_TRY(dsp_file_read(path, DSP_MANIFEST_LIMIT, &text, NULL, err));
    DSP_TRY(dsp_checkpoint_decode(&c, text, err));
    r->cut = c.cut;
    r->parts = dsp_alloc(r->cut.shard_count, sizeof *r->parts);
    return DSP_OK;
}

static enum dsp_status read_stretch(struct dsp_parts_reader *r, enum dsp_vector vector, struct dsp_stretch at,
                                    float *values, struct dsp_error *err)
{
    size_t shard = dsp_slice_owner(&r->cut, at.in_vector);
    struct dsp_safetensors *part = &r->parts[shard];
    if (!part->path) {
        DSP_AUTOFREE char *path =
            dsp_format("%s/%s", r->directory, dsp_part_name(shard, r->cut.shard_count).text);
        DSP_TRY(dsp_safetensors_open(part, path, err));
    }
    bool is_moment = vector == DSP_VECTOR_MOMENT1 || vector == DSP_VECTOR_MOMENT2;
    if (is_moment && !dsp_safetensors_find(part, names[vector]))
        return DSP_OK;
    const struct dsp_stored_tensor *stored;
    DSP_TRY(dsp_vector_find(part, vector, at.in_slice + at.count, &stored, err));
    return dsp_safetensors_read(part, stored, at.in_slice, at.count, values, err);
}

enum dsp_status dsp_parts_read(struct dsp_parts_reader *r, enum dsp_vector vector, size_t offset,
                               size_t count, float *values, struct dsp_error *err)
{
    if (!r->parts)
        DSP_TRY(read_cut(r, err));
    DSP_ASSERT(offset + count <= r->cut.total);
    for (size_t done = 0; done < count;) {
        struct dsp_stretch at = dsp_vector_stretch(&r->cut, offset + done);
        at.count = DSP_MIN(at.count, count - done);
        DSP_TRY(read_stretch(r, vector, at, values + done, err));
        done += at.count;
    }
    return DSP_OK;
}

void dsp_parts_reader_close(struct dsp_parts_reader *r)
{
    for (size_t shard = 0; r->parts && shard < r->cut.shard_count; shard++)
        dsp_safetensors_close(&r->parts[shard]);
    free(r->parts);
}
