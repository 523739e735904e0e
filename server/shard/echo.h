/* Sends a worker's echoes back, by which it proves its data path and times it. */
#pragma once

#include "server/shard/op.h"

/* After a failure, the payload is still the caller's. */
enum dsp_status dsp_echo_send_back(struct dsp_peer *p, const struct dsp_packet *packet,
                                   struct dsp_payload payload, struct dsp_error *err);
