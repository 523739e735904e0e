/* Passes a training state from its source to its readers, a piece at a time. Either may be the head, which
 * has the checkpoints. The source may put a piece once every reader has had the last, so the shard needs room
 * for only one, whatever the size of the state. */
#pragma once

#include "server/shard/op.h"

struct dsp_pipe {
    struct dsp_shard_core *core;
    const struct dsp_peers *peers;
    uint32_t serial;
    uint64_t source; /* Its credential, or 0 for the head. */
    struct dsp_reader head;

    enum { DSP_PIPE_EMPTY, DSP_PIPE_FILLING, DSP_PIPE_FULL } state;
    uint32_t piece; /* The number of the one that is here, or is to come. */
    size_t size;
    uint8_t *bytes; /* Release it with free(). Only the work queue touches what it leads to. */
};

/* These carry out the commands of the same names. */
void dsp_pipe_begin(struct dsp_pipe *pipe, const Dsp__Pipe *command, uint32_t serial);
enum dsp_status dsp_pipe_put(struct dsp_pipe *pipe, const Dsp__Piece *piece, struct dsp_error *err);
void dsp_pipe_get(struct dsp_pipe *pipe);

/* Takes a PUT or a GET. After a failure, decline the payload and revoke the peer. */
enum dsp_status dsp_pipe_on_packet(struct dsp_pipe *pipe, struct dsp_peer *p, const struct dsp_packet *packet,
                                   struct dsp_payload payload, struct dsp_error *err);

/* Call it when a peer has been revoked, since the piece may have been waiting for that reader alone. */
void dsp_pipe_advance(struct dsp_pipe *pipe);
