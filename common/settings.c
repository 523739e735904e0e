#include "common/settings.h"

#include <float.h>

#include "common/text.h"

#define DIGITS "0123456789"

void dsp_settings_init(struct dsp_settings *s, json_t *values, json_t *places)
{
    *s = (struct dsp_settings){.values = values,
                               .places = places,
                               .asked = json_object(),
                               .open = json_object(),
                               .optional = json_object(),
                               .warnings = json_array(),
                               .ignored = json_object()};
}

enum dsp_status dsp_settings_finish(struct dsp_settings *s, struct dsp_error *err)
{
    json_decref(s->asked);
    json_decref(s->open);
    json_decref(s->optional);
    json_decref(s->warnings);
    json_decref(s->ignored);
    if (s->error.code != DSP_OK)
        *err = s->error;
    return s->error.code;
}

/* Returns a table's entry for the key, or else for the innermost section around it. */
static json_t *innermost(const json_t *table, const char *key)
{
    DSP_AUTOFREE char *section = dsp_strdup(key);
    for (;;) {
        json_t *entry = json_object_get(table, section);
        if (entry || !section[0])
            return entry;
        char *dot = strrchr(section, '.');
        *(dot ? dot : section) = '\0';
    }
}

void dsp_settings_refuse(struct dsp_settings *s, const char *key, const char *format, ...)
{
    if (s->error.code != DSP_OK)
        return;
    char reason[sizeof s->error.text];
    va_list args;
    va_start(args, format);
    vsnprintf(reason, sizeof reason, format, args);
    va_end(args);

    dsp_error_set(&s->error, DSP_ERR_INPUT, "%s: %s", key, reason);
    const char *place = json_string_value(innermost(s->places, key));
    if (place)
        dsp_error_prefix(&s->error, "%s", place);
}

void dsp_settings_warn(struct dsp_settings *s, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    json_array_append_new(s->warnings, json_vsprintf(format, args));
    va_end(args);
}

bool dsp_settings_expected(struct dsp_settings *s, const char *key, const json_t *value, const char *what)
{
    /* Fifteen digits show a number as it was typed. */
    DSP_AUTOFREE char *shown = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    DSP_ASSERT(shown);
    dsp_settings_refuse(s, key, "expected %s, not %.60s%s", what, shown, strlen(shown) > 60 ? "..." : "");
    return false;
}

static bool is_auto(const json_t *value)
{
    return json_is_string(value) && strcmp(json_string_value(value), "auto") == 0;
}

bool dsp_settings_is_unset(const json_t *value)
{
    return !value || json_is_null(value) || is_auto(value);
}

json_t *dsp_settings_value(struct dsp_settings *s, const char *key)
{
    json_t *value = s->values;
    for (const char *part = key; s->error.code == DSP_OK;) {
        size_t size = strcspn(part, ".");
        size_t end = (size_t)(part - key) + size;
        bool numbered = size > 0 && strspn(part, DIGITS) == size;
        if (value && part > key && !json_is_object(value) && !(numbered && json_is_array(value))) {
            DSP_AUTOFREE char *section = dsp_format("%.*s", (int)(part - key - 1), key);
            dsp_settings_expected(s, section, value, numbered ? "a list" : "an object");
            break;
        }

        DSP_AUTOFREE char *path = dsp_format("%.*s", (int)end, key);
        const char *name = path + (part - key);
        value = json_is_array(value) ? json_array_get(value, strtoul(name, NULL, 10))
                                     : json_object_get(value, name);
        json_object_set_new(s->asked, path, json_null());
        if (is_auto(value))
            json_object_set_new(s->open, path, json_boolean(!innermost(s->optional, key)));
        if (dsp_settings_is_unset(value))
            value = NULL;
        if (!key[end])
            return value;
        part += size + 1;
    }
    return NULL;
}

json_t *dsp_settings_section(struct dsp_settings *s, const char *key)
{
    json_t *section = dsp_settings_value(s, key);
    if (section && !json_is_object(section))
        dsp_settings_expected(s, key, section, "an object");
    return section;
}

void dsp_settings_ignore(struct dsp_settings *s, const char *key, const char *reason)
{
    if (dsp_settings_value(s, key))
        json_object_set_new(s->ignored, key, json_string(reason));
}

/* Returns NaN unless the value is a number, or a string that spells a decimal one. */
static double as_real(const json_t *value)
{
    if (json_is_number(value))
        return json_number_value(value);
    const char *text = json_string_value(value);
    if (!text || text[strspn(text, DIGITS "+-.eE ")])
        return NAN;
    char *end;
    double real = strtod(text, &end);
    return end > text && !end[strspn(end, " ")] && isfinite(real) ? real : NAN;
}

bool dsp_settings_real(struct dsp_settings *s, const char *key, double min, double max, double *out)
{
    json_t *value = dsp_settings_value(s, key);
    if (!value)
        return false;
    double real = as_real(value);
    if (real >= min && real <= max) {
        *out = real;
        return true;
    }
    char what[64] = "a number";
    if (max < DBL_MAX)
        snprintf(what, sizeof what, "a number from %g to %g", min, max);
    else if (min > -DBL_MAX)
        snprintf(what, sizeof what, "a number of at least %g", min);
    return dsp_settings_expected(s, key, value, what);
}

static bool as_integer(const json_t *value, int64_t *out)
{
    /* Digits are taken as they are, since a double would round a 64-bit seed. */
    if (json_is_integer(value)) {
        *out = json_integer_value(value);
        return true;
    }
    const char *text = json_string_value(value);
    if (text && *text && !text[strspn(text, DIGITS)]) {
        errno = 0;
        *out = strtoll(text, NULL, 10);
        return errno == 0;
    }
    double real = as_real(value);
    bool whole = fabs(real) < 0x1p63 && real == trunc(real);
    if (whole)
        *out = (int64_t)real;
    return whole;
}

bool dsp_settings_integer(struct dsp_settings *s, const char *key, int64_t min, int64_t max, int64_t *out)
{
    json_t *value = dsp_settings_value(s, key);
    if (!value)
        return false;
    int64_t integer;
    if (as_integer(value, &integer) && integer >= min && integer <= max) {
        *out = integer;
        return true;
    }
    DSP_AUTOFREE char *what = dsp_format("a whole number from %" PRId64 " to %" PRId64, min, max);
    return dsp_settings_expected(s, key, value, what);
}

static int find_name(const char *const *names, const json_t *value)
{
    for (int i = 0; json_is_string(value) && names[i]; i++)
        if (strcasecmp(names[i], json_string_value(value)) == 0)
            return i;
    return -1;
}

/* Returns 1 for true and 0 for false, however they are spelt. Any other value is read by as_real(). */
static double as_truth(const json_t *value)
{
    static const char *const yes[] = {"true", "yes", "on", NULL}, *const no[] = {"false", "no", "off", NULL};
    if (json_is_true(value) || find_name(yes, value) >= 0)
        return 1;
    return json_is_false(value) || find_name(no, value) >= 0 ? 0 : as_real(value);
}

bool dsp_settings_bool(struct dsp_settings *s, const char *key, bool *out)
{
    json_t *value = dsp_settings_value(s, key);
    if (!value)
        return false;
    double truth = as_truth(value);
    if (truth != 0 && truth != 1)
        return dsp_settings_expected(s, key, value, "true or false");
    *out = truth == 1;
    return true;
}

bool dsp_settings_switch(struct dsp_settings *s, const char *key)
{
    DSP_AUTOFREE char *switch_key =
        dsp_format(json_is_object(dsp_settings_value(s, key)) ? "%s.enabled" : "%s", key);
    bool on = false;
    dsp_settings_allow_auto(s, switch_key);
    dsp_settings_bool(s, switch_key, &on);
    return on;
}

bool dsp_settings_text(struct dsp_settings *s, const char *key, const char **out)
{
    json_t *value = dsp_settings_value(s, key);
    if (!value)
        return false;
    if (!json_is_string(value))
        return dsp_settings_expected(s, key, value, "a string");
    *out = json_string_value(value);
    return true;
}

bool dsp_settings_choice(struct dsp_settings *s, const char *key, const char *const *names, int *out)
{
    json_t *value = dsp_settings_value(s, key);
    if (!value)
        return false;
    int index = find_name(names, value);
    if (index >= 0) {
        *out = index;
        return true;
    }
    char what[256] = "";
    for (size_t i = 0, used = 0; names[i] && used < sizeof what; i++) {
        const char *joint = i == 0 ? "" : names[i + 1] ? ", " : " or ";
        used += (size_t)snprintf(what + used, sizeof what - used, "%s\"%s\"", joint, names[i]);
    }
    return dsp_settings_expected(s, key, value, what);
}

bool dsp_settings_same(const json_t *a, const json_t *b)
{
    const char *const text[] = {json_string_value(a), NULL};
    return json_equal(a, b) || as_truth(a) == as_truth(b) || find_name(text, b) == 0;
}

const char *dsp_settings_spelling(struct dsp_settings *s, const char *const *keys)
{
    const char *given = keys[0];
    json_t *first = NULL;
    for (size_t i = 0; keys[i]; i++) {
        json_t *value = dsp_settings_value(s, keys[i]);
        if (value && !first) {
            given = keys[i];
            first = value;
        } else if (value && !dsp_settings_same(value, first)) {
            dsp_settings_refuse(s, keys[i], "contradicts %s, which is the same setting", given);
        }
    }
    for (size_t i = 0; first && keys[i]; i++)
        json_object_del(s->open, keys[i]);
    return given;
}

void dsp_settings_require(struct dsp_settings *s, const char *key)
{
    if (!dsp_settings_value(s, key) && !innermost(s->open, key))
        dsp_settings_refuse(s, key, "is missing");
}

/* Returns the nearest of the names that were asked for directly in `section`, or NULL if there are none. */
static const char *nearest_asked(const struct dsp_settings *s, const char *section, const char *name)
{
    size_t prefix = strlen(section), least = SIZE_MAX;
    const char *nearest = NULL, *key;
    json_t *unused;
    json_object_foreach(s->asked, key, unused) {
        if (strncmp(key, section, prefix) != 0 || key[prefix] != '.' || strchr(key + prefix + 1, '.'))
            continue;
        size_t distance = dsp_text_distance(name, key + prefix + 1);
        if (distance < least) {
            least = distance;
            nearest = key + prefix + 1;
        }
    }
    return nearest;
}

void dsp_settings_refuse_unknown(struct dsp_settings *s, const char *section)
{
    json_t *members = dsp_settings_section(s, section), *unused;
    const char *name;
    json_object_foreach(members, name, unused) {
        const char *nearest = nearest_asked(s, section, name);
        if (nearest && strcmp(nearest, name) == 0)
            continue;
        DSP_AUTOFREE char *key = dsp_format("%s.%s", section, name);
        if (nearest)
            dsp_settings_refuse(s, key, "unknown key; did you mean \"%s\"?", nearest);
        else
            dsp_settings_refuse(s, key, "unknown key");
        return;
    }
}

void dsp_settings_allow_auto(struct dsp_settings *s, const char *key)
{
    json_object_set_new(s->optional, key, json_null());
}

void dsp_settings_refuse_open(struct dsp_settings *s)
{
    const char *key;
    json_t *needed;
    json_object_foreach(s->open, key, needed)
        if (json_is_true(needed))
            dsp_settings_refuse(s, key, "is \"auto\", but nothing fills it in; give it a value");
}
