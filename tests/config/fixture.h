/* Configs from strings, for the tests in this directory. */
#pragma once

#include <stdlib.h>

#include "server/config/config.h"
#include "server/config/hjson.h"
#include "tests/check.h"

/* The source of a file "job.json" that holds `text`. */
static inline struct dsp_config_source source_of(const char *text)
{
    struct dsp_config_source source = {0};
    struct dsp_error err;
    assert_ok(dsp_hjson_read("job.json", text, strlen(text), &source.values, &source.places, &err), &err);
    return source;
}

static inline json_t *tree_of(const char *text)
{
    struct dsp_config_source source = source_of(text);
    json_decref(source.places);
    return source.values;
}

/* For two workers. `offer` is Hjson too, or NULL. */
static inline enum dsp_status read_config(struct dsp_config *config, const char *text, const char *offer,
                                          struct dsp_error *err)
{
    struct dsp_config_source source = source_of(text);
    json_t *offered = offer ? tree_of(offer) : NULL;
    enum dsp_status status = dsp_config_read(config, &source, DSP_CONFIG_LEASED, offered, 2, err);
    json_decref(offered);
    dsp_config_source_free(&source);
    return status;
}

static inline struct dsp_config config_of(const char *text, const char *offer)
{
    struct dsp_config config;
    struct dsp_error err;
    require(read_config(&config, text, offer, &err) == DSP_OK, "%s: %s", text, err.text);
    return config;
}

static inline void assert_refused(const char *text, const char *offer, const char *message)
{
    struct dsp_config config;
    struct dsp_error err;
    require(read_config(&config, text, offer, &err) == DSP_ERR_INPUT, "%s was not refused", text);
    assert_contains(err.text, message);
}

/* The config of a row of one of the tables. */
static inline struct dsp_config config_of_case(const json_t *row)
{
    char *text = json_dumps(json_object_get(row, "config"), 0);
    struct dsp_config config = config_of(text, NULL);
    free(text);
    return config;
}

static inline int64_t integer_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

/* With NULL, that there is no warning at all. */
static inline void assert_warned(const struct dsp_config *config, const char *message)
{
    const char *first = json_string_value(json_array_get(config->warnings, 0));
    require(!first == !message, "expected the warning \"%s\", got \"%s\"", message ? message : "",
            first ? first : "");
    if (message)
        assert_contains(first, message);
}

/* The cases in one of this directory's tables of what DeepSpeed does. */
static inline json_t *load_cases(const char *path)
{
    json_t *table = json_load_file(path, 0, NULL), *cases = json_incref(json_object_get(table, "cases"));
    require(json_array_size(cases) > 0, "%s has no cases", path);
    json_decref(table);
    return cases;
}
