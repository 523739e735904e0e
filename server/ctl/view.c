#include "server/ctl/view.h"

#include <locale.h>
#include <wchar.h>

#include "server/client.h"

struct cell {
    char text[512];
};

/* The daemon escapes names too, but a status may also come from a file. */
static struct cell escaped(const char *text)
{
    struct cell out;
    dsp_text_escape(out.text, sizeof out.text, text);
    return out;
}

static struct cell plain(const json_t *object, const char *key)
{
    return escaped(dsp_field_text(object, key));
}

struct dsp_short_text dsp_view_figure(double value, const char *format, ...)
{
    struct dsp_short_text out = {"-"};
    va_list args;
    va_start(args, format);
    if (isfinite(value))
        vsnprintf(out.text, sizeof out.text, format, args);
    va_end(args);
    return out;
}

static struct dsp_short_text whole(const json_t *object, const char *key)
{
    double value = dsp_field_number(object, key);
    return dsp_view_figure(value, "%.0f", value);
}

struct dsp_short_text dsp_view_count(const json_t *object, const char *key)
{
    double value = dsp_field_number(object, key);
    return value >= 1e4 ? dsp_text_count(value) : dsp_view_figure(value, "%.0f", value);
}

struct dsp_short_text dsp_view_percent(const json_t *object, const char *key)
{
    double value = 100 * dsp_field_number(object, key);
    return dsp_view_figure(value, "%.*f%%", value > 0 && value < 9.95, value);
}

struct dsp_short_text dsp_view_seconds(const json_t *object, const char *key)
{
    double value = dsp_field_number(object, key);
    return value < 0.9995 ? dsp_view_figure(value, "%.0fms", 1e3 * value)
                          : dsp_view_figure(value, "%.*fs", value < 99.95, value);
}

int dsp_view_columns(const char *text)
{
    static locale_t unicode;
    unicode = unicode ? unicode : newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(unicode); /* Without a UTF-8 locale, every character is 1 wide. */
    int columns = 0;
    for (size_t size; *text; text += size) {
        wchar_t wide = L'?';
        size = DSP_MAX(dsp_utf8_size(text, strnlen(text, 4)), 1);
        mbrtowc(&wide, text, size, &(mbstate_t){0});
        columns += wcwidth(wide) < 0 ? 1 : wcwidth(wide);
    }
    uselocale(before);
    return columns;
}

static int column_width(const json_t *workers, const char *key, const char *title)
{
    int width = dsp_view_columns(title);
    for (size_t i = 0; i < json_array_size(workers); i++)
        width = DSP_MAX(width, dsp_view_columns(plain(json_array_get(workers, i), key).text));
    return width;
}

static void print_padded(FILE *out, const char *text, int width)
{
    fprintf(out, "%s%*s", text, width + 2 - dsp_view_columns(text), "");
}

/* A sample without a length counts as one token, which would mislead those who know its real tokens. */
static bool counts_samples(const json_t *status)
{
    return dsp_field_number(status, "samples") > 0 &&
           dsp_field_number(status, "tokens") == dsp_field_number(status, "samples");
}

static void print_shards(FILE *out, const json_t *status, const json_t *overdue)
{
    const json_t *daemons = json_object_get(status, "daemons");
    int host_width = column_width(daemons, "host", "HOST");
    fputs("\nSHARD  ", out);
    print_padded(out, "HOST", host_width);
    fprintf(out, "%7s  %6s\n", "PID", "VALUES");
    for (size_t i = 0; i < json_array_size(daemons); i++) {
        const json_t *daemon = json_array_get(daemons, i);
        char name[48];
        snprintf(name, sizeof name, "shard %s", whole(daemon, "shard").text);
        fprintf(out, "%5s  ", whole(daemon, "shard").text);
        print_padded(out, plain(daemon, "host").text, host_width);
        fprintf(out, "%7s  %6s%s\n", whole(daemon, "pid").text,
                dsp_text_count(dsp_field_number(daemon, "values")).text,
                json_object_get(overdue, name) ? "  <- awaited" : "");
    }
}

static void print_workers(FILE *out, const json_t *status, const json_t *overdue)
{
    const json_t *workers = json_object_get(status, "workers");
    if (json_array_size(workers) == 0)
        return;
    int name_width = column_width(workers, "name", "WORKER"),
        host_width = column_width(workers, "host", "HOST");
#define ROW "%7s  %10s  %11s  %7s  %9s  %5s  %5s  %8s  %8s  %s%s\n"
    fputc('\n', out);
    print_padded(out, "WORKER", name_width);
    print_padded(out, "HOST", host_width);
    fprintf(out, ROW, "PID", "MAX TOKENS", "MICRO-STEPS", "TOTAL",
            counts_samples(status) ? "SAMPLES/S" : "TOKENS/S", "SHARE", "SENT", "RECEIVED", "TRANSFER",
            "DATA", "");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *w = json_array_get(workers, i);
        print_padded(out, plain(w, "name").text, name_width);
        print_padded(out, plain(w, "host").text, host_width);
        fprintf(out, ROW, whole(w, "pid").text, whole(w, "max_tokens").text, whole(w, "micro_steps").text,
                whole(w, "micro_steps_total").text,
                dsp_text_count(dsp_field_number(w, "tokens_per_second")).text,
                dsp_view_percent(w, "share").text, dsp_view_count(w, "bytes_sent").text,
                dsp_view_count(w, "bytes_received").text, dsp_view_seconds(w, "transfer_seconds").text,
                plain(w, "data_path").text,
                json_object_get(overdue, dsp_field_text(w, "name")) ? "  <- awaited" : "");
    }
#undef ROW
}

static void print_copies(FILE *out, const json_t *status)
{
    const json_t *single = json_object_get(status, "single_copy"),
                 *copies = json_object_get(status, "copies");
    size_t count = json_array_size(single);
    if (count == 0 && json_array_size(copies) == 0)
        return;
    fprintf(out, "Copies:     %s",
            count == 0   ? "two of each shard"
            : count == 1 ? "only one of shard"
                         : "only one of shards");
    for (size_t i = 0; i < count; i++)
        fprintf(out, "%s %lld", i > 0 ? "," : "", json_integer_value(json_array_get(single, i)));
    size_t together = 0;
    for (size_t i = 0; count == 0 && i < json_array_size(copies); i++)
        together += json_is_false(json_object_get(json_array_get(copies, i), "apart"));
    fputs(together > 0 ? ", but not on two hosts\n" : "\n", out);
}

static void print_guests(FILE *out, const json_t *status)
{
    const json_t *guests = json_object_get(status, "guests");
    for (size_t i = 0; i < json_array_size(guests); i++) {
        const char *name = json_string_value(json_array_get(guests, i));
        fprintf(out, "%s%s%s", i == 0 ? "Invited:    " : ", ", escaped(name ? name : "").text,
                i + 1 == json_array_size(guests) ? "\n" : "");
    }
}

static void print_trouble(FILE *out, const json_t *status, json_t *overdue)
{
    size_t i;
    const json_t *item;
    const char *name;
    json_object_foreach(overdue, name, item)
        fprintf(out, "Waiting:    %s for %s %s\n", dsp_text_duration(dsp_field_number(item, "seconds")).text,
                plain(item, "for").text, plain(item, "what").text);
    json_array_foreach(json_object_get(status, "joining"), i, item)
        fprintf(out, "Joining:    %s: %s\n", plain(item, "name").text, plain(item, "detail").text);
    json_array_foreach(json_object_get(status, "workers"), i, item)
        if (dsp_field_text(item, "left_out")[0])
            fprintf(out, "Left out:   %s: %s\n", plain(item, "name").text, plain(item, "left_out").text);
    json_object_foreach(json_object_get(status, "faults"), name, item) {
        const char *last = json_string_value(json_array_get(item, json_array_size(item) - 1));
        fprintf(out, "Last fault: %s, %s\n", escaped(name).text, escaped(last ? last : "").text);
    }
}

void dsp_view_table(FILE *out, const json_t *status)
{
    enum dsp_job_state state = dsp_job_state_of(status);
    struct cell detail = plain(status, "detail");
    bool will_pause = json_is_true(json_object_get(status, "paused")) && state == DSP_JOB_WAITING;
    fprintf(out, "State:      %s%s%s%s\n", plain(status, "state").text, detail.text[0] ? ": " : "",
            detail.text, will_pause ? " (and it is paused)" : "");
    DSP_AUTOFREE char *progress = dsp_view_progress(status, NAN);
    fprintf(out, "Committed:  %s\n", progress);
    if (!dsp_job_state_is_final(state))
        fprintf(out, "This step:  %s of %s %s\n", whole(status, "progress").text, whole(status, "quota").text,
                plain(status, "boundary").text);
    struct cell trouble = plain(status, "checkpoint_error");
    fprintf(out, "Checkpoint: step %s%s%s\n", whole(status, "checkpoint").text, trouble.text[0] ? "; " : "",
            trouble.text);
    if (!dsp_job_state_is_final(state))
        print_copies(out, status);
    print_guests(out, status);
    json_auto_t *overdue = dsp_status_overdue(status);
    print_trouble(out, status, overdue);
    if (dsp_field_text(status, "advice")[0])
        fprintf(out, "Advice:     %s\n", plain(status, "advice").text);
    if (dsp_field_number(status, "shards") > 1 || dsp_field_number(status, "replicas") > 1)
        print_shards(out, status, overdue);
    print_workers(out, status, overdue);
}

char *dsp_view_progress(const json_t *status, double seconds_left)
{
    char *line;
    size_t size;
    FILE *out = open_memstream(&line, &size);
    DSP_ASSERT(out);
    double loss = dsp_field_number(status, "loss"), speed = dsp_field_number(status, "tokens_per_second");
    fprintf(out, "step %s", whole(status, "step").text);
    if (isfinite(dsp_field_number(status, "max_steps")))
        fprintf(out, "/%s", whole(status, "max_steps").text);
    if (isfinite(loss))
        fprintf(out, "  loss %.4f", loss);
    if (isfinite(speed))
        fprintf(out, "  %s %s/s", dsp_text_count(speed).text, counts_samples(status) ? "samples" : "tokens");
    if (isfinite(seconds_left))
        fprintf(out, "  %s left", dsp_text_duration(seconds_left).text);
    fclose(out);
    return line;
}

double dsp_forecast_update(struct dsp_forecast *f, double done, double now_s)
{
    if (f->started_s == 0)
        *f = (struct dsp_forecast){now_s, done};
    return done > f->started_done ? (1 - done) * (now_s - f->started_s) / (done - f->started_done) : NAN;
}
