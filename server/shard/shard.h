/* A shard sums its slice of the workers' gradients, updates its slice of the parameters when it is told to,
 * and serves them. It may also be a relay (relay.h). A daemon that only relays has a shard whose slice is
 * empty.
 *
 * It decides nothing, and knows neither the model nor the config. Commands go in and notices come out, both
 * as in control.proto, whether the head is in this process or another. Calls come from the loop and return at
 * once. The arithmetic happens on a work queue, in the order of the calls. The owner's callbacks come only
 * from the loop, never from inside a call, and may call the shard. */
#pragma once

#include "proto/region.h"
#include "proto/transport.h"
#include "server/shard/store.h"

struct dsp_shard;

struct dsp_shard_setup {
    uv_loop_t *loop;
    struct dsp_device *device; /* Borrowed until close. */
    union dsp_address local;   /* As for dsp_ucx_open(). */
    struct dsp_machine machine;

    void (*notice)(void *owner, const Dsp__Notice *notice, struct dsp_stamp stamp);
    /* The device has failed. The notices that are due still come, and mean nothing. */
    void (*failed)(void *owner, const struct dsp_error *why);
    void *owner;
};

enum dsp_status dsp_shard_open(const struct dsp_shard_setup *setup, struct dsp_shard **out,
                               struct dsp_error *err);

/* Gives the device a few seconds to finish its work, and returns whether it has failed to. */
bool dsp_shard_is_stuck(struct dsp_shard *s);

/* Waits for the work queue. No callback follows. */
void dsp_shard_close(struct dsp_shard *s);

/* What the head must know of the shard, apart from its number. Release it with dsp_message_free(). */
Dsp__ShardJoin *dsp_shard_describe(const struct dsp_shard *s);

/* Ignores a command of another incarnation, and fails for one that makes no sense. */
enum dsp_status dsp_shard_execute(struct dsp_shard *s, const Dsp__Command *command, struct dsp_stamp stamp,
                                  struct dsp_error *err);

bool dsp_shard_has_workers(const struct dsp_shard *s);

/* For a shard that has lost its head. */
void dsp_shard_revoke_all(struct dsp_shard *s);
