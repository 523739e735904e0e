#include "server/config/lexer.h"

#include <ctype.h>

#include "common/text.h"

#define BOM "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0" /* Text pasted from a web page is indented with these. */

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool at_line_end(const char *text)
{
    return *text == '\n' || *text == '\r' || *text == '\0';
}

static bool at_comment(const char *text)
{
    return *text == '#' || starts_with(text, "//") || starts_with(text, "/*");
}

static const char *past_blanks(const char *text)
{
    while (*text == ' ' || *text == '\t' || starts_with(text, NO_BREAK_SPACE))
        text += isblank((unsigned char)*text) ? 1 : strlen(NO_BREAK_SPACE);
    return text;
}

static void move_to(struct dsp_lexer *sc, const char *target)
{
    for (; sc->next < target; sc->next++) {
        if (*sc->next == '\n' || (*sc->next == '\r' && sc->next[1] != '\n'))
            sc->spot = (struct dsp_spot){.line = sc->spot.line + 1, .column = 1};
        else if ((*sc->next & 0xc0) != 0x80)
            sc->spot.column++;
    }
}

enum dsp_status dsp_lexer_init(struct dsp_lexer *sc, const char *name, const char *text, size_t size,
                               struct dsp_error *err)
{
    const char *end = text + size;
    *sc = (struct dsp_lexer){.name = name, .next = text, .spot = {1, 1}, .err = err};
    bool marked = starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff");
    if (marked || (size >= 4 && (text[0] ? !text[1] && !text[3] : text[1] && !text[2])))
        return dsp_lexer_fail(sc, sc->spot, "the text is UTF-16 or UTF-32; save it as UTF-8");
    while (starts_with(sc->next, BOM))
        sc->next += strlen(BOM);

    const char *bad = sc->next;
    for (size_t step; *bad && (step = dsp_utf8_size(bad, (size_t)(end - bad))) > 0;)
        bad += step;
    if (bad == end)
        return DSP_OK;
    move_to(sc, bad);
    if (!*bad)
        return dsp_lexer_fail(sc, sc->spot, "a NUL byte; this is not a text file");
    return dsp_lexer_fail(sc, sc->spot, "the byte 0x%02x is not UTF-8; save the file as UTF-8",
                          (unsigned char)*bad);
}

bool dsp_lexer_take(struct dsp_lexer *sc, char c)
{
    bool found = *sc->next == c;
    move_to(sc, sc->next + found);
    return found;
}

enum dsp_status dsp_lexer_skip(struct dsp_lexer *sc)
{
    for (;;) {
        move_to(sc, past_blanks(sc->next));
        if (starts_with(sc->next, "/*")) {
            const char *end = strstr(sc->next + 2, "*/");
            if (!end)
                return dsp_lexer_fail(sc, sc->spot, "this comment is never closed");
            move_to(sc, end + 2);
        } else if (at_comment(sc->next)) {
            move_to(sc, sc->next + strcspn(sc->next, "\r\n"));
        } else if (!dsp_lexer_take(sc, '\n') && !dsp_lexer_take(sc, '\r')) {
            return DSP_OK;
        }
    }
}

/* Rewrites the string as JSON would have it, and leaves the escapes to Jansson. */
static enum dsp_status read_quoted(struct dsp_lexer *sc, json_t **out)
{
    const char *end = sc->next + 1;
    while (*end != *sc->next && !at_line_end(end))
        end += *end == '\\' && !at_line_end(end + 1) ? 2 : 1;
    if (at_line_end(end))
        return dsp_lexer_fail(sc, sc->spot, "this string is not closed on its line");

    char *json = dsp_alloc((size_t)(end - sc->next) + 1, 2), *to = stpcpy(json, "\"");
    for (const char *from = sc->next + 1; from < end; from++) {
        bool escaped = *from == '\\';
        from += escaped;
        if ((escaped && *from != '\'') || *from == '"' || *from == '\t')
            *to++ = '\\';
        *to++ = *from == '\t' && !escaped ? 't' : *from;
    }
    *to = '"';
    json_error_t fault;
    *out = json_loads(json, JSON_DECODE_ANY, &fault);
    free(json);
    if (!*out && json_error_code(&fault) == json_error_null_character)
        return dsp_lexer_fail(sc, sc->spot, "a string cannot hold a NUL");
    if (!*out)
        return dsp_lexer_fail(sc, sc->spot, "bad string: %s", fault.text);
    move_to(sc, end + 1);
    return DSP_OK;
}

/* Lines lose the indentation of the opening quotes, and the string its first and last line break. */
static enum dsp_status read_multiline(struct dsp_lexer *sc, json_t **out)
{
    const char *from = past_blanks(sc->next + 3), *end = strstr(from, "'''");
    if (!end)
        return dsp_lexer_fail(sc, sc->spot, "this string is never closed");
    char *text = dsp_alloc((size_t)(end - from) + 1, 1), *to = text;
    for (unsigned indent = 0; from < end; from++) {
        if (*from == '\r' || (indent > 0 && isblank((unsigned char)*from) && indent--))
            continue;
        indent = *from == '\n' ? sc->spot.column - 1 : 0;
        *to++ = *from;
    }
    const char *start = text + (*text == '\n');
    to -= to > start && to[-1] == '\n';
    *out = json_stringn(start, (size_t)(to - start));
    free(text);
    move_to(sc, end + 3);
    return DSP_OK;
}

/* A bare word that began with a curly quote would silently be another key, or another value. */
static enum dsp_status refuse_curly_quote(struct dsp_lexer *sc)
{
    if (starts_with(sc->next, "\xe2\x80") && (sc->next[2] & 0xf8) == 0x98)
        return dsp_lexer_fail(sc, sc->spot, "a curly quote; use a straight one");
    return DSP_OK;
}

static size_t bare_key_size(const char *text)
{
    return strcspn(text, " \t\r\n,:[]{}\"'");
}

enum dsp_status dsp_lexer_key(struct dsp_lexer *sc, json_t **out)
{
    if (*sc->next == '"' || *sc->next == '\'')
        return read_quoted(sc, out);
    DSP_TRY(refuse_curly_quote(sc));
    size_t size = bare_key_size(sc->next);
    if (size == 0)
        return dsp_lexer_fail(sc, sc->spot, "expected a key, not '%c'", *sc->next);
    *out = json_stringn(sc->next, size);
    move_to(sc, sc->next + size);
    return DSP_OK;
}

json_t *dsp_bare_value(const char *text, size_t size)
{
    DSP_AUTOFREE char *word = dsp_format("%.*s", (int)size, text);
    json_t *value = NULL;
    if (strcasecmp(word, "true") == 0 || strcasecmp(word, "false") == 0)
        value = json_boolean(tolower((unsigned char)*word) == 't');
    else if (strcasecmp(word, "null") == 0 || strcmp(word, "None") == 0)
        value = json_null();
    else if (*word == '-' || isdigit((unsigned char)*word))
        value = json_loads(word, JSON_DECODE_ANY, NULL);
    return value ? value : json_stringn(text, size);
}

/* Whether the text after a comma is something other than more of a sentence. */
static bool comma_separates(const char *after)
{
    after = past_blanks(after);
    if (at_line_end(after) || at_comment(after) || strchr("\"'}", *after))
        return true;
    const char *colon = past_blanks(after + bare_key_size(after));
    return *colon == ':' && !starts_with(colon, "://");
}

/* Hjson runs a bare string to the end of its line, so that `{"enabled": True, "stage": 2}` has one key and no
 * closing brace. We stop where its author did: at a comment, a separating comma or a closing bracket. */
static const char *bare_string_end(const char *text, bool in_list)
{
    const char *end = text;
    for (size_t open = 0; !at_line_end(text); text = past_blanks(end)) {
        bool closes = *text == '}' || *text == ']';
        if ((text > end && at_comment(text)) || (closes && open == 0) ||
            (*text == ',' && (in_list || comma_separates(text + 1))))
            break;
        open = open + (*text == '{' || *text == '[') - closes;
        end = text + 1;
    }
    return end;
}

static enum dsp_status read_bare(struct dsp_lexer *sc, bool in_list, json_t **out)
{
    DSP_TRY(refuse_curly_quote(sc));
    const char *end = sc->next + strcspn(sc->next, " \t\r\n,]}#/"), *after = past_blanks(end);
    json_t *value = dsp_bare_value(sc->next, (size_t)(end - sc->next));
    if (json_is_string(value) || !(at_line_end(after) || at_comment(after) || strchr(",]}", *after))) {
        json_decref(value);
        end = bare_string_end(sc->next, in_list);
        if (memmem(sc->next, (size_t)(end - sc->next), "\":", 2))
            return dsp_lexer_fail(sc, sc->spot, "a comma or a quote is missing near this value");
        value = dsp_bare_value(sc->next, (size_t)(end - sc->next));
    }
    *out = value;
    move_to(sc, end);
    return DSP_OK;
}

enum dsp_status dsp_lexer_scalar(struct dsp_lexer *sc, bool in_list, json_t **out)
{
    if (!*sc->next)
        return dsp_lexer_fail(sc, sc->spot, "expected a value, not the end of the text");
    if (strchr(",:]}", *sc->next))
        return dsp_lexer_fail(sc, sc->spot, "expected a value, not '%c'", *sc->next);
    if (starts_with(sc->next, "'''"))
        return read_multiline(sc, out);
    return *sc->next == '"' || *sc->next == '\'' ? read_quoted(sc, out) : read_bare(sc, in_list, out);
}
