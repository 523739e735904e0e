/* A shard: gathers its slice of workers' gradients, updates its slice of the parameters when told to, and
 * serves them.
 *
 * It decides nothing, and knows neither the model nor the config: orders go in and notices come out, both as
 * in control.proto, whether the head is in this process or another. Calls come from the loop and return at
 * once; the arithmetic happens on a lane, in the order of the calls. Events come only from the loop, never
 * from inside a call. */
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

/* Waits for the lane. No event follows. */
void dsp_shard_close(struct dsp_shard *s);

ProtobufCBinaryData dsp_shard_address(const struct dsp_shard *s);

/* Ignores an order of another incarnation, and fails for one that makes no sense. */
enum dsp_status dsp_shard_obey(struct dsp_shard *s, const Dsp__Command *order, struct dsp_stamp stamp,
                               struct dsp_error *err);

/* For a shard that has lost its head. */
void dsp_shard_revoke_all(struct dsp_shard *s);
