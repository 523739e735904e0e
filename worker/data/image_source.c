#include "worker/data/image_source.h"

#include <sys/stat.h>

#define MAX_SIDE 65535

static uint32_t read_side(struct dsp_settings *s, const char *key)
{
    int64_t side = 0;
    dsp_settings_integer(s, key, 1, MAX_SIDE, &side);
    return (uint32_t)side;
}

static void read_resize(struct dsp_image_source *source, struct dsp_settings *s)
{
    const json_t *resize = dsp_settings_value(s, "source.resize");
    if (!json_is_array(resize)) {
        source->shorter_side = read_side(s, "source.resize");
        return;
    }
    source->exact.height = read_side(s, "source.resize.0");
    source->exact.width = read_side(s, "source.resize.1");
    if (json_array_size(resize) != 2 || !source->exact.height || !source->exact.width)
        dsp_settings_expected(s, "source.resize", resize, "the shorter side, or [height, width]");
}

/* By MNIST's custom, train-images-idx3-ubyte goes with train-labels-idx1-ubyte. NULL for other names. */
static char *labels_beside(const char *path)
{
    const char *name = basename(path), *images = strstr(name, "images"),
               *rank = images ? strstr(images, "idx3") : NULL;
    if (!rank)
        return NULL;
    const char *between = images + strlen("images");
    return dsp_format("%.*slabels%.*sidx1%s", (int)(images - path), path, (int)(rank - between), between,
                      rank + strlen("idx3"));
}

static void read_keys(struct dsp_image_source *source, struct dsp_settings *s,
                      const struct dsp_data_request *request)
{
    const char *path = "", *labels = NULL;
    dsp_settings_text(s, "source.path", &path);
    dsp_settings_text(s, "source.labels", &labels);
    read_resize(source, s);
    dsp_settings_refuse_unknown(s, "source");
    if (!*path)
        dsp_settings_refuse(s, "source.path", "is missing");
    source->path = dsp_request_path(request, path);

    struct stat about;
    if (stat(source->path, &about) != 0) {
        dsp_settings_refuse(s, "source.path", "cannot open %s: %m", source->path);
    } else if (S_ISDIR(about.st_mode)) {
        if (labels)
            dsp_settings_refuse(s, "source.labels",
                                "is for IDX files; a folder's classes are the folders in it");
    } else if (!S_ISREG(about.st_mode)) {
        dsp_settings_refuse(s, "source.path", "%s is a stream, and only text can come from one",
                            source->path);
    } else {
        source->labels = labels ? dsp_request_path(request, labels) : labels_beside(source->path);
        if (!source->labels)
            dsp_settings_refuse(s, "source.labels",
                                "is needed if %s is an IDX file; if not, name a folder of classes",
                                source->path);
    }
}

enum dsp_status dsp_image_source_read(struct dsp_image_source *source, const struct dsp_set *set,
                                      size_t index, const struct dsp_data_request *request,
                                      struct dsp_error *err)
{
    /* A set's name may have dots in it, so the item has no dotted key, and is read as a config of its own. */
    json_t *given = json_array_get(set->sources, index);
    json_auto_t *values = json_is_object(given) ? json_pack("{s:O}", "source", given)
                                                : json_pack("{s:{s:O}}", "source", "path", given);
    struct dsp_settings s;
    dsp_settings_init(&s, values, NULL);
    *source = (struct dsp_image_source){0};
    read_keys(source, &s, request);
    if (dsp_settings_finish(&s, err) != DSP_OK)
        dsp_settings_refuse(request->settings, set->key, "%s", err->text + strlen("source."));
    return dsp_first_fault(request->settings, err);
}

void dsp_image_source_free(struct dsp_image_source *source)
{
    free(source->labels);
    free(source->path);
}

struct dsp_sides dsp_image_source_resize(const struct dsp_image_source *source, struct dsp_sides stored)
{
    if (!source->shorter_side)
        return source->exact.height ? source->exact : stored;
    uint64_t from = DSP_MIN(stored.height, stored.width), to = source->shorter_side;
    return (struct dsp_sides){(uint32_t)DSP_MIN(stored.height * to / from, UINT32_MAX),
                              (uint32_t)DSP_MIN(stored.width * to / from, UINT32_MAX)};
}
