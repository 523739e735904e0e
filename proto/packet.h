/* The header of every data-plane message. No I/O here.
 *
 * A shard's slice of a vector moves either as one packet per chunk, each with a payload, or through
 * mapped memory: a packet without a payload then speaks of what is in the worker's own vectors. */
#pragma once

#include "common/device.h"
#include "proto/stamp.h"

/* Each side has at most this many payloads on the way to the other. */
#define DSP_PACKET_WINDOW 4

#define DSP_NO_VERSION UINT64_MAX

/* The first three go to a shard, VALUES to a worker, and the rest there and back. */
enum dsp_packet_kind {
    DSP_PACKET_INIT_PUSH = 1, /* The first worker's initial parameters. */
    DSP_PACKET_PUSH = 2,      /* A gradient for the stamp's step and attempt. */
    DSP_PACKET_PULL = 3,      /* Answer once you have the stamp's version. Replaces an unanswered pull. */
    DSP_PACKET_VALUES = 4,    /* Parameters of the stamp's version, or a delta. No payload if it has them. */
    DSP_PACKET_ECHO = 5,      /* Send it back, with its payload if it has one. That is at most a chunk. */
    DSP_PACKET_PUT = 6,       /* A piece of the training state. It comes back once all readers have it. */
    DSP_PACKET_GET = 7,       /* Asks for such a piece, and comes back with it. */
    DSP_PACKET_FETCH = 8,     /* A replica asks for a chunk, and the packet comes back with it. */
};

struct dsp_packet {
    enum dsp_packet_kind kind;
    struct dsp_stamp stamp;
    uint32_t chunk;
    enum dsp_dtype type; /* Of the payload; for a PULL, what the values are to be rounded to. */
    float scale;         /* PUSH: as in struct dsp_part. To a relay, it is the sum's weight. */
    uint32_t serial;     /* Of a PULL, and the VALUES that answer it; or of a handover. */
    union {
        uint64_t have_version; /* PULL: what the worker has, or DSP_NO_VERSION. A delta: what it adds to. */
        uint64_t piece_size;   /* PUT and GET: in bytes. Only the last is less than DSP_PIECE_SIZE. */
        uint64_t ready_from;   /* PUSH to a relay: where in the vector the finished part of the sum begins. */
        uint64_t vector;       /* FETCH: an enum dsp_vector. */
    };
    uint16_t shard; /* Whose slice it is about. If that is not the receiver's, the receiver is to relay it. */
};

/* The scale of a PUSH of a sum that has that weight. 16 bits carry the mean, since a sum would overflow fp16.
 */
static inline float dsp_push_scale(enum dsp_dtype type, double weight)
{
    return dsp_dtype_size(type) == 2 && weight > 0 ? (float)weight : 1;
}

/* Only a delta is quantized, so a pull of such a type may also be answered with the whole in fp32. */
static inline bool dsp_pull_takes(const struct dsp_packet *pull, enum dsp_dtype type)
{
    return type == pull->type || (type == DSP_F32 && dsp_dtype_is_quantized(pull->type));
}

#define DSP_PACKET_SIZE 52

void dsp_packet_encode(const struct dsp_packet *packet, uint8_t bytes[DSP_PACKET_SIZE]);

/* Returns false for anything that is not a header. */
bool dsp_packet_decode(struct dsp_packet *packet, const uint8_t *bytes, size_t size);
