#include "server/ctl/diff.h"

#include <jansson.h>

#include "proto/locator.h"

/* The fields are compared in this order, which puts causes before their effects. */
static const char *const fields[] = {"epoch", "sample_ids", "samples", "tokens",    "difficulty", "weight",
                                     "lr",    "loss_scale", "loss",    "grad_norm", "skipped",    "digest"};

#define SHOWN_BYTES 60

struct run {
    char *path;
    FILE *file;
    size_t lines;
    json_t *step;      /* NULL at the end. */
    json_int_t number; /* That step's number. A resumed job's log need not start at 1. */
};

/* A running job may have written half a line. That counts as the end of the log. */
static enum dsp_status read_step(struct run *r, struct dsp_error *err)
{
    DSP_AUTOFREE char *line = NULL;
    ssize_t length = getline(&line, &(size_t){0}, r->file);
    json_error_t fault;
    bool whole = length > 0 && line[length - 1] == '\n';
    json_decref(r->step);
    r->step = whole ? json_loadb(line, (size_t)length, 0, &fault) : NULL;
    r->number = json_integer_value(json_object_get(r->step, "step"));
    r->lines += whole;
    if (ferror(r->file))
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", r->path);
    if (whole && r->number < 1)
        return dsp_fail(err, DSP_ERR_INPUT, "%s:%zu: %s", r->path, r->lines,
                        r->step ? "this is not a step" : fault.text);
    return DSP_OK;
}

static void print_value(FILE *out, const json_t *value)
{
    DSP_AUTOFREE char *text =
        json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    fprintf(out, "%.*s%s", SHOWN_BYTES, text, strlen(text) > SHOWN_BYTES ? "..." : "");
}

/* Returns whether the two steps differ. */
static bool print_differences(FILE *out, const struct run runs[2])
{
    bool any = false;
    for (const char *const *field = fields; field < fields + DSP_COUNT_OF(fields); field++) {
        const json_t *a = json_object_get(runs[0].step, *field), *b = json_object_get(runs[1].step, *field);
        if (!a || !b || json_equal(a, b))
            continue;
        if (!any)
            fprintf(out, "The runs part at step %lld:\n", runs[0].number);
        any = true;
        fprintf(out, "  %-10s  ", *field);
        print_value(out, a);
        fputs(" against ", out);
        print_value(out, b);
        fputc('\n', out);
    }
    return any;
}

/* Goes on to the next step that both have, or to the end of either. */
static enum dsp_status read_pair(struct run runs[2], struct dsp_error *err)
{
    DSP_TRY(read_step(&runs[0], err));
    DSP_TRY(read_step(&runs[1], err));
    while (runs[0].step && runs[1].step && runs[0].number != runs[1].number)
        DSP_TRY(read_step(&runs[runs[1].number < runs[0].number], err));
    return DSP_OK;
}

struct agreement {
    json_int_t first, last; /* 0 before there is any. */
    bool digests;
};

static void print_agreement(FILE *out, const struct run runs[2], struct agreement a)
{
    fprintf(out, "The runs agree %s ", a.digests ? "bit for bit" : "in what they logged");
    if (a.first > 1)
        fprintf(out, "from step %lld ", a.first);
    fprintf(out, "up to step %lld, where %s.\n", a.last,
            runs[0].step   ? "the second ends"
            : runs[1].step ? "the first ends"
                           : "both end");
    if (!a.digests)
        fputs("Their parameters were not compared: only a reproducible job logs a digest of them.\n", out);
}

static enum dsp_status compare(FILE *out, struct run runs[2], struct dsp_error *err)
{
    struct agreement a = {.digests = true};
    DSP_TRY(read_pair(runs, err));
    for (a.first = runs[0].number; runs[0].step && runs[1].step;) {
        if (print_differences(out, runs)) {
            if (runs[0].number > a.last + 1)
                fprintf(out, "Step %lld is not in both logs, so they may have parted sooner.\n",
                        runs[0].number - 1);
            return dsp_fail(err, DSP_ERR_MISMATCH, "the runs differ");
        }
        a.last = runs[0].number;
        a.digests &= json_object_get(runs[0].step, "digest") && json_object_get(runs[1].step, "digest");
        DSP_TRY(read_pair(runs, err));
    }
    if (runs[0].lines == 0 || runs[1].lines == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s has no step yet", runs[runs[0].lines > 0].path);
    if (a.last == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s and %s have no step in common", runs[0].path, runs[1].path);
    print_agreement(out, runs, a);
    return DSP_OK;
}

enum dsp_status dsp_diff_jobs(FILE *out, const char *first, const char *second, struct dsp_error *err)
{
    struct run runs[2] = {{.path = dsp_format("%s/" DSP_STEPS_FILE, first)},
                          {.path = dsp_format("%s/" DSP_STEPS_FILE, second)}};
    enum dsp_status status = DSP_OK;
    for (struct run *r = runs; r < runs + 2 && status == DSP_OK; r++)
        if (!(r->file = fopen(r->path, "re")))
            status = dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", r->path);
    if (status == DSP_OK)
        status = compare(out, runs, err);
    fflush(out); /* This keeps the error last when stdout and stderr are one file. */
    for (struct run *r = runs; r < runs + 2; r++) {
        if (r->file)
            fclose(r->file);
        json_decref(r->step);
        free(r->path);
    }
    return status;
}
