/* A recursive parser of Hjson's objects and lists, over the words that lexer.c reads. It builds Jansson
 * values, and records the place of each dotted key for later error messages. */
#include "server/config/hjson.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "server/config/lexer.h"

struct parser {
    struct dsp_lexer sc;
    json_t *places;
    char key[DSP_HJSON_MAX_KEY_BYTES + 1]; /* The dotted key of the value being read. */
    unsigned depth, value_count;
};

static enum dsp_status read_value(struct parser *p, bool in_list, json_t **out);

/* Reads a value that its container knows by `name`, and notes its place. */
static enum dsp_status read_named(struct parser *p, const char *name, bool in_list, json_t **out)
{
    size_t outer = strlen(p->key), room = sizeof p->key - outer;
    if ((size_t)snprintf(p->key + outer, room, "%s%s", outer ? "." : "", name) >= room)
        return dsp_lexer_fail(&p->sc, p->sc.spot, "this value's key is longer than %d bytes",
                              DSP_HJSON_MAX_KEY_BYTES);
    if (++p->value_count > DSP_HJSON_MAX_VALUES)
        return dsp_lexer_fail(&p->sc, p->sc.spot, "more than %d values", DSP_HJSON_MAX_VALUES);
    if (!json_object_get(p->places, p->key))
        json_object_set_new(p->places, p->key,
                            json_sprintf("%s:%u:%u", p->sc.name, p->sc.spot.line, p->sc.spot.column));
    DSP_TRY(read_value(p, in_list, out));
    p->key[outer] = '\0';
    return DSP_OK;
}

static enum dsp_status read_item(struct parser *p, json_t *list)
{
    char index[24];
    snprintf(index, sizeof index, "%zu", json_array_size(list));
    json_t *value;
    DSP_TRY(read_named(p, index, true, &value));
    json_array_append_new(list, value);
    return DSP_OK;
}

static enum dsp_status read_after_key(struct parser *p, json_t *object, const char *name)
{
    struct dsp_spot key_end = p->sc.spot;
    if (!*name)
        return dsp_lexer_fail(&p->sc, key_end, "the key is empty");
    DSP_TRY(dsp_lexer_skip(&p->sc));
    if (!dsp_lexer_take(&p->sc, ':'))
        return dsp_lexer_fail(&p->sc, key_end, "expected ':' after the key \"%.60s\"", name);
    DSP_TRY(dsp_lexer_skip(&p->sc));

    if (json_object_get(object, name)) {
        char key[2 * sizeof p->key];
        snprintf(key, sizeof key, "%s%s%s", p->key, *p->key ? "." : "", name);
        return dsp_lexer_fail(&p->sc, p->sc.spot, "%s: duplicate key, first given at %s", key,
                              json_string_value(json_object_get(p->places, key)));
    }
    json_t *value;
    DSP_TRY(read_named(p, name, false, &value));
    json_object_set_new(object, name, value);
    return DSP_OK;
}

static enum dsp_status read_member(struct parser *p, json_t *object)
{
    json_t *name;
    DSP_TRY(dsp_lexer_key(&p->sc, &name));
    enum dsp_status status = read_after_key(p, object, json_string_value(name));
    json_decref(name);
    return status;
}

/* Reads from an opening bracket through `closer`, or with no closer, to the end of the text. */
static enum dsp_status fill(struct parser *p, json_t *container, char closer)
{
    struct dsp_spot opened = p->sc.spot;
    char opener = *p->sc.next;
    if (closer)
        dsp_lexer_take(&p->sc, opener);
    if (++p->depth > DSP_HJSON_MAX_DEPTH)
        return dsp_lexer_fail(&p->sc, opened, "nested more than %d deep", DSP_HJSON_MAX_DEPTH);

    DSP_TRY(dsp_lexer_skip(&p->sc));
    while (*p->sc.next != closer) {
        if (!*p->sc.next)
            return dsp_lexer_fail(&p->sc, opened, "this '%c' is never closed", opener);
        DSP_TRY(json_is_array(container) ? read_item(p, container) : read_member(p, container));
        DSP_TRY(dsp_lexer_skip(&p->sc));
        if (dsp_lexer_take(&p->sc, ','))
            DSP_TRY(dsp_lexer_skip(&p->sc));
    }
    if (closer)
        dsp_lexer_take(&p->sc, closer);
    p->depth--;
    return DSP_OK;
}

static enum dsp_status read_container(struct parser *p, char closer, json_t **out)
{
    json_t *container = closer == ']' ? json_array() : json_object();
    enum dsp_status status = fill(p, container, closer);
    if (status == DSP_OK)
        *out = container;
    else
        json_decref(container);
    return status;
}

static enum dsp_status read_value(struct parser *p, bool in_list, json_t **out)
{
    if (*p->sc.next == '{' || *p->sc.next == '[')
        return read_container(p, *p->sc.next == '{' ? '}' : ']', out);
    return dsp_lexer_scalar(&p->sc, in_list, out);
}

/* Publishes `value` if nothing but blanks and comments follows it. */
static enum dsp_status finish(struct parser *p, json_t *value, json_t **out)
{
    enum dsp_status status = dsp_lexer_skip(&p->sc);
    if (status == DSP_OK && *p->sc.next)
        status = dsp_lexer_fail(&p->sc, p->sc.spot, "unexpected text after the end of the %s",
                                json_is_object(value) ? "outermost object" : "value");
    if (status == DSP_OK)
        *out = value;
    else
        json_decref(value);
    return status;
}

static enum dsp_status read_document(struct parser *p, json_t **out)
{
    DSP_TRY(dsp_lexer_skip(&p->sc));
    if (!*p->sc.next)
        return dsp_lexer_fail(&p->sc, p->sc.spot, "the file is empty");
    if (*p->sc.next == '[')
        return dsp_lexer_fail(&p->sc, p->sc.spot, "expected an object, not a list");
    json_t *root;
    DSP_TRY(read_container(p, *p->sc.next == '{' ? '}' : '\0', &root));
    return finish(p, root, out);
}

enum dsp_status dsp_hjson_read(const char *name, const char *text, size_t size, json_t **values,
                               json_t **places, struct dsp_error *err)
{
    char plain_name[sizeof err->text]; /* A path is any bytes, but a place must be UTF-8. */
    dsp_text_escape(plain_name, sizeof plain_name, name);
    struct parser p = {0};
    DSP_TRY(dsp_lexer_init(&p.sc, plain_name, text, size, err));
    p.places = json_pack("{ss}", "", plain_name);
    enum dsp_status status = read_document(&p, values);
    if (status == DSP_OK)
        *places = p.places;
    else
        json_decref(p.places);
    return status;
}

enum dsp_status dsp_hjson_read_value(const char *name, const char *text, json_t **value,
                                     struct dsp_error *err)
{
    struct parser p = {0};
    DSP_TRY(dsp_lexer_init(&p.sc, name, text, strlen(text), err));
    if (strspn(text, "{[\"'") == 0) {
        *value = dsp_bare_value(text, strlen(text));
        return DSP_OK;
    }
    p.places = json_object();
    json_t *parsed;
    enum dsp_status status = read_value(&p, false, &parsed);
    json_decref(p.places);
    return status == DSP_OK ? finish(&p, parsed, value) : status;
}
