/* Passes one guest's packets between its tunnel and the shards, in order, through a few buffers each way.
 *
 * Shards trust their peers to keep to the protocol's turns, so it lets through only what training needs:
 * under the guest's own credential, to the shards that it has been given, and no push that it was not asked
 * for. */
#pragma once

#include "proto/channel.h"
#include "proto/ucx.h"

struct dsp_forwarder;

/* Comes from the loop, once at most. Close the forwarder then. DSP_ERR_LOST means that a link has broken. */
typedef void dsp_forwarder_failed_fn(void *owner, const struct dsp_error *why);

enum dsp_status dsp_forwarder_open(uv_loop_t *loop, struct dsp_ucx *ucx, struct dsp_channel *guest,
                                   dsp_forwarder_failed_fn *failed, void *owner, struct dsp_forwarder **out,
                                   struct dsp_error *err);
void dsp_forwarder_close(struct dsp_forwarder *f); /* Takes NULL. */

/* What the shards are to admit in the guest's place. */
ProtobufCBinaryData dsp_forwarder_address(const struct dsp_forwarder *f);

/* Links it to those shards, which have admitted the stamp's credential. */
enum dsp_status dsp_forwarder_connect(struct dsp_forwarder *f, const Dsp__Routes *routes,
                                      struct dsp_stamp stamp, struct dsp_error *err);

/* The guest has the stamp's credential, and may push up to its step and attempt. Takes NULL. */
void dsp_forwarder_allow(struct dsp_forwarder *f, struct dsp_stamp stamp);
bool dsp_forwarder_is_for(const struct dsp_forwarder *f, struct dsp_stamp stamp);
