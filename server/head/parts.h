/* Gets the parts of a checkpoint into its draft: one file for each shard.
 *
 * A daemon that sees the job directory writes its own, and checksums it, so none of that passes through the
 * head. A replica does so in place of its primary, which has the workers to serve. The head writes the other
 * parts, one after another: those of daemons that cannot, and its own in a job without replicas. shard/part.h
 * has the other side. */
#pragma once

#include "server/head/transfer.h"

struct dsp_parts;

struct dsp_parts_request {
    struct dsp_transfers *transfers;
    const char *root; /* The directory of checkpoints. It is borrowed. */
    struct dsp_slice cut;
    struct dsp_store_shape shape; /* Only its vectors count. */

    /* It comes once, from the loop. After DSP_OK, every part has been written or is only to be synced. */
    void (*done)(void *owner, const struct dsp_error *error);
    void *owner;
};

/* The life of one: these four are called in turn. The second and the last are for the disk queue. */
struct dsp_parts *dsp_parts_new(const struct dsp_parts_request *request);
enum dsp_status dsp_parts_prepare(struct dsp_parts *p, struct dsp_error *err);
void dsp_parts_begin(struct dsp_parts *p);

/* Puts the files in their places and gives the lines with their checksums; or, if `err` has a failure
 * already, discards them. Release the lines, and later `p`, with free(). */
char *dsp_parts_end(struct dsp_parts *p, struct dsp_error *err);

/* The rest take NULL. */

/* Whether the shards' vectors must stay as they are; and whether that daemon has yet to read its own. */
bool dsp_parts_need_shards(const struct dsp_parts *p);
bool dsp_parts_await(const struct dsp_parts *p, size_t daemon);

/* Fails it with DSP_ERR_LOST, if it has begun and needs the shards. */
void dsp_parts_abort(struct dsp_parts *p, const char *why);

void dsp_parts_on_saved(struct dsp_parts *p, size_t daemon, const Dsp__Notice *notice,
                        struct dsp_stamp stamp);
void dsp_parts_on_progress(struct dsp_parts *p, size_t daemon);

/* Call it after the daemon has been removed. */
void dsp_parts_on_daemon_lost(struct dsp_parts *p, size_t daemon);

/* Call it every `period_s`. A daemon that gets no further for `timeout_s` is given up on. */
void dsp_parts_on_tick(struct dsp_parts *p, double period_s, double timeout_s);
