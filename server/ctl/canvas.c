#include "server/ctl/canvas.h"

#include "common/text.h"
#include "server/ctl/view.h"

static void set_style(const struct dsp_canvas *c, const char *style)
{
    if (c->colour && c->y < c->rows)
        fprintf(c->out, "\033[0;%sm", style);
}

/* Writes as much of a plain text as ends by that column. */
static void write_until(struct dsp_canvas *c, const char *text, int end)
{
    end = c->y < c->rows ? DSP_MIN(end, c->columns) : 0;
    while (*text) {
        char character[5] = "?";
        size_t size = dsp_utf8_size(text, strnlen(text, 4));
        if (c->unicode || size == 1)
            memcpy(character, text, size);
        int columns = size == 1 ? 1 : dsp_view_columns(character);
        if (c->x + columns > end)
            return;
        fputs(character, c->out);
        c->x += columns;
        text += size;
    }
}

void dsp_canvas_put(struct dsp_canvas *c, const char *style, const char *format, ...)
{
    char raw[1024], plain[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    dsp_text_escape(plain, sizeof plain, raw);
    set_style(c, style);
    write_until(c, plain, c->columns);
}

void dsp_canvas_cell(struct dsp_canvas *c, const char *style, const char *text, int columns)
{
    char plain[1024];
    dsp_text_escape(plain, sizeof plain, text);
    bool cut = dsp_view_columns(plain) > columns;
    int end = c->x + columns;
    set_style(c, style);
    write_until(c, plain, end - cut);
    write_until(c, !cut ? "" : c->unicode ? "…" : "~", end);
    for (int x = c->x; x < end; x++)
        write_until(c, " ", end);
}

void dsp_canvas_bar(struct dsp_canvas *c, const char *style, double fraction, int columns)
{
    int filled = (int)lround(columns * fmin(fmax(fraction, 0), 1));
    for (int i = 0; i < columns; i++) {
        if (i == 0 || i == filled)
            set_style(c, i < filled ? style : DSP_FAINT);
        write_until(c, c->unicode ? (i < filled ? "━" : "─") : (i < filled ? "#" : "-"), c->columns);
    }
}

/* Erasing on a full line would take its last character, and a newline on the last would scroll. */
void dsp_canvas_end_line(struct dsp_canvas *c)
{
    set_style(c, DSP_PLAIN);
    if (c->live && c->y < c->rows && c->x < c->columns)
        fputs("\033[K", c->out);
    if (++c->y < c->rows + !c->live)
        fputc('\n', c->out);
    c->x = 0;
}

/* A Braille character is a grid of 2 by 4 dots. */
#define DOTS_WIDE 2
#define DOTS_HIGH 4

/* The mean of the points under the x-th of `width` dots; or with fewer points than dots, the line between
 * two. */
static double height_at(const double *heights, size_t count, int x, int width)
{
    if (count > (size_t)width) {
        double sum = 0, known = 0;
        for (size_t i = count * (size_t)x / (size_t)width; i < count * (size_t)(x + 1) / (size_t)width; i++) {
            sum += isnan(heights[i]) ? 0 : heights[i];
            known += !isnan(heights[i]);
        }
        return known > 0 ? sum / known : NAN;
    }
    double at = (double)x * (double)(count - 1) / (width - 1), before = heights[(size_t)at];
    return before + (at - floor(at)) * (heights[(size_t)ceil(at)] - before);
}

void dsp_canvas_plot(struct dsp_canvas *c, const char *style, const double *heights, size_t count, int row,
                     int rows, int columns)
{
    static const unsigned bits[DOTS_WIDE][DOTS_HIGH] = {{0x01, 0x02, 0x04, 0x40}, {0x08, 0x10, 0x20, 0x80}};
    set_style(c, style);
    double last = NAN;
    for (int column = 0; column < columns && count > 0; column++) {
        unsigned dots = 0;
        for (int dx = 0; dx < DOTS_WIDE; dx++) {
            double height = height_at(heights, count, DOTS_WIDE * column + dx, DOTS_WIDE * columns);
            double y = round((1 - height) * (DOTS_HIGH * rows - 1)) - DOTS_HIGH * row;
            /* A steep stretch is joined to the last dot. */
            for (int dy = 0; dy < DOTS_HIGH && !isnan(y); dy++)
                if (dy == y || (dy > fmin(y, last) && dy < fmax(y, last)))
                    dots |= bits[dx][dy];
            last = y;
        }
        char braille[] = {(char)0xe2, (char)(0xa0 | dots >> 6), (char)(0x80 | (dots & 0x3f)), '\0'};
        write_until(c, !dots ? " " : c->unicode ? braille : "*", c->columns);
    }
}
