#include "worker/data/images.h"

#include "common/bounds.h"
#include "common/log.h"
#include "worker/data/buffer.h"
#include "worker/data/decode.h"
#include "worker/data/digest.h"
#include "worker/data/folder.h"
#include "worker/data/idx.h"
#include "worker/data/image_source.h"

struct source {
    struct dsp_image_source given;
    struct dsp_idx idx, labels; /* A folder has neither. */
};

struct entry {
    uint64_t at; /* Of its pixels in the IDX file, or of its path in `paths`. */
    struct dsp_sides stored;
    uint32_t source;
    int32_t label;
};

struct dsp_images {
    struct dsp_patching patching;
    struct source *sources;
    size_t source_count, source_capacity;
    size_t count;
    struct dsp_buffer entries, lengths, paths;
};

struct loader {
    crypto_generichash_state digest;
    struct dsp_images *images;
    const struct dsp_data_request *request;
    struct source *source; /* The one being read. */
    json_t *classes;
    const char *classes_from; /* NULL while more may be added. */
};

static enum dsp_status find_label(struct loader *l, const char *name, int32_t *label, struct dsp_error *err)
{
    if (!json_object_get(l->classes, name)) {
        if (l->classes_from)
            return dsp_fail(err, DSP_ERR_INPUT, "%s has the class \"%s\", which %s lacks",
                            l->source->given.path, name, l->classes_from);
        if (json_object_set_new(l->classes, name, json_integer((json_int_t)json_object_size(l->classes))) !=
            0)
            return dsp_fail(err, DSP_ERR_INPUT, "%s/%s: a class's name must be UTF-8", l->source->given.path,
                            name);
    }
    *label = (int32_t)json_integer_value(json_object_get(l->classes, name));
    return DSP_OK;
}

static enum dsp_status add_entry(struct loader *l, const char *path, struct entry entry,
                                 struct dsp_error *err)
{
    struct dsp_images *images = l->images;
    struct dsp_sides size = dsp_image_source_resize(&l->source->given, entry.stored);
    if ((uint64_t)size.height * size.width > DSP_MAX_PIXELS)
        return dsp_fail(err, DSP_ERR_INPUT, "%s comes to %u x %u pixels; the limit is %d in all", path,
                        size.width, size.height, DSP_MAX_PIXELS);
    if (images->count++ == DSP_MAX_SAMPLES)
        return dsp_fail(err, DSP_ERR_INPUT, "more than the limit of %d samples", DSP_MAX_SAMPLES);
    struct dsp_sides grid = dsp_patch_grid(size, images->patching.side);
    uint32_t length = grid.height * grid.width;
    entry.source = (uint32_t)(l->source - images->sources);
    dsp_digest_add(&l->digest, &size, sizeof size);
    dsp_digest_add(&l->digest, &entry.label, sizeof entry.label);
    DSP_TRY(dsp_buffer_append(&images->entries, &entry, sizeof entry, err));
    return dsp_buffer_append(&images->lengths, &length, sizeof length, err);
}

/* A file's name and size stand for its content in the fingerprint, which spares reading all of them. */
static enum dsp_status add_file(void *loader, const struct dsp_folder_file *file, struct dsp_error *err)
{
    struct loader *l = loader;
    struct entry entry = {.at = l->images->paths.size};
    DSP_TRY(find_label(l, file->class_name, &entry.label, err));
    DSP_TRY(dsp_decode_size(file->path, &entry.stored, err));
    DSP_TRY(dsp_buffer_append(&l->images->paths, file->path, strlen(file->path) + 1, err));
    dsp_digest_add(&l->digest, file->inner_path, strlen(file->inner_path) + 1);
    dsp_digest_add(&l->digest, &file->bytes, sizeof file->bytes);
    return add_entry(l, file->path, entry, err);
}

static enum dsp_status check_idx(const struct source *s, struct dsp_error *err)
{
    const uint32_t *shape = s->idx.shape;
    if (s->idx.rank < 3 || !shape[1] || !shape[2] || !shape[3] || shape[3] > 4)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "%s does not hold images: [count, height, width], and perhaps channels",
                        s->given.path);
    if (s->labels.rank != 1 || s->labels.size != shape[0])
        return dsp_fail(err, DSP_ERR_INPUT, "%s does not hold one label for each of the %u images in %s",
                        s->given.labels, shape[0], s->given.path);
    return DSP_OK;
}

/* Label n is the class "n". The classes are added in order, used or not, so that they keep their numbers. */
static enum dsp_status map_labels(struct loader *l, const struct dsp_idx *labels, int32_t map[UINT8_MAX + 1],
                                  struct dsp_error *err)
{
    bool used[UINT8_MAX + 1] = {false};
    int highest = -1;
    for (size_t i = 0; i < labels->size; i++) {
        used[labels->bytes[i]] = true;
        highest = DSP_MAX(highest, labels->bytes[i]);
    }
    for (int label = 0; label <= highest; label++) {
        char name[12];
        snprintf(name, sizeof name, "%d", label);
        if (used[label] || !l->classes_from)
            DSP_TRY(find_label(l, name, &map[label], err));
    }
    return DSP_OK;
}

static enum dsp_status add_idx(struct loader *l, struct dsp_error *err)
{
    struct dsp_idx *idx = &l->source->idx, *labels = &l->source->labels;
    int32_t map[UINT8_MAX + 1] = {0};
    DSP_TRY(dsp_idx_load(idx, l->source->given.path, err));
    DSP_TRY(dsp_idx_load(labels, l->source->given.labels, err));
    DSP_TRY(check_idx(l->source, err));
    DSP_TRY(map_labels(l, labels, map, err));
    dsp_digest_add(&l->digest, idx->bytes, idx->size);
    for (size_t i = 0; i < labels->size; i++) {
        struct entry entry = {
            i * (idx->size / labels->size), {idx->shape[1], idx->shape[2]}, .label = map[labels->bytes[i]]};
        DSP_TRY(add_entry(l, l->source->given.path, entry, err));
    }
    return DSP_OK;
}

static enum dsp_status add_set(struct loader *l, struct dsp_set *set, struct dsp_error *err)
{
    struct dsp_images *images = l->images;
    size_t before = images->count;
    for (size_t i = 0; i < json_array_size(set->sources); i++) {
        images->sources = dsp_reserve(images->sources, &images->source_capacity, images->source_count + 1,
                                      sizeof *images->sources);
        l->source = &images->sources[images->source_count++];
        *l->source = (struct source){0};
        DSP_TRY(dsp_image_source_read(&l->source->given, set, i, l->request, err));
        DSP_TRY(l->source->given.labels ? add_idx(l, err)
                                        : dsp_folder_walk(l->source->given.path, add_file, l, err));
    }
    set->count = images->count - before;
    return dsp_set_check_count(set, l->request->settings, err);
}

static const struct entry *entry_of(const struct dsp_images *images, size_t index)
{
    DSP_ASSERT(index < images->count);
    return (const struct entry *)images->entries.bytes + index;
}

static const char *path_of(const struct dsp_images *images, const struct entry *entry)
{
    const struct source *source = &images->sources[entry->source];
    return source->idx.bytes ? source->given.path : images->paths.bytes + entry->at;
}

/* Logs the largest image's path, because the head can report a sample that is too long only by its number.
 * The classes are logged so that the user can see whether the right folder was named. */
static void describe(const struct dsp_images *images, const uint32_t *lengths, json_t *classes)
{
    size_t largest = 0;
    for (size_t i = 0; i < images->count; i++)
        largest = lengths[i] > lengths[largest] ? i : largest;
    dsp_log("%zu images in %zu classes, the first being \"%s\"; the largest has %u patches (%s)",
            images->count, json_object_size(classes), json_object_iter_key(json_object_iter(classes)),
            lengths[largest], path_of(images, entry_of(images, largest)));
}

static enum dsp_status load(struct loader *l, struct dsp_catalog *catalog, struct dsp_error *err)
{
    if (l->request->stream)
        return dsp_fail(err, DSP_ERR_INPUT, "--stream is for text, and this job trains on images");
    DSP_TRY(dsp_catalog_read(catalog, l->request, err));
    dsp_digest_start(&l->digest);
    l->classes_from = json_object_size(l->classes) > 0 ? "the model in \"init\"" : NULL;
    DSP_TRY(add_set(l, &catalog->train, err));
    if (json_object_size(l->classes) < 2)
        dsp_settings_refuse(l->request->settings, catalog->train.key,
                            "has only the class \"%s\"; name the folder that holds a folder for each class",
                            json_object_iter_key(json_object_iter(l->classes)));
    DSP_TRY(dsp_first_fault(l->request->settings, err));
    l->classes_from = l->classes_from ? l->classes_from : "the training data";
    for (size_t i = 0; i < catalog->validation_set_count; i++)
        DSP_TRY(add_set(l, &catalog->validation[i], err));

    catalog->lengths = (const uint32_t *)l->images->lengths.bytes;
    catalog->validation_lengths = catalog->lengths + catalog->train.count;
    catalog->fingerprint = dsp_digest_end(&l->digest);
    describe(l->images, catalog->lengths, l->classes);
    return DSP_OK;
}

enum dsp_status dsp_images_open(struct dsp_catalog *catalog, const struct dsp_data_request *request,
                                struct dsp_patching patching, json_t *classes, struct dsp_images **out,
                                struct dsp_error *err)
{
    struct loader l = {.images = DSP_NEW(struct dsp_images), .request = request, .classes = classes};
    l.images->patching = patching;
    enum dsp_status status = load(&l, catalog, err);
    if (status == DSP_OK)
        *out = l.images;
    else
        dsp_images_free(l.images);
    return status;
}

void dsp_images_free(struct dsp_images *images)
{
    if (!images)
        return;
    for (size_t i = 0; i < images->source_count; i++) {
        free(images->sources[i].idx.bytes);
        free(images->sources[i].labels.bytes);
        dsp_image_source_free(&images->sources[i].given);
    }
    free(images->sources);
    free(images->paths.bytes);
    free(images->lengths.bytes);
    free(images->entries.bytes);
    free(images);
}

enum dsp_status dsp_images_get(const struct dsp_images *images, size_t index, float *patches,
                               struct dsp_image *out, struct dsp_error *err)
{
    const struct entry *entry = entry_of(images, index);
    const struct source *source = &images->sources[entry->source];
    struct dsp_sides size = dsp_image_source_resize(&source->given, entry->stored);
    *out = (struct dsp_image){dsp_patch_grid(size, images->patching.side), entry->label};
    if (source->idx.bytes) {
        struct dsp_picture stored = {entry->stored, source->idx.shape[3], source->idx.bytes + entry->at};
        return dsp_picture_cut(&stored, size, images->patching, patches, err);
    }

    struct dsp_picture picture;
    DSP_TRY(dsp_decode(path_of(images, entry), &picture, err));
    enum dsp_status status =
        picture.size.height == entry->stored.height && picture.size.width == entry->stored.width
            ? dsp_picture_cut(&picture, size, images->patching, patches, err)
            : dsp_fail(err, DSP_ERR_INPUT, "%s has changed since this worker started",
                       path_of(images, entry));
    free(picture.bytes);
    return status;
}
