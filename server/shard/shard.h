/* One copy of a shard. As the primary, it sums its slice of the workers' gradients, updates its slice of the
 * parameters when it is told to, and serves them. As a replica (replica.h), it makes the same updates from
 * the primary's sum. It may also be a relay (relay.h), for which its slice may be empty.
 *
 * It decides nothing, and knows neither the model nor the config. daemon.h is the way to it. */
#pragma once

#include "server/shard/core.h"

struct dsp_shard;

enum dsp_status dsp_shard_open(struct dsp_daemon_core *daemon, uint32_t copy, struct dsp_shard **out,
                               struct dsp_error *err);

/* The copies of a daemon share its queues and buffers, so all of them take each of these steps together. The
 * queues are closed after the first. */
void dsp_shard_begin_closing(struct dsp_shard *s);
void dsp_shard_close_transport(struct dsp_shard *s);
void dsp_shard_free(struct dsp_shard *s);

/* Ignores a command of another incarnation, and fails for one that makes no sense. */
enum dsp_status dsp_shard_execute(struct dsp_shard *s, const Dsp__Command *command, struct dsp_stamp stamp,
                                  struct dsp_error *err);

/* Sends a notice once the device has done all that it has been given. */
void dsp_shard_answer(struct dsp_shard *s, const Dsp__Notice *notice, struct dsp_stamp stamp);

const struct dsp_shard_core *dsp_shard_core(const struct dsp_shard *s);
const Dsp__Init *dsp_shard_last_init(const struct dsp_shard *s);
bool dsp_shard_has_workers(const struct dsp_shard *s);
bool dsp_shard_take_relay_progress(struct dsp_shard *s);

/* Ends all that it has under way with others. Its vectors then change only on the head's command. */
void dsp_shard_revoke_all(struct dsp_shard *s);
