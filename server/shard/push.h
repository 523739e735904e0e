/* Takes pushes, and sums them.
 *
 * A chunk that comes as a message is added to the sum as it arrives. A push by mapped memory is only noted,
 * and all of those are added in the one pass that reduces the sum. The sum is never cleared: the first
 * addition to each chunk overwrites it. */
#pragma once

#include "server/shard/op.h"

struct dsp_push_sum {
    struct dsp_shard_core *core;
    struct dsp_peers *peers;
    struct dsp_stamp attempt; /* The latest for which anything was pushed. */
    bool open;                /* That attempt has not been reduced. */
    uint8_t *has_chunk;       /* By chunk: whether anything of that attempt has been added to it. */
};

/* Takes a PUSH or an INIT_PUSH. After a failure, the payload is still the caller's. */
enum dsp_status dsp_push_on_packet(struct dsp_push_sum *sum, struct dsp_peer *p,
                                   const struct dsp_packet *packet, struct dsp_payload payload,
                                   struct dsp_error *err);

/* Adds the mapped pushes, takes the norm, and sends `reduced`. It does nothing for an attempt that is void.
 */
void dsp_push_reduce(struct dsp_push_sum *sum, struct dsp_stamp stamp);

/* Gives up the memory of that step's sum, so that it takes none while the workers compute. */
void dsp_push_discard(struct dsp_push_sum *sum, uint64_t step);
