#include "proto/layout.h"

#include <jansson.h>

#include "common/bounds.h"
#include "common/text.h"

static enum dsp_status check_tensor(const Dsp__Tensor *t, size_t group_count, json_t *names, size_t *count,
                                    struct dsp_error *err)
{
    if (!t->name[0] || !dsp_text_is_plain(t->name) || strcmp(t->name, "__metadata__") == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "that is no name for a tensor");
    if (json_object_get(names, t->name))
        return dsp_fail(err, DSP_ERR_INPUT, "an earlier tensor has that name");
    json_object_set(names, t->name, json_true());
    if (t->group >= group_count)
        return dsp_fail(err, DSP_ERR_INPUT, "it is in group %u, and the model has %zu", t->group,
                        group_count);
    if (t->n_shape > DSP_MAX_RANK)
        return dsp_fail(err, DSP_ERR_INPUT, "it has %zu dimensions; the limit is %d", t->n_shape,
                        DSP_MAX_RANK);

    *count = 1;
    for (size_t i = 0; i < t->n_shape; i++)
        if (__builtin_mul_overflow(*count, t->shape[i], count) || *count > DSP_MAX_PARAMETERS)
            return dsp_fail(err, DSP_ERR_INPUT, "it has more than %" PRIu64 " elements", DSP_MAX_PARAMETERS);
    return DSP_OK;
}

static enum dsp_status place_tensors(struct dsp_layout *layout, const Dsp__Manifest *manifest,
                                     struct dsp_error *err)
{
    json_auto_t *names = json_object();
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        size_t count;
        if (check_tensor(manifest->tensors[i], manifest->n_groups, names, &count, err) != DSP_OK)
            return dsp_wrap(err, "tensor %zu, '%.200s'", i, manifest->tensors[i]->name);
        count = dsp_manifest_is_frozen(manifest, i) ? 0 : count;
        layout->tensors[i] = (struct dsp_extent){layout->count, count};
        layout->count += dsp_round_up(count, DSP_TENSOR_ALIGN);
        layout->parameter_count += count;
    }
    if (layout->count == 0 || layout->count > DSP_MAX_PARAMETERS)
        return dsp_fail(err, DSP_ERR_INPUT, "a model has 1 to %" PRIu64 " parameters, not %zu",
                        DSP_MAX_PARAMETERS, layout->count);
    return DSP_OK;
}

enum dsp_status dsp_layout_make(struct dsp_layout *layout, const Dsp__Manifest *manifest,
                                struct dsp_error *err)
{
    size_t tensor_count = manifest ? manifest->n_tensors : 0;
    if (tensor_count == 0 || tensor_count > DSP_MAX_TENSORS)
        return dsp_fail(err, DSP_ERR_INPUT, "a model has 1 to %d tensors, not %zu", DSP_MAX_TENSORS,
                        tensor_count);
    if (manifest->n_groups > DSP_MAX_GROUPS)
        return dsp_fail(err, DSP_ERR_INPUT, "a model has up to %d parameter groups, not %zu", DSP_MAX_GROUPS,
                        manifest->n_groups);
    if (manifest->frozen.len != (manifest->update_on_workers ? tensor_count : 0))
        return dsp_fail(err, DSP_ERR_INPUT, "its list of frozen tensors does not fit the model");

    struct dsp_layout made = {.tensors = dsp_alloc(tensor_count, sizeof *made.tensors),
                              .tensor_count = tensor_count};
    enum dsp_status status = place_tensors(&made, manifest, err);
    if (status == DSP_OK)
        *layout = made;
    else
        free(made.tensors);
    return status;
}

void dsp_layout_cut_norm_blocks(struct dsp_layout *layout)
{
    layout->norm_block = dsp_round_up(dsp_ceil_div(layout->count, DSP_MAX_NORM_BLOCKS), DSP_TENSOR_ALIGN);
}

size_t dsp_layout_most_shards(const struct dsp_layout *layout)
{
    return dsp_ceil_div(layout->count, DSP_MAX(layout->norm_block, 1));
}
