/* A recursive parser of Hjson's objects and lists, over the words that lexer.c reads. It builds Jansson
 * values, and records the place of each dotted key for later error messages. */
#include "server/config/hjson.h"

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
    DSP_AUTOFREE char *index = dsp_format("%zu", json_array_size(list));
    json_t *value;
    DSP_TRY(read_named(p, index, true, &value));
    json_array_append_new(list, value);
    return DSP_OK;
}

/* YAML's nesting would read as a key whose value is the bare text of the next line, such as "type: Adam". */
static bool starts_yaml_block(const char *text)
{
    size_t size = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    return (size > 0 ? text[size] == ':' : text[size] == '-') && strchr(" \r\n", text[size + 1]);
}

static enum dsp_status refuse_yaml(struct parser *p)
{
    DSP_AUTOFREE char *file = dsp_text_shell_word(p->sc.name);
    return dsp_lexer_fail(
        &p->sc, p->sc.spot,
        "this is YAML, and a config is JSON; convert it with: python3 -c 'import json, sys, "
        "yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout, indent=1)' <%s >%s.json",
        file, file);
}

static enum dsp_status read_member(struct parser *p, json_t *object)
{
    json_auto_t *word = NULL;
    DSP_TRY(dsp_lexer_key(&p->sc, &word));
    const char *name = json_string_value(word);
    struct dsp_spot key_end = p->sc.spot;
    if (!*name)
        return dsp_lexer_fail(&p->sc, key_end, "the key is empty");
    DSP_TRY(dsp_lexer_skip(&p->sc));
    if (!dsp_lexer_take(&p->sc, ':'))
        return dsp_lexer_fail(&p->sc, key_end, "expected ':' after the key \"%.60s\"", name);
    DSP_TRY(dsp_lexer_skip(&p->sc));
    if (p->depth == 1 && p->sc.spot.line > key_end.line && starts_yaml_block(p->sc.next))
        return refuse_yaml(p);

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

/* Reads from an opening bracket through `closer`, or with no closer, to the end of the text. */
static enum dsp_status read_container(struct parser *p, char closer, json_t **out)
{
    json_auto_t *container = closer == ']' ? json_array() : json_object();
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
    *out = json_incref(container);
    return DSP_OK;
}

static enum dsp_status read_value(struct parser *p, bool in_list, json_t **out)
{
    if (*p->sc.next == '{' || *p->sc.next == '[')
        return read_container(p, *p->sc.next == '{' ? '}' : ']', out);
    return dsp_lexer_scalar(&p->sc, in_list, out);
}

/* Gives out a new reference to `value` if nothing but blanks and comments follows it. */
static enum dsp_status finish(struct parser *p, json_t *value, json_t **out)
{
    DSP_TRY(dsp_lexer_skip(&p->sc));
    if (*p->sc.next)
        return dsp_lexer_fail(&p->sc, p->sc.spot, "unexpected text after the end of the %s",
                              json_is_object(value) ? "outermost object" : "value");
    *out = json_incref(value);
    return DSP_OK;
}

enum dsp_status dsp_hjson_read(const char *name, const char *text, size_t size, json_t **values,
                               json_t **places, struct dsp_error *err)
{
    char plain_name[sizeof err->text]; /* A path is any bytes, but a place must be UTF-8. */
    dsp_text_escape(plain_name, sizeof plain_name, name);
    json_auto_t *found = json_pack("{ss}", "", plain_name);
    struct parser p = {.places = found};
    DSP_TRY(dsp_lexer_init(&p.sc, plain_name, text, size, err));
    DSP_TRY(dsp_lexer_skip(&p.sc));
    if (!*p.sc.next)
        return dsp_lexer_fail(&p.sc, p.sc.spot, "the file is empty");
    if (strncmp(p.sc.next, "---", 3) == 0)
        return refuse_yaml(&p);
    if (*p.sc.next == '[')
        return dsp_lexer_fail(&p.sc, p.sc.spot, "expected an object, not a list");
    json_auto_t *root = NULL;
    DSP_TRY(read_container(&p, *p.sc.next == '{' ? '}' : '\0', &root));
    DSP_TRY(finish(&p, root, values));
    *places = json_incref(found);
    return DSP_OK;
}

enum dsp_status dsp_hjson_read_value(const char *name, const char *text, json_t **value,
                                     struct dsp_error *err)
{
    json_auto_t *places = json_object();
    struct parser p = {.places = places};
    DSP_TRY(dsp_lexer_init(&p.sc, name, text, strlen(text), err));
    if (strspn(text, "{[\"'") == 0) {
        *value = dsp_bare_value(text, strlen(text));
        return DSP_OK;
    }
    json_auto_t *parsed = NULL;
    DSP_TRY(read_value(&p, false, &parsed));
    return finish(&p, parsed, value);
}
