/* The part of status that is about the daemons and their copies. The caller owns what these return. */
#pragma once

#include "server/head/recovery.h"

json_t *dsp_status_daemons(const struct dsp_shards *shards);
json_t *dsp_status_relays(const struct dsp_shards *shards);

/* An object with the fields that say how safe the job is. */
json_t *dsp_status_copies(const struct dsp_recovery *recovery);

/* A short text from a peer, such as its host's name, made fit to show. */
json_t *dsp_status_text(const char *text);
