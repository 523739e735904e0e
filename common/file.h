/* Whole files. Every error names the path. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

/* Reads a file or a pipe of at most `limit` bytes. `*text` ends in an extra NUL; release it with free().
 * `size` may be NULL. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_file_read(const char *path, size_t limit, char **text, size_t *size,
                              struct dsp_error *err);

/* A file being written under a temporary name. Readers of `path` see the old content or the new, never a
 * part. */
struct dsp_draft {
    char *path, *temporary;
    int fd;
    int fault; /* The errno of the first failed write. */
};

enum dsp_status dsp_draft_open(struct dsp_draft *d, const char *path, mode_t mode, struct dsp_error *err);

/* A failure is kept for dsp_draft_publish(). */
void dsp_draft_write(struct dsp_draft *d, const void *bytes, size_t size);

/* Syncs the file and gives it its name. Either call ends the draft, whatever the outcome. */
enum dsp_status dsp_draft_publish(struct dsp_draft *d, struct dsp_error *err);
void dsp_draft_discard(struct dsp_draft *d);

/* A draft in one call. */
enum dsp_status dsp_file_write(const char *path, mode_t mode, const char *text, struct dsp_error *err);

/* Writes all of it, through short writes and signals. Returns 0 or an errno. */
int dsp_write_all(int fd, const void *bytes, size_t size);

/* Like mkdir -p, but it does not make a directory that the path leaves again by "..". A failure also sets
 * errno. */
enum dsp_status dsp_directory_make(const char *path, struct dsp_error *err);

/* Fails with DSP_ERR_INPUT unless it is a directory whose files may be opened. */
enum dsp_status dsp_directory_check(const char *path, struct dsp_error *err);

/* Like rm -rf. It follows no link, and leaves what it cannot remove. */
void dsp_directory_remove(const char *path);

/* Call it before looking for a name there that another host may just have made or removed. */
void dsp_directory_revalidate(const char *directory);

/* Whether the cause that an error gives is a full disk, or a quota. */
bool dsp_error_is_no_room(const struct dsp_error *err);

/* Makes it durable that `path` has its name. */
void dsp_directory_sync_entry(const char *path);

/* The absolute directory that a file is really in, past any links, or NULL if there is no such file. Release
 * it with free(). */
char *dsp_directory_of(const char *file);

/* The same for the shared library that the caller is in; NULL if the caller is in the program. */
char *dsp_directory_of_library(void);
