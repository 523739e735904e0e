#include "worker/data/folder.h"

#include <fts.h>
#include <sys/stat.h>

#include "common/log.h"
#include "worker/data/names.h"

#define CLASS_LEVEL 1

struct walk {
    FTS *tree;
    dsp_folder_visit_fn *visit;
    void *context;
    size_t stray_count;
    char *first_stray;
    char *train, *held_out; /* The paths of classes that are named so. */
};

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* ImageNet has the classes bullet_train and test_tube, so a longer name counts only if it has folders in it.
 */
static enum dsp_status check_class(struct walk *w, const FTSENT *class, const FTSENT *image,
                                   struct dsp_error *err)
{
    if (strpbrk(class->fts_name, "-_.") && image->fts_parent == class)
        return DSP_OK;
    char **path = dsp_is_named(class->fts_name, DSP_TRAIN_NAMES)      ? &w->train
                  : dsp_is_named(class->fts_name, DSP_HELD_OUT_NAMES) ? &w->held_out
                                                                      : NULL;
    if (path && !*path)
        *path = dsp_format("%.*s", (int)class->fts_pathlen, image->fts_path);
    if (!w->train || !w->held_out)
        return DSP_OK;
    return dsp_fail(
        err, DSP_ERR_INPUT,
        "\"%s\" and \"%s\" would be taken for classes, but look like training and held-out data; set "
        "dsparam.data.train to %s, and dsparam.data.validation to %s",
        basename(w->train), basename(w->held_out), w->train, w->held_out);
}

static enum dsp_status visit_image(struct walk *w, const FTSENT *entry, struct dsp_error *err)
{
    const FTSENT *class = entry;
    while (class->fts_level > CLASS_LEVEL)
        class = class->fts_parent;
    DSP_TRY(check_class(w, class, entry, err));
    struct dsp_folder_file file = {
        .path = entry->fts_path,
        .inner_path = entry->fts_path + class->fts_pathlen - class->fts_namelen,
        .class_name = class->fts_name,
        .bytes = (uint64_t)entry->fts_statp->st_size,
    };
    return w->visit(w->context, &file, err);
}

static enum dsp_status visit_entry(struct walk *w, FTSENT *entry, struct dsp_error *err)
{
    if (entry->fts_level >= CLASS_LEVEL && entry->fts_name[0] == '.') {
        fts_set(w->tree, entry, FTS_SKIP);
        return DSP_OK;
    }
    bool image = entry->fts_level > CLASS_LEVEL && dsp_is_named(entry->fts_name, "*.@(png|jpg|jpeg)");
    switch (entry->fts_info) {
    case FTS_D:
    case FTS_DP:
    case FTS_DC: /* A link back to a folder that is being read. */
        return DSP_OK;
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %s", entry->fts_path,
                        strerror(entry->fts_errno));
    case FTS_SLNONE:
        if (image)
            return dsp_fail(err, DSP_ERR_INPUT, "%s is a link to nothing", entry->fts_path);
        break;
    case FTS_F:
        if (image)
            return visit_image(w, entry, err);
        break;
    }
    if (w->stray_count++ == 0)
        w->first_stray = dsp_strdup(entry->fts_path);
    return DSP_OK;
}

enum dsp_status dsp_folder_walk(const char *folder, dsp_folder_visit_fn *visit, void *context,
                                struct dsp_error *err)
{
    char *const roots[] = {(char *)folder, NULL};
    struct walk w = {.tree = fts_open(roots, FTS_LOGICAL, by_name), .visit = visit, .context = context};
    if (!w.tree)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", folder);
    enum dsp_status status = DSP_OK;
    FTSENT *entry;
    while (status == DSP_OK && (entry = fts_read(w.tree)))
        status = visit_entry(&w, entry, err);
    if (status == DSP_OK && errno != 0)
        status = dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", folder);
    if (status == DSP_OK && w.stray_count > 0)
        dsp_warn(
            "passed over %zu files that are not a .png, .jpg or .jpeg inside a class's folder, such as %s",
            w.stray_count, w.first_stray);
    free(w.held_out);
    free(w.train);
    free(w.first_stray);
    fts_close(w.tree);
    return status;
}
