/* The files of text that a set names, each by its path, by a folder above it, or by a glob. */
#pragma once

#include "worker/data/catalog.h"

/* Start it zeroed, and free it whatever the outcome. */
struct dsp_files {
    json_t *paths;      /* A list, in the order of reading. Its strings need not be UTF-8. */
    json_t *sources;    /* The set's own items, as paths and globs that hold in this process. */
    json_t *identities; /* The files' devices and inodes, as a set. */
    size_t held_out;    /* Files that were left out for being in `held_out`. */
};

/* A path gives its file, whatever that is. A folder gives the files at any depth under it, and a glob those
 * that it matches or that are in a folder which it matches; "**" stands for any number of folders. Both go in
 * the byte order of the names, follow links, and leave out:
 * - hidden names, tokenizers' folders, and files that are listed already;
 * - READMEs, licences, and files whose identities are in `held_out`, with a line in the log;
 * - binary files that are not named like data, with a warning.
 * A folder is refused if the rest are of several types, or are named as training and as held-out data. */
enum dsp_status dsp_files_list(struct dsp_files *f, const struct dsp_data_request *request,
                               const struct dsp_set *set, const json_t *held_out, struct dsp_error *err);
void dsp_files_free(struct dsp_files *f);
