/* What a checkpoint keeps of the head: all but the shards' vectors. Taking and restoring are side by side
 * here, so that neither can forget what the other has. */
#pragma once

#include "server/head/steps.h"

/* Describes the last committed step, which must have been applied. Release it with dsp_checkpoint_free(). */
struct dsp_checkpoint dsp_snapshot_take(const struct dsp_steps *s);

/* Puts the head back to a checkpoint, except for the ledger. With NULL, it goes back to before it had a
 * model. */
enum dsp_status dsp_snapshot_restore(struct dsp_steps *s, const struct dsp_checkpoint *c,
                                     struct dsp_error *err);
