/* The directory of a job's checkpoints. Every call does disk I/O, so keep them off the event loop.
 *
 * A checkpoint is written as a draft, and becomes step-N by one rename once all of it is on disk. So a daemon
 * that dies at any instant leaves only whole checkpoints under such names. */
#pragma once

#include "server/checkpoint/manifest.h"
#include "server/checkpoint/vectors.h"
#include "server/io/work_queue.h"

/* `root` is the directory of checkpoints throughout. Release a path with free(). */
char *dsp_checkpoint_dir_path(const char *root, uint64_t step);
char *dsp_checkpoint_dir_vectors_path(const char *root, uint64_t step); /* Of a checkpoint with one part. */

#define DSP_DRAFT_DIR "draft"

/* Leaves an empty draft. */
enum dsp_status dsp_checkpoint_dir_begin(const char *root, struct dsp_error *err);

/* Ends a file of vectors, and gives the line with its checksum. Release that with free(). `queue` is the one
 * that the call runs on, and is told of its progress. */
enum dsp_status dsp_checkpoint_dir_seal(struct dsp_safetensors_writer *vectors, struct dsp_work_queue *queue,
                                        char **checksum, struct dsp_error *err);

/* Adds the workers' state, the manifest and the checksums to the draft, and names it. It has its vectors
 * already, and `checksums` are their lines. */
enum dsp_status dsp_checkpoint_dir_commit(const char *root, const struct dsp_checkpoint *c,
                                          const char *checksums, struct dsp_work_queue *queue,
                                          struct dsp_error *err);

/* Removes all but the newest `keep`. There must be no draft. */
void dsp_checkpoint_dir_prune(const char *root, size_t keep);

void dsp_checkpoint_dir_discard(const char *root); /* The draft. */
void dsp_checkpoint_dir_remove(const char *root, uint64_t step);

bool dsp_checkpoint_dir_is_empty(const char *root);

/* Reads the newest checkpoint whose checksums match. Newer ones are named in the log, and renamed so that
 * they are neither used nor removed. Fails, and renames nothing, if there is no such checkpoint. `queue` is
 * as above, or NULL. */
enum dsp_status dsp_checkpoint_dir_find(const char *root, struct dsp_work_queue *queue,
                                        struct dsp_checkpoint *out, struct dsp_error *err);

/* Reads the newest checkpoint without checking its vectors, which takes no time whatever the model's size. */
enum dsp_status dsp_checkpoint_dir_peek(const char *root, struct dsp_checkpoint *out, struct dsp_error *err);
