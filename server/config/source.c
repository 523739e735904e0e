/* Loads the config as the user gave it: a file, with each --set applied on top. It also records where each
 * key came from, so that an error can name the line or the option. */
#include <libgen.h>
#include <sys/stat.h>

#include "common/bounds.h"
#include "common/file.h"
#include "common/text.h"
#include "server/config/config.h"
#include "server/config/hjson.h"
#include "server/config/unknown_keys.h"

/* Puts `value` at a dotted key below `section`, making objects on the way. Returns false if the way leads
 * through something else, or past the end of a list. */
static bool set_value(json_t *section, const char *key, json_t *value)
{
    size_t size = strcspn(key, ".");
    bool numbered = strspn(key, "0123456789") == size;
    if (numbered ? !json_is_array(section) : !json_is_object(section))
        return false;
    size_t index = numbered ? strtoul(key, NULL, 10) : 0;
    DSP_AUTOFREE char *name = dsp_format("%.*s", (int)size, key);
    if (!key[size])
        return (numbered ? json_array_set(section, index, value) : json_object_set(section, name, value)) ==
               0;

    json_t *inner = numbered ? json_array_get(section, index) : json_object_get(section, name);
    if (!numbered && dsp_settings_is_unset(inner)) {
        inner = json_object();
        json_object_set_new(section, name, inner);
    }
    return set_value(inner, key + size + 1, value);
}

/* Whatever is under the key comes from the command line, not from the file. */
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
    json_object_set_new(places, key, json_string(DSP_PLACE_OF_SET));
}

static bool is_dotted_key(const char *key)
{
    size_t size = strlen(key);
    return size > 0 && size <= DSP_HJSON_MAX_KEY_BYTES && dsp_text_is_plain(key) && !strchr(key, ' ') &&
           key[0] != '.' && key[size - 1] != '.' && !strstr(key, "..");
}

static enum dsp_status apply_override(json_t *values, json_t *places, const char *override,
                                      struct dsp_error *err)
{
    const char *equals = strchrnul(override, '=');
    DSP_AUTOFREE char *key = dsp_format("%.*s", (int)(equals - override), override);
    if (!*equals || !is_dotted_key(key))
        return dsp_fail(err, DSP_ERR_INPUT, "--set %.200s: expected KEY=VALUE, as in dsparam.max_steps=20",
                        override);
    DSP_AUTOFREE char *name = dsp_format("--set %s", key);
    json_auto_t *value = NULL;
    DSP_TRY(dsp_hjson_read_value(name, equals + 1, &value, err));
    if (!set_value(values, key, value))
        return dsp_fail(err, DSP_ERR_INPUT, "%s: the config has no object or list item to hold that", name);
    move_place(places, key);
    return DSP_OK;
}

/* A config that is no regular file, such as a pipe, has no directory, so its paths start from the current
 * one. */
static enum dsp_status find_directory(const char *path, char **out, struct dsp_error *err)
{
    struct stat about;
    bool is_file =
        path && stat(path, &about) == 0 && S_ISREG(about.st_mode) && strcmp(path, "/dev/stdin") != 0;
    DSP_AUTOFREE char *copy = dsp_strdup(is_file ? path : ".");
    const char *directory = dirname(copy);
    *out = realpath(directory, NULL);
    return *out ? DSP_OK
                : dsp_fail(err, DSP_ERR_INPUT, "cannot find the config's directory, %s: %m", directory);
}

enum dsp_status dsp_config_load(struct dsp_config_source *source, const char *path,
                                const char *const *overrides, size_t override_count, struct dsp_error *err)
{
    json_auto_t *values = path ? NULL : json_object();
    json_auto_t *places = path ? NULL : json_object();
    if (path) {
        DSP_AUTOFREE char *text = NULL;
        size_t size;
        DSP_TRY(dsp_file_read(path, DSP_MAX_CONFIG_BYTES, &text, &size, err));
        DSP_TRY(dsp_hjson_read(path, text, size, &values, &places, err));
    }
    for (size_t i = 0; i < override_count; i++)
        DSP_TRY(apply_override(values, places, overrides[i], err));
    char *directory;
    DSP_TRY(find_directory(path, &directory, err));
    *source = (struct dsp_config_source){json_incref(values), json_incref(places), directory};
    return DSP_OK;
}

void dsp_config_source_free(struct dsp_config_source *source)
{
    json_decref(source->values);
    json_decref(source->places);
    free(source->directory);
    *source = (struct dsp_config_source){0};
}
