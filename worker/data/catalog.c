#include "worker/data/catalog.h"

#include "common/log.h"

#define TRAIN "dsparam.data.train"
#define VALIDATION "dsparam.data.validation"

/* Takes over `key`. */
static struct dsp_set read_set(const char *name, char *key, json_t *given)
{
    json_t *sources = json_is_array(given) ? json_incref(given) : json_pack("[O*]", given);
    return (struct dsp_set){.name = dsp_strdup(name), .key = key, .sources = sources};
}

static void require_sources(struct dsp_settings *s, const struct dsp_set *set)
{
    if (json_array_size(set->sources) == 0)
        dsp_settings_refuse(s, set->key, "needs a path, or a list of paths");
}

static void read_validation(struct dsp_catalog *c, json_t *given)
{
    bool named = json_object_size(given) > 0 && !json_object_get(given, "path");
    c->validation = dsp_alloc(named ? json_object_size(given) : 1, sizeof *c->validation);
    if (!named) {
        c->validation[c->named_set_count++] = read_set("validation", dsp_strdup(VALIDATION), given);
        return;
    }
    const char *name;
    json_t *sources;
    json_object_foreach(given, name, sources)
        c->validation[c->named_set_count++] = read_set(name, dsp_format(VALIDATION ".%s", name), sources);
}

enum dsp_status dsp_catalog_read(struct dsp_catalog *c, const struct dsp_data_request *request,
                                 struct dsp_error *err)
{
    struct dsp_settings *s = request->settings;
    json_t *train = dsp_settings_value(s, TRAIN), *validation = dsp_settings_value(s, VALIDATION);
    dsp_settings_refuse_unknown(s, "dsparam.data");
    int64_t eval_every = 0;
    dsp_settings_integer(s, "dsparam.eval_every", 0, INT64_MAX, &eval_every);

    *c = (struct dsp_catalog){0};
    if (!request->stream) {
        c->train = read_set("train", dsp_strdup(TRAIN), train);
        require_sources(s, &c->train);
    }
    if (validation)
        read_validation(c, validation);
    if (eval_every > 0)
        c->validation_set_count = c->named_set_count;
    else if (validation)
        dsp_log(VALIDATION " is not read, since there is no dsparam.eval_every");
    for (size_t i = 0; i < c->validation_set_count; i++)
        require_sources(s, &c->validation[i]);
    return dsp_first_fault(s, err);
}

static void free_set(struct dsp_set *set)
{
    json_decref(set->sources);
    free(set->key);
    free(set->name);
}

void dsp_catalog_free(struct dsp_catalog *c)
{
    for (size_t i = 0; i < c->named_set_count; i++)
        free_set(&c->validation[i]);
    free(c->validation);
    free_set(&c->train);
}

size_t dsp_catalog_validation_count(const struct dsp_catalog *c)
{
    size_t count = 0;
    for (size_t i = 0; i < c->validation_set_count; i++)
        count += c->validation[i].count;
    return count;
}

enum dsp_status dsp_set_check_count(const struct dsp_set *set, struct dsp_settings *s, struct dsp_error *err)
{
    const json_t *first = json_array_get(set->sources, 0);
    if (set->count == 0)
        dsp_settings_refuse(s, set->key, "there are no samples in %s%s",
                            json_string_value(json_is_object(first) ? json_object_get(first, "path") : first),
                            json_array_size(set->sources) > 1 ? " or the other files" : "");
    return dsp_first_fault(s, err);
}

static const char *after_first_part(const char *path)
{
    const char *slash = strchr(path, '/');
    return slash ? slash + strspn(slash, "/") : NULL;
}

/* Under another root, /data/corpus/a.txt may be data/corpus/a.txt, corpus/a.txt or a.txt. The first that is
 * there counts, or else the last, and the data's fingerprint shows whether it was the right one. */
static char *find_under(const char *root, const char *name)
{
    for (const char *tail = name + strspn(name, "/");;) {
        char *path = dsp_format("%s/%s", root, tail);
        if (access(path, F_OK) == 0 || !(tail = after_first_part(tail)) || !*tail)
            return path;
        free(path);
    }
}

char *dsp_request_path(const struct dsp_data_request *request, const char *name)
{
    if (request->place == DSP_DATA_UNDER_ROOT)
        return find_under(request->directory, name);
    char *path = *name == '/' ? dsp_strdup(name) : dsp_format("%s/%s", request->directory, name);
    if (request->place == DSP_DATA_AS_NAMED || access(path, F_OK) == 0)
        return path;
    free(path);
    return find_under(".", name);
}

enum dsp_status dsp_first_fault(const struct dsp_settings *s, struct dsp_error *err)
{
    if (s->error.code != DSP_OK)
        *err = s->error;
    return s->error.code;
}
