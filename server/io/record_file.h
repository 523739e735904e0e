/* A file that grows by whole records. A failure to write one is logged, and does not stop the job. */
#pragma once

#include <sys/types.h>

#include "common/base.h"

/* Start it with a `path` from malloc(), and an `fd` of -1. */
struct dsp_record_file {
    char *path;
    int fd; /* -1 until it is needed. */
    off_t size;
    bool failing;
};

/* These three return 0 or an errno. Appending opens the file if need be. */
int dsp_record_file_open(struct dsp_record_file *f);
int dsp_record_file_append(struct dsp_record_file *f, const void *bytes, size_t size);
int dsp_record_file_append_line(struct dsp_record_file *f, char *text); /* It frees the text. */
int dsp_record_file_sync(const struct dsp_record_file *f);

/* For a file of JSON lines: keeps the whole lines up to `step`, and returns how many are of that step. */
size_t dsp_record_file_rewind(struct dsp_record_file *f, uint64_t step);
void dsp_record_file_close(struct dsp_record_file *f);
