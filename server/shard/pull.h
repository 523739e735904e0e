/* Answers pulls, which is how parameters are broadcast. A worker asks for the next version as soon as it has
 * pushed, and the answer comes when the shard has that version. A worker's parameters are written at no other
 * time.
 *
 * Chunks are copied out before they are sent, so a slow worker never delays an update. A pull that an update
 * overtakes gets chunks of two versions, and the worker then pulls again. */
#pragma once

#include "server/shard/op.h"

/* Answers the peer's pull, if it has one that can be answered now. */
void dsp_pull_serve(struct dsp_peer *p);

/* Lets an update answer a pull in its own pass. If this returns true, write the parameters to the peer's
 * memory, and then call dsp_pull_on_written(). */
bool dsp_pull_take_for_update(struct dsp_peer *p);
void dsp_pull_on_written(struct dsp_peer *p);
