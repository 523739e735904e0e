/* A file that grows by whole records, and loses none when the disk fails.
 *
 * A record stays in memory until it is synced, since NFS may report a full disk only then. After a failure
 * the file ends with a whole record, later ones are only kept, and the next sync writes them all in order. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

/* Start it with a `path` from malloc(), an `fd` of -1, and the rest zeroed. */
struct dsp_record_file {
    char *path;
    int fd;     /* -1 until it is needed. */
    off_t base; /* Where in the file `tail` belongs. */
    char *tail; /* The records that have not been synced. */
    size_t size, capacity;
    size_t written;  /* How much of `tail` is in the file. */
    int fault;       /* The errno of the last try, or 0. */
    char *last_kept; /* The last line that a rewind has left, or NULL. */
};

/* Makes the file and its directory, if need be. Appending does so too. */
enum dsp_status dsp_record_file_open(struct dsp_record_file *f, struct dsp_error *err);

void dsp_record_file_append(struct dsp_record_file *f, const void *bytes, size_t size);
void dsp_record_file_append_line(struct dsp_record_file *f, char *text); /* It frees the text. */

/* Makes every record so far durable, or tries to. */
void dsp_record_file_sync(struct dsp_record_file *f);

/* Fails if the last try to write or sync did. */
enum dsp_status dsp_record_file_check(const struct dsp_record_file *f, struct dsp_error *err);

/* For a file of JSON lines: keeps the whole lines up to `step`, whether or not they are written yet, and
 * returns how many are of that step. */
size_t dsp_record_file_rewind(struct dsp_record_file *f, uint64_t step);
void dsp_record_file_close(struct dsp_record_file *f);
