#include "common/text.h"

size_t dsp_utf8_size(const char *text, size_t available)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (available == 0)
        return 0;
    if (bytes[0] < 0x80)
        return 1;
    /* The first byte has a leading 1 bit for each byte of the character. */
    size_t size = (size_t)__builtin_clz(~((uint32_t)bytes[0] << 24));
    if (size < 2 || size > 4 || size > available)
        return 0;
    uint32_t point = bytes[0] & (0x7fU >> size);
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = point >= 0xd800 && point <= 0xdfff;
    return point < smallest[size] || point > 0x10ffff || surrogate ? 0 : size;
}

/* The size of the plain character at the start of a C string, or 0. */
static size_t plain_size(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    size_t size = dsp_utf8_size(text, strnlen(text, 4));
    bool c0 = size == 1 && (bytes[0] < 0x20 || bytes[0] == 0x7f);
    bool c1 = size == 2 && bytes[0] == 0xc2 && bytes[1] < 0xa0;
    /* U+2028 to U+202E and U+2066 to U+2069 break a line, or turn the rest of it around. */
    unsigned tail = size == 3 && bytes[0] == 0xe2 ? (unsigned)bytes[1] << 8 | bytes[2] : 0;
    bool layout = (tail >= 0x80a8 && tail <= 0x80ae) || (tail >= 0x81a6 && tail <= 0x81a9);
    return c0 || c1 || layout ? 0 : size;
}

bool dsp_text_is_plain(const char *text)
{
    for (size_t size; (size = plain_size(text)) > 0;)
        text += size;
    return *text == '\0';
}

void dsp_text_escape(char *to, size_t size, const char *from)
{
    size_t used = 0;
    while (*from) {
        size_t plain = plain_size(from);
        size_t written = plain ? plain : 4;
        if (used + written >= size)
            break;
        if (plain)
            memcpy(to + used, from, plain);
        else
            snprintf(to + used, 5, "\\x%02x", (unsigned char)*from);
        used += written;
        from += plain ? plain : 1;
    }
    to[used] = '\0';
}

struct dsp_short_text dsp_text_count(double count)
{
    static const char *const units[] = {"", "k", "M", "G", "T", "P"};
    size_t unit = 0;
    for (; count >= 999.5 && unit + 1 < DSP_COUNT_OF(units); unit++)
        count /= 1000;
    struct dsp_short_text out;
    snprintf(out.text, sizeof out.text, "%.*f%s", unit > 0 && count < 99.95, count, units[unit]);
    return out;
}

struct dsp_short_text dsp_text_duration(double seconds)
{
    unsigned whole = seconds > 0 ? (unsigned)DSP_MIN(seconds + 0.5, 4e9) : 0;
    struct dsp_short_text out;
    if (whole < 60)
        snprintf(out.text, sizeof out.text, "%us", whole);
    else if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%um%02us", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%uh%02um", whole / 3600, whole / 60 % 60);
    return out;
}

/* It is Levenshtein's, worked out one row of the table at a time. */
size_t dsp_text_distance(const char *a, const char *b)
{
    size_t width = strlen(b);
    DSP_AUTOFREE size_t *row = dsp_alloc(width + 1, sizeof *row);
    for (size_t j = 0; j <= width; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= width; j++) {
            size_t replaced = diagonal + (*a != b[j - 1]);
            diagonal = row[j];
            row[j] = DSP_MIN(replaced, DSP_MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[width];
}

char *dsp_text_shell_word(const char *text)
{
    static const char safe[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=:,./@%";
    if (text[0] && !text[strspn(text, safe)])
        return dsp_strdup(text);
    char *word = dsp_alloc(4 * strlen(text) + 3, 1), *end = stpcpy(word, "'");
    for (const char *c = text; *c; c++)
        end = *c == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, c, 1);
    *end = '\'';
    return word;
}
