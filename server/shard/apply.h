/* Applies the head's rules to the slice. The pass that updates the parameters also writes them to every
 * worker whose memory is mapped and whose pull is waiting, so they cross the memory bus once. */
#pragma once

#include "server/shard/op.h"

/* Makes the next version of the parameters, and sends `updated`. With `only_norms`, it makes Lamb's first
 * pass instead, and sends `lamb_norms`. A pass that has been made is only answered again, so a head
 * can repeat an update that has reached some copies and not others. */
enum dsp_status dsp_apply_update(struct dsp_shard_core *c, const struct dsp_peers *peers,
                                 const Dsp__Update *command, bool only_norms, struct dsp_stamp stamp,
                                 struct dsp_error *err);
