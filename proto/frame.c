#include "proto/frame.h"

#include <endian.h>

#define PREFIX_SIZE sizeof(uint32_t)

uint8_t *dsp_frame_encode(const Dsp__Frame *frame, const struct dsp_stamp *stamp, size_t *size)
{
    Dsp__Frame stamped = *frame;
    struct dsp_stamp s = stamp ? *stamp : (struct dsp_stamp){0};
    Dsp__Stamp wire = {DSP_MESSAGE(stamp), s.incarnation, s.step, s.attempt, s.credential};
    stamped.stamp = stamp ? &wire : frame->stamp;
    size_t body_size = dsp__frame__get_packed_size(&stamped);
    uint32_t prefix = htole32((uint32_t)body_size);
    *size = PREFIX_SIZE + body_size;
    uint8_t *bytes = dsp_alloc(1, *size);
    memcpy(bytes, &prefix, PREFIX_SIZE);
    dsp__frame__pack(&stamped, bytes + PREFIX_SIZE);
    return bytes;
}

struct dsp_stamp dsp_frame_stamp(const Dsp__Frame *frame)
{
    const Dsp__Stamp *s = frame->stamp;
    return s ? (struct dsp_stamp){s->incarnation, s->step, s->attempt, s->credential} : (struct dsp_stamp){0};
}

uint8_t *dsp_decoder_space(struct dsp_decoder *d, size_t *size)
{
    if (d->start > 0) {
        memmove(d->bytes, d->bytes + d->start, d->end - d->start);
        d->end -= d->start;
        d->start = 0;
    }
    d->bytes = dsp_reserve(d->bytes, &d->capacity, d->end + 4096, 1);
    *size = d->capacity - d->end;
    return d->bytes + d->end;
}

/* protobuf-c lets a field numbered 0 in if its tag is padded, but writes it out in a form that it refuses.
 * Such a message could not be copied. */
static bool has_field_zero(const ProtobufCMessage *message)
{
    for (unsigned i = 0; i < message->n_unknown_fields; i++)
        if (message->unknown_fields[i].tag == 0)
            return true;
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *value = (const char *)message + field->offset;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        bool unchosen =
            field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(const uint32_t *)quantifier != field->id;
        if (field->type != PROTOBUF_C_TYPE_MESSAGE || unchosen)
            continue;
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        const ProtobufCMessage *const *inner = repeated ? *(const void *const *)value : value;
        for (size_t j = 0; j < (repeated ? *(const size_t *)quantifier : 1); j++)
            if (inner[j] && has_field_zero(inner[j]))
                return true;
    }
    return false;
}

void *dsp_message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size)
{
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, size, bytes);
    if (!message || !has_field_zero(message))
        return message;
    dsp_message_free(message);
    return NULL;
}

enum dsp_status dsp_decoder_next(struct dsp_decoder *d, size_t limit, Dsp__Frame **frame,
                                 struct dsp_error *err)
{
    *frame = NULL;
    uint32_t prefix;
    if (d->end - d->start < PREFIX_SIZE)
        return DSP_OK;
    memcpy(&prefix, d->bytes + d->start, PREFIX_SIZE);
    size_t size = le32toh(prefix);
    if (size > limit)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a frame of %zu bytes is over the limit of %zu", size, limit);
    if (d->end - d->start < PREFIX_SIZE + size)
        return DSP_OK;

    if (!(*frame = dsp_message_unpack(&dsp__frame__descriptor, d->bytes + d->start + PREFIX_SIZE, size)))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a frame of %zu bytes is malformed", size);
    d->start += PREFIX_SIZE + size;
    return DSP_OK;
}

void dsp_decoder_free(struct dsp_decoder *d)
{
    free(d->bytes);
    *d = (struct dsp_decoder){0};
}

void *dsp_message_copy(const void *message)
{
    const ProtobufCMessage *from = message;
    DSP_AUTOFREE uint8_t *bytes = dsp_alloc(1, protobuf_c_message_get_packed_size(from));
    void *copy =
        protobuf_c_message_unpack(from->descriptor, NULL, protobuf_c_message_pack(from, bytes), bytes);
    DSP_ASSERT(copy);
    return copy;
}

void dsp_message_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}
