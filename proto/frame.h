/* Frames on a byte stream: a 32-bit little-endian size, then a protobuf Frame. No I/O here. */
#pragma once

#include "common/error.h"
#include "proto/control.pb-c.h"
#include "proto/stamp.h"

#define DSP_PROTOCOL_VERSION 3
#define DSP_FRAME_LIMIT (16 << 20)
#define DSP_CLEARTEXT_FRAME_LIMIT 1024 /* For a peer without TLS, which is only told why it is refused. */

/* Begins a message's initialiser, as in `Dsp__Epoch e = {DSP_MESSAGE(epoch), .number = 3}`. A string that is
 * left out is NULL here, and empty once it has been sent or copied. */
#define DSP_MESSAGE(type) PROTOBUF_C_MESSAGE_INIT(&dsp__##type##__descriptor)

/* A frame around one message, as in DSP_FRAME(LEASE, lease, &lease). It lives to the end of the block. */
#define DSP_FRAME(KIND, field, message) \
    (&(Dsp__Frame){DSP_MESSAGE(frame), .body_case = DSP__FRAME__BODY_##KIND, .field = (message)})
#define DSP_EMPTY_FRAME(KIND, field) DSP_FRAME(KIND, field, &(Dsp__Empty)DSP__EMPTY__INIT)

/* A struct dsp_error as a message, which lives as long. */
#define DSP_REASON(error) (&(Dsp__Reason){DSP_MESSAGE(reason), (error)->code, (char *)(error)->text})

/* Returns the frame's bytes, prefix included; release them with free(). `stamp` may be NULL. */
uint8_t *dsp_frame_encode(const Dsp__Frame *frame, const struct dsp_stamp *stamp, size_t *size);

/* All zero for a frame without one. */
struct dsp_stamp dsp_frame_stamp(const Dsp__Frame *frame);

/* Start it zeroed. Its memory grows with the bytes that arrive, never with what a size promises. */
struct dsp_decoder {
    uint8_t *bytes;
    size_t start, end, capacity;
};

/* Returns space for `*size` more bytes. Add to `end` the number that were put there. */
uint8_t *dsp_decoder_space(struct dsp_decoder *d, size_t *size);

/* Sets `*frame` to the next whole one, or to NULL if there is none yet. Release it with dsp_message_free().
 */
enum dsp_status dsp_decoder_next(struct dsp_decoder *d, size_t limit, Dsp__Frame **frame,
                                 struct dsp_error *err);
void dsp_decoder_free(struct dsp_decoder *d);

/* Returns NULL for bytes that are no such message. */
void *dsp_message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size);

/* A deep copy of any message. */
void *dsp_message_copy(const void *message);
void dsp_message_free(void *message); /* Takes NULL. */
