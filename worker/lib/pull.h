/* Pulls: the parameters on their way from the shards. */
#pragma once

#include "worker/lib/route.h"

/* Whether the parameters are of `version`, and no shard will write to them. Unless they must
 * be `exact`, values that were rounded to the job's broadcast type will do. Any are of DSP_NO_VERSION. */
bool dsp_exchange_has(const struct dsp_exchange *x, uint64_t version, bool exact);

/* Asks each shard for that version, unless it has been asked. A shard may answer with a later one, whose
 * Commit is then on its way. Call it again after every turn of the loop until the above is true, since a pull
 * that an update overtakes has to be repeated. */
void dsp_exchange_pull(struct dsp_exchange *x, uint64_t version, bool exact);

void dsp_route_on_values(struct dsp_route *r, const struct dsp_packet *packet, struct dsp_payload payload);
