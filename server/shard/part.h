/* Writes a copy's part of a checkpoint straight into the job directory.
 *
 * Chunks are read on the work queue and written on the daemon's disk queue, a few at a time. The head hears
 * when the last has been read, so that training can go on, and again when the file is synced and has its
 * checksum. head/parts.h has the other side. */
#pragma once

#include "server/shard/op.h"

struct dsp_part_writer;

/* Carries out a `save`, in place of any before. `*writer` is set until that is over. */
void dsp_part_begin(struct dsp_part_writer **writer, struct dsp_shard_core *c, const Dsp__Save *command,
                    struct dsp_stamp stamp);

/* The head hears no more of it. `*writer` may be NULL. */
void dsp_part_cancel(struct dsp_part_writer **writer);
