#include "proto/export_plan.h"

#include "common/text.h"

void dsp_export_plan_free(struct dsp_export_plan *plan)
{
    for (size_t i = 0; i < plan->tensor_count; i++)
        free(plan->tensors[i].views);
    free(plan->tensors);
    free(plan->sources);
    json_decref(plan->source_indices);
    json_decref(plan->root);
    *plan = (struct dsp_export_plan){0};
}

/* The text. */

static enum dsp_status parse(const Dsp__Manifest *manifest, json_t **root, struct dsp_error *err)
{
    json_error_t fault;
    *root =
        json_loads(manifest->export_plan[0] ? manifest->export_plan : "{}", JSON_REJECT_DUPLICATES, &fault);
    if (!*root || json_unpack_ex(*root, &fault, JSON_VALIDATE_ONLY, "{s?{} s?{} s?s !}", "sources", "tensors",
                                 "generation_config") != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s", fault.text);
    return DSP_OK;
}

bool dsp_export_plan_converts(const Dsp__Manifest *manifest)
{
    json_auto_t *root = NULL;
    return parse(manifest, &root, &(struct dsp_error){0}) != DSP_OK ||
           json_object_size(json_object_get(root, "sources")) > 0 ||
           json_object_size(json_object_get(root, "tensors")) > 0;
}

char *dsp_export_plan_generation_config(const Dsp__Manifest *manifest)
{
    json_auto_t *root = json_loads(manifest->export_plan, 0, NULL);
    const char *text = json_string_value(json_object_get(root, "generation_config"));
    return text ? dsp_strdup(text) : NULL;
}

static bool read_number(const json_t *value, uint64_t *out)
{
    *out = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && *out <= DSP_MAX_PARAMETERS;
}

static bool read_numbers(const json_t *list, uint64_t out[DSP_MAX_RANK])
{
    bool valid = json_is_array(list) && json_array_size(list) <= DSP_MAX_RANK;
    for (size_t i = 0; valid && i < json_array_size(list); i++)
        valid = read_number(json_array_get(list, i), &out[i]);
    return valid;
}

static enum dsp_status read_shape(const json_t *list, uint64_t shape[DSP_MAX_RANK], uint32_t *rank,
                                  uint64_t *count, struct dsp_error *err)
{
    if (!read_numbers(list, shape))
        return dsp_fail(err, DSP_ERR_INPUT, "its shape is not a list of at most %d sizes", DSP_MAX_RANK);
    *rank = (uint32_t)json_array_size(list);
    *count = 1;
    for (uint32_t i = 0; i < *rank; i++)
        if (__builtin_mul_overflow(*count, shape[i], count) || *count > DSP_MAX_PARAMETERS)
            return dsp_fail(err, DSP_ERR_INPUT, "it has more than %" PRIu64 " elements", DSP_MAX_PARAMETERS);
    return DSP_OK;
}

static enum dsp_status check_name(const char *name, struct dsp_error *err)
{
    if (!name[0] || !dsp_text_is_plain(name) || strcmp(name, "__metadata__") == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "that is no name for a tensor");
    return DSP_OK;
}

/* The sources. */

static struct dsp_stored_tensor source_of(char *name, const char *type, const uint64_t *shape, size_t rank)
{
    struct dsp_stored_tensor source = {.rank = (uint32_t)rank, .count = 1};
    source.name = name;
    snprintf(source.type, sizeof source.type, "%s", type);
    for (size_t i = 0; i < rank; i++)
        source.count *= source.shape[i] = shape[i];
    return source;
}

struct dsp_stored_tensor *dsp_manifest_sources(const Dsp__Manifest *manifest)
{
    struct dsp_stored_tensor *sources = dsp_alloc(manifest->n_tensors, sizeof *sources);
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const Dsp__Tensor *t = manifest->tensors[i];
        sources[i] = source_of(t->name, "F32", t->shape, t->n_shape);
    }
    return sources;
}

static const struct dsp_stored_tensor *find_source(const struct dsp_export_plan *plan, const char *name)
{
    const json_t *index = json_object_get(plan->source_indices, name);
    return index ? &plan->sources[json_integer_value(index)] : NULL;
}

/* The first source to have a name keeps it. */
static enum dsp_status add_source(struct dsp_export_plan *plan, const struct dsp_stored_tensor *source,
                                  struct dsp_error *err)
{
    if (dsp_safetensors_type_size(source->type) == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "'%.200s' has a type that safetensors does not", source->name);
    if (find_source(plan, source->name))
        return DSP_OK;
    json_object_set_new_nocheck(plan->source_indices, source->name,
                                json_integer((json_int_t)plan->source_count));
    plan->sources =
        dsp_reserve(plan->sources, &plan->source_capacity, plan->source_count + 1, sizeof *source);
    plan->sources[plan->source_count++] = *source;
    return DSP_OK;
}

static enum dsp_status add_buffers(struct dsp_export_plan *plan, const struct dsp_user_states *states,
                                   struct dsp_error *err)
{
    for (size_t i = 0; i < states->count; i++) {
        const Dsp__UserState *item = states->items[i];
        if (!dsp_user_state_is_buffer(item))
            continue;
        struct dsp_stored_tensor source = source_of(item->name, item->type, item->shape, item->n_shape);
        source.bytes = item->bytes.data;
        DSP_TRY(add_source(plan, &source, err));
    }
    return DSP_OK;
}

/* Without `states`, the declaration is taken on trust. */
static enum dsp_status add_declared(struct dsp_export_plan *plan, const char *name, json_t *declaration,
                                    const struct dsp_user_states *states, struct dsp_error *err)
{
    const char *type, *blob = NULL;
    json_t *shape;
    if (json_unpack(declaration, "{ss so s?s !}", "dtype", &type, "shape", &shape, "blob", &blob) != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "it takes a dtype, a shape and perhaps a blob");
    DSP_TRY(check_name(name, err));
    struct dsp_stored_tensor source = source_of((char *)name, type, NULL, 0);
    DSP_TRY(read_shape(shape, source.shape, &source.rank, &source.count, err));
    if (states && !find_source(plan, name)) {
        const Dsp__UserState *item = blob ? dsp_user_states_find(states, blob, "") : NULL;
        if (!item || item->bytes.len != source.count * dsp_safetensors_type_size(type))
            return dsp_fail(err, DSP_ERR_INPUT, "the job has no values for it");
        source.bytes = item->bytes.data;
    }
    return add_source(plan, &source, err);
}

/* The exported tensors. */

static bool is_within_source(const struct dsp_view *view)
{
    uint64_t last = view->offset, reach;
    for (uint32_t i = 0; i < view->rank; i++)
        if (__builtin_mul_overflow(view->shape[i] - 1, view->strides[i], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    return last < view->source->count;
}

static enum dsp_status read_view(const struct dsp_export_plan *plan, json_t *fields, struct dsp_view *view,
                                 struct dsp_error *err)
{
    const char *source;
    json_t *offset, *shape, *strides;
    if (json_unpack(fields, "[sooo!]", &source, &offset, &shape, &strides) != 0 ||
        !read_number(offset, &view->offset) || !read_numbers(strides, view->strides) ||
        json_array_size(strides) != json_array_size(shape))
        return dsp_fail(err, DSP_ERR_INPUT, "it is not [source, offset, shape, strides]");
    if (!(view->source = find_source(plan, source)))
        return dsp_fail(err, DSP_ERR_INPUT, "there is no source '%.200s'", source);
    DSP_TRY(read_shape(shape, view->shape, &view->rank, &view->count, err));
    if (view->count == 0 || view->count > view->source->count || !is_within_source(view))
        return dsp_fail(err, DSP_ERR_INPUT, "it is empty, or not within the %" PRIu64 " elements of '%.200s'",
                        view->source->count, source);
    return DSP_OK;
}

static enum dsp_status read_views(const struct dsp_export_plan *plan, json_t *entry,
                                  struct dsp_exported_tensor *t, struct dsp_error *err)
{
    json_t *shape, *views;
    uint64_t left;
    if (json_unpack(entry, "{so so !}", "shape", &shape, "views", &views) != 0 || json_array_size(views) == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "it takes the name of a source, or a shape and a list of views");
    DSP_TRY(read_shape(shape, t->shape, &t->rank, &left, err));
    t->view_count = json_array_size(views);
    t->views = dsp_alloc(t->view_count, sizeof *t->views);
    for (size_t i = 0; i < t->view_count; i++) {
        struct dsp_view *view = &t->views[i];
        if (read_view(plan, json_array_get(views, i), view, err) != DSP_OK)
            return dsp_wrap(err, "view %zu", i);
        t->type = t->views[0].source->type;
        if (strcmp(view->source->type, t->type) != 0)
            return dsp_fail(err, DSP_ERR_INPUT, "it joins %s with %s", t->type, view->source->type);
        if (view->count > left)
            return dsp_fail(err, DSP_ERR_INPUT, "its views have more elements than its shape");
        left -= view->count;
    }
    return left == 0 ? DSP_OK : dsp_fail(err, DSP_ERR_INPUT, "its views have fewer elements than its shape");
}

static void take_whole(struct dsp_exported_tensor *t, const struct dsp_stored_tensor *source)
{
    t->type = source->type;
    t->rank = source->rank;
    memcpy(t->shape, source->shape, sizeof t->shape);
    t->views = DSP_NEW(struct dsp_view);
    t->views[0] = (struct dsp_view){source, 0, source->count, {source->count}, {1}, 1};
    t->view_count = 1;
}

static enum dsp_status read_tensor(const struct dsp_export_plan *plan, json_t *entry,
                                   struct dsp_exported_tensor *t, struct dsp_error *err)
{
    DSP_TRY(check_name(t->name, err));
    if (!json_is_string(entry))
        return read_views(plan, entry, t, err);
    const struct dsp_stored_tensor *source = find_source(plan, json_string_value(entry));
    if (!source)
        return dsp_fail(err, DSP_ERR_INPUT, "there is no source '%.200s'", json_string_value(entry));
    take_whole(t, source);
    return DSP_OK;
}

/* A source that no tensor of the plan uses is exported as it is. */
static enum dsp_status list_tensors(struct dsp_export_plan *plan, struct dsp_error *err)
{
    json_t *entries = json_object_get(plan->root, "tensors"), *entry;
    DSP_AUTOFREE bool *used = dsp_alloc(plan->source_count, sizeof *used);
    plan->tensors = dsp_alloc(json_object_size(entries) + plan->source_count, sizeof *plan->tensors);
    const char *name;
    json_object_foreach(entries, name, entry) {
        struct dsp_exported_tensor *t = &plan->tensors[plan->tensor_count++];
        t->name = name;
        if (read_tensor(plan, entry, t, err) != DSP_OK)
            return dsp_wrap(err, "tensor '%.200s'", name);
        for (size_t i = 0; i < t->view_count; i++)
            used[t->views[i].source - plan->sources] = true;
    }
    for (size_t i = 0; i < plan->source_count; i++) {
        if (used[i])
            continue;
        struct dsp_exported_tensor *t = &plan->tensors[plan->tensor_count++];
        t->name = plan->sources[i].name;
        if (json_object_get(entries, t->name))
            return dsp_fail(err, DSP_ERR_INPUT,
                            "tensor '%.200s' has the name of a source that is exported as it is", t->name);
        take_whole(t, &plan->sources[i]);
    }
    return DSP_OK;
}

/* The whole. */

static enum dsp_status resolve(struct dsp_export_plan *plan, const struct dsp_stored_tensor *tensors,
                               size_t count, const struct dsp_user_states *states, struct dsp_error *err)
{
    plan->source_indices = json_object();
    for (size_t i = 0; i < count; i++)
        DSP_TRY(add_source(plan, &tensors[i], err));
    if (states)
        DSP_TRY(add_buffers(plan, states, err));
    const char *name;
    json_t *declaration;
    json_object_foreach(json_object_get(plan->root, "sources"), name, declaration) {
        if (add_declared(plan, name, declaration, states, err) != DSP_OK)
            return dsp_wrap(err, "source '%.200s'", name);
    }
    return list_tensors(plan, err);
}

enum dsp_status dsp_export_plan_make(struct dsp_export_plan *plan, const Dsp__Manifest *manifest,
                                     const struct dsp_stored_tensor *tensors, size_t count,
                                     const struct dsp_user_states *states, struct dsp_error *err)
{
    if (parse(manifest, &plan->root, err) != DSP_OK || resolve(plan, tensors, count, states, err) != DSP_OK)
        return dsp_wrap(err, "the export plan");
    return DSP_OK;
}

enum dsp_status dsp_export_plan_preview(struct dsp_export_plan *plan, const Dsp__Manifest *manifest,
                                        struct dsp_error *err)
{
    DSP_AUTOFREE struct dsp_stored_tensor *tensors = dsp_manifest_sources(manifest);
    return dsp_export_plan_make(plan, manifest, tensors, manifest->n_tensors, NULL, err);
}

enum dsp_status dsp_export_plan_check(const Dsp__Manifest *manifest, struct dsp_error *err)
{
    DSP_SCOPED(dsp_export_plan_free) struct dsp_export_plan plan = {0};
    return manifest->export_plan[0] ? dsp_export_plan_preview(&plan, manifest, err) : DSP_OK;
}
