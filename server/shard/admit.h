/* Admits and revokes workers. The head answers a worker's Join only after every shard has admitted it, so a
 * credential that a shard does not know is one that it never will. */
#pragma once

#include "server/shard/op.h"

/* Opens a link to the worker and maps its memory, or else gets ready for messages. It ends in `admitted` or
 * `lost`. */
enum dsp_status dsp_admit(struct dsp_shard_core *c, struct dsp_peers *peers, const Dsp__Admit *command,
                          struct dsp_stamp stamp, struct dsp_error *err);
void dsp_revoke(struct dsp_peers *peers, struct dsp_peer *p);
