/* Loads the config as the user gave it: a file, with each --set applied on top. It also records where each
 * key came from, so that an error can name the line or the option. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/bounds.h"
#include "common/file.h"
#include "common/text.h"
#include "server/config/config.h"
#include "server/config/hjson.h"

/* Puts `value` at a dotted key below `section`, making objects on the way. Returns false if the way leads
 * through something else, or past the end of a list. */
static bool plant(json_t *section, const char *key, json_t *value)
{
    size_t size = strcspn(key, ".");
    bool numbered = strspn(key, "0123456789") == size;
    if (numbered ? !json_is_array(section) : !json_is_object(section))
        return false;
    size_t index = numbered ? strtoul(key, NULL, 10) : 0;
    if (!key[size])
        return (numbered ? json_array_set(section, index, value)
                         : json_object_setn(section, key, size, value)) == 0;

    json_t *inner = numbered ? json_array_get(section, index) : json_object_getn(section, key, size);
    if (!numbered && dsp_settings_is_unset(inner)) {
        inner = json_object();
        json_object_setn_new(section, key, size, inner);
    }
    return plant(inner, key + size + 1, value);
}

/* Whatever is under the key now comes from the command line, not from the file. */
static void move_place(json_t *places, const char *key)
{
    size_t size = strlen(key);
    const char *other;
    json_t *place;
    void *next;
    json_object_foreach_safe(places, next, other, place)
    {
        if (strncmp(other, key, size) == 0 && other[size] == '.')
            json_object_del(places, other);
    }
    json_object_set_new(places, key, json_string("--set"));
}

static bool is_dotted_key(const char *key)
{
    size_t size = strlen(key);
    return size > 0 && size <= DSP_HJSON_MAX_KEY_BYTES && dsp_text_is_plain(key) && !strchr(key, ' ') &&
           key[0] != '.' && key[size - 1] != '.' && !strstr(key, "..");
}

static enum dsp_status set_key(struct dsp_config_source *source, const char *key, const char *text,
                               struct dsp_error *err)
{
    char *name = dsp_format("--set %s", key);
    json_t *value;
    enum dsp_status status = dsp_hjson_read_value(name, text, &value, err);
    free(name);
    DSP_TRY(status);
    bool planted = plant(source->values, key, value);
    json_decref(value);
    if (!planted)
        return dsp_fail(err, DSP_ERR_INPUT, "--set %s: the config has no object or list item to hold that",
                        key);
    move_place(source->places, key);
    return DSP_OK;
}

static enum dsp_status apply_override(struct dsp_config_source *source, const char *override,
                                      struct dsp_error *err)
{
    const char *equals = strchrnul(override, '=');
    char *key = dsp_format("%.*s", (int)(equals - override), override);
    enum dsp_status status;
    if (*equals && is_dotted_key(key))
        status = set_key(source, key, equals + 1, err);
    else
        status = dsp_fail(err, DSP_ERR_INPUT, "--set %.200s: expected KEY=VALUE, as in dsparam.max_steps=20",
                          override);
    free(key);
    return status;
}

/* A config from a pipe has no directory, so its paths start from the current one. */
static enum dsp_status find_directory(const char *path, char **out, struct dsp_error *err)
{
    struct stat about;
    bool piped = stat(path, &about) != 0 || !S_ISREG(about.st_mode) || strcmp(path, "/dev/stdin") == 0;
    char *copy = dsp_strdup(path);
    *out = realpath(piped ? "." : dirname(copy), NULL);
    enum dsp_status status = DSP_OK;
    if (!*out)
        status = dsp_fail(err, DSP_ERR_INPUT, "cannot find the directory of %s: %m", path);
    free(copy);
    return status;
}

enum dsp_status dsp_config_load(struct dsp_config_source *source, const char *path,
                                const char *const *overrides, size_t override_count, struct dsp_error *err)
{
    char *text;
    size_t size;
    DSP_TRY(dsp_file_read(path, DSP_MAX_CONFIG_BYTES, &text, &size, err));
    struct dsp_config_source loaded = {0};
    enum dsp_status status = dsp_hjson_read(path, text, size, &loaded.values, &loaded.places, err);
    free(text);
    for (size_t i = 0; i < override_count && status == DSP_OK; i++)
        status = apply_override(&loaded, overrides[i], err);
    if (status == DSP_OK)
        status = find_directory(path, &loaded.directory, err);

    if (status == DSP_OK)
        *source = loaded;
    else
        dsp_config_source_free(&loaded);
    return status;
}

void dsp_config_source_free(struct dsp_config_source *source)
{
    json_decref(source->values);
    json_decref(source->places);
    free(source->directory);
    *source = (struct dsp_config_source){0};
}
