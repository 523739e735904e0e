/* Pushes: a vector on its way to the shards. Each call only starts one, which goes on between calls.
 *
 * A gradient may be released from its end towards its beginning, as the backward pass finishes it, so chunks
 * leave in that order. */
#pragma once

#include "worker/lib/route.h"

void dsp_exchange_push_parameters(struct dsp_exchange *x);

/* Releases the gradient from that element on. A call with the last one's stamp goes on with that push, and
 * its weight is not used: any will do for a scale, since the packets say which it was. */
void dsp_exchange_push_gradient(struct dsp_exchange *x, struct dsp_stamp stamp, double weight,
                                size_t ready_from);

/* Drops the chunks that have been staged and not sent. */
void dsp_route_drop_push(struct dsp_route *r);
