#include "worker/data/files.h"

#include <fcntl.h>
#include <fts.h>
#include <sys/stat.h>

#include "common/log.h"
#include "worker/data/buffer.h"
#include "worker/data/names.h"

#define WILDCARDS "*?["
#define DOCUMENTATION "@(readme|license|licence|copying)?(.*)"
#define DATA_NAMES "*.@(txt|jsonl|ndjson|json|csv|tsv|parquet|arrow|bin|gz|bz2|xz|zst|lz4|zip)"
#define NATIVE_NAMES "*.@(txt|jsonl|ndjson)?(.gz)"

/* Files that are left out for one reason. */
struct omission {
    size_t count;
    char *first;
};

struct walk {
    struct dsp_files *files;
    const json_t *held_out;
    const char *root;
    const char *pattern; /* Of paths under the root. It is empty for a folder. */
    size_t matches;
    struct omission documentation, binary, validation;
};

static void omit(struct omission *o, const char *path)
{
    if (o->count++ == 0)
        o->first = dsp_strdup(path);
}

static void report(struct omission *o, enum dsp_log_level level, const char *why)
{
    if (o->count == 1)
        dsp_log_at(level, "passed over %s, as %s", o->first, why);
    else if (o->count > 1)
        dsp_log_at(level, "passed over %s and %zu more, as %s", o->first, o->count - 1, why);
    free(o->first);
}

/* Globs. glob() would take "**" for "*", and so miss files without a word. */

/* What comes before the first slash. Release it with free(). */
static char *first_part(const char *path)
{
    char *part = dsp_strdup(path);
    *strchrnul(part, '/') = '\0';
    return part;
}

static const char *after_part(const char *path)
{
    const char *end = strchrnul(path, '/');
    return end + strspn(end, "/");
}

/* Whether `path` is, or is inside, what the pattern matches. For a folder, it is enough that something inside
 * it could be. */
static bool matches(const char *pattern, const char *path, bool is_folder)
{
    if (!*pattern || !*path)
        return !*pattern || is_folder;
    DSP_AUTOFREE char *wanted = first_part(pattern);
    if (strcmp(wanted, "**") == 0)
        return matches(after_part(pattern), path, is_folder) || matches(pattern, after_part(path), is_folder);
    DSP_AUTOFREE char *name = first_part(path);
    return fnmatch(wanted, name, 0) == 0 && matches(after_part(pattern), after_part(path), is_folder);
}

/* One file. */

static char *identity_of(const struct stat *about)
{
    return dsp_format("%ju:%ju", (uintmax_t)about->st_dev, (uintmax_t)about->st_ino);
}

/* gzip and UTF-16 have NUL bytes too, but hold text. A file that cannot be read is for its reader to report.
 */
static bool is_binary(const char *path)
{
    char head[4096];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = read(fd, head, sizeof head);
    close(fd);
    size_t size = got > 0 ? (size_t)got : 0;
    return memchr(head, '\0', size) && !dsp_starts_with(head, size, "\x1f\x8b") &&
           !dsp_starts_with(head, size, "\xff\xfe") && !dsp_starts_with(head, size, "\xfe\xff");
}

static void add(struct dsp_files *f, const char *path, const char *identity)
{
    json_array_append_new(f->paths, json_string_nocheck(path));
    if (identity)
        json_object_set_new(f->identities, identity, json_true());
}

static void visit_file(struct walk *w, const FTSENT *entry)
{
    DSP_AUTOFREE char *identity = identity_of(entry->fts_statp);
    if (dsp_is_named(entry->fts_name, DOCUMENTATION)) {
        omit(&w->documentation, entry->fts_path);
    } else if (json_object_get(w->held_out, identity)) {
        omit(&w->validation, entry->fts_path);
    } else if (!dsp_is_named(entry->fts_name, DATA_NAMES) && is_binary(entry->fts_path)) {
        omit(&w->binary, entry->fts_path);
    } else {
        w->matches++;
        if (!json_object_get(w->files->identities, identity))
            add(w->files, entry->fts_path, identity);
    }
}

/* The walk. */

static const char *under_root(const struct walk *w, const char *path)
{
    return path + strlen(w->root) + strspn(path + strlen(w->root), "/");
}

static enum dsp_status visit(struct walk *w, FTS *tree, FTSENT *entry, struct dsp_error *err)
{
    int kind = entry->fts_info;
    bool is_folder = kind == FTS_D || kind == FTS_DP || kind == FTS_DC || kind == FTS_DNR;
    if (entry->fts_level > 0 && (entry->fts_name[0] == '.' ||
                                 (is_folder && dsp_is_named(entry->fts_name, "*" DSP_TOKENIZER_SUFFIX)) ||
                                 !matches(w->pattern, under_root(w, entry->fts_path), is_folder)))
        fts_set(tree, entry, FTS_SKIP);
    else if (kind == FTS_DNR || kind == FTS_ERR || kind == FTS_NS)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %s", entry->fts_path,
                        strerror(entry->fts_errno));
    else if (kind == FTS_SLNONE)
        return dsp_fail(err, DSP_ERR_INPUT, "%s is a link to nothing", entry->fts_path);
    else if (kind == FTS_DEFAULT)
        return dsp_fail(err, DSP_ERR_INPUT, "%s is not a regular file; name the files that are",
                        entry->fts_path);
    else if (kind == FTS_F && entry->fts_level > 0)
        visit_file(w, entry);
    return DSP_OK;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static enum dsp_status walk_tree(struct walk *w, struct dsp_error *err)
{
    FTS *tree = fts_open((char *const[]){(char *)w->root, NULL}, FTS_LOGICAL, by_name);
    if (!tree)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", w->root);
    enum dsp_status status = DSP_OK;
    FTSENT *entry;
    while (status == DSP_OK && (entry = fts_read(tree)))
        status = visit(w, tree, entry, err);
    if (status == DSP_OK && errno != 0)
        status = dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", w->root);
    fts_close(tree);
    w->files->held_out += w->validation.count;
    report(&w->documentation, DSP_LOG_INFO, "documentation");
    report(&w->validation, DSP_LOG_INFO, "validation data");
    report(&w->binary, DSP_LOG_WARNING, "binary");
    return status;
}

/* A folder's doubts. */

/* The name's extension, looking past a ".gz"; a mere number is none. Release it with free(). */
static char *type_of(const char *path)
{
    DSP_AUTOFREE char *name = dsp_strdup(basename(path));
    if (dsp_is_named(name, NATIVE_NAMES))
        return dsp_strdup(".txt");
    if (dsp_is_named(name, "*.gz"))
        *strrchr(name, '.') = '\0';
    return dsp_strdup(dsp_is_named(name, "*.[a-z]*([a-z0-9~])") ? strrchr(name, '.') : "");
}

static enum dsp_status check_folder(const struct walk *w, size_t first, struct dsp_error *err)
{
    const char *leader = NULL, *train = NULL, *held_out = NULL;
    for (size_t i = first; i < json_array_size(w->files->paths); i++) {
        const char *path = under_root(w, json_string_value(json_array_get(w->files->paths, i)));
        leader = leader ? leader : path;
        DSP_AUTOFREE char *usual = type_of(leader), *type = type_of(path);
        const char *likelier = *usual && !dsp_is_named(path, NATIVE_NAMES) ? leader : *type ? path : leader;
        if (strcasecmp(usual, type) != 0)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "%s has files of several types, such as %s and %s; choose with a glob, such as "
                            "%s/**/*%s",
                            w->root, leader, path, w->root, strrchr(likelier, '.'));
        DSP_AUTOFREE char *top = first_part(path);
        if (dsp_is_named(top, DSP_TRAIN_NAMES))
            train = path;
        else if (dsp_is_named(top, DSP_HELD_OUT_NAMES))
            held_out = path;
        if (train && held_out)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "%s has both %s and %s, which look like training and held-out data; name each by "
                            "itself, or take all with the glob %s/*",
                            w->root, train, held_out, w->root);
    }
    return DSP_OK;
}

/* A set's items. */

static enum dsp_status add_tree(struct walk *w, struct dsp_error *err)
{
    size_t first = json_array_size(w->files->paths);
    DSP_AUTOFREE char *source = dsp_format("%s%s%s", w->root, *w->pattern ? "/" : "", w->pattern);
    json_array_append_new(w->files->sources, json_string_nocheck(source));
    DSP_TRY(walk_tree(w, err));
    if (w->matches == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s %s no files of text%s", source,
                        *w->pattern ? "matches" : "has",
                        w->validation.count ? " but the validation data" : "");
    return *w->pattern ? DSP_OK : check_folder(w, first, err);
}

/* A name that exists is never a glob. */
static enum dsp_status add_source(struct dsp_files *f, const struct dsp_data_request *request,
                                  const char *name, const json_t *held_out, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_request_path(request, name);
    struct stat about;
    bool exists = stat(path, &about) == 0;
    if (exists && S_ISDIR(about.st_mode)) {
        for (char *end = strchr(path, '\0'); end > path + 1 && end[-1] == '/';)
            *--end = '\0';
        return add_tree(&(struct walk){f, held_out, path, .pattern = ""}, err);
    }
    if (exists || !strpbrk(name, WILDCARDS)) {
        DSP_AUTOFREE char *identity = exists ? identity_of(&about) : NULL;
        json_array_append_new(f->sources, json_string_nocheck(path));
        add(f, path, identity);
        return DSP_OK;
    }
    const char *slash = memrchr(name, '/', strcspn(name, WILDCARDS));
    DSP_AUTOFREE char *folder =
        slash ? dsp_format("%.*s", (int)DSP_MAX(slash - name, 1), name) : dsp_strdup(".");
    DSP_AUTOFREE char *root = dsp_request_path(request, folder);
    return add_tree(&(struct walk){f, held_out, root, .pattern = slash ? slash + 1 : name}, err);
}

enum dsp_status dsp_files_list(struct dsp_files *f, const struct dsp_data_request *request,
                               const struct dsp_set *set, const json_t *held_out, struct dsp_error *err)
{
    *f = (struct dsp_files){json_array(), json_array(), .identities = json_object()};
    for (size_t i = 0; i < json_array_size(set->sources); i++)
        if (add_source(f, request, json_string_value(json_array_get(set->sources, i)), held_out, err) !=
            DSP_OK)
            return dsp_wrap(err, "%s", set->key);
    return DSP_OK;
}

void dsp_files_free(struct dsp_files *f)
{
    json_decref(f->identities);
    json_decref(f->sources);
    json_decref(f->paths);
}
