/* The directory of a job's checkpoints. Every call does disk I/O, so keep them off the event loop.
 *
 * A checkpoint is written as a draft, and becomes step-N by one rename once all of it is on disk. So a daemon
 * that dies at any instant leaves only whole checkpoints under such names. */
#pragma once

#include "common/safetensors.h"
#include "server/checkpoint/manifest.h"
#include "server/io/work_queue.h"

#define DSP_VECTORS_FILE "vectors.safetensors"

/* `root` is the directory of checkpoints throughout. Release a path with free(). */
char *dsp_checkpoint_dir_vectors_path(const char *root, uint64_t step);

/* Leaves an empty draft, and gives the path in it to which the vectors are to be written. */
enum dsp_status dsp_checkpoint_dir_begin(const char *root, char **vectors_path, struct dsp_error *err);

/* Ends `vectors`, adds the workers' state, the manifest and the checksums to the draft, and names it. `queue`
 * is the one that the call runs on, and is told of its progress. */
enum dsp_status dsp_checkpoint_dir_commit(const char *root, const struct dsp_checkpoint *c,
                                          struct dsp_safetensors_writer *vectors,
                                          struct dsp_work_queue *queue, struct dsp_error *err);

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
