#include "proto/packet.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "headers and payloads travel in host byte order");

struct __attribute__((packed)) wire {
    uint64_t incarnation, step, credential, have_version;
    uint32_t attempt, chunk, serial;
    float scale;
    uint16_t shard;
    uint8_t kind, type;
};
_Static_assert(sizeof(struct wire) == DSP_PACKET_SIZE, "the header's size is part of the protocol");

void dsp_packet_encode(const struct dsp_packet *packet, uint8_t bytes[DSP_PACKET_SIZE])
{
    struct wire wire = {
        .incarnation = packet->stamp.incarnation,
        .step = packet->stamp.step,
        .credential = packet->stamp.credential,
        .have_version = packet->have_version,
        .attempt = packet->stamp.attempt,
        .chunk = packet->chunk,
        .serial = packet->serial,
        .scale = packet->scale,
        .shard = packet->shard,
        .kind = packet->kind,
        .type = packet->type,
    };
    memcpy(bytes, &wire, sizeof wire);
}

bool dsp_packet_decode(struct dsp_packet *packet, const uint8_t *bytes, size_t size)
{
    struct wire wire;
    if (size != sizeof wire)
        return false;
    memcpy(&wire, bytes, sizeof wire);
    bool is_of_step = wire.kind >= DSP_PACKET_PUSH && wire.kind <= DSP_PACKET_VALUES;
    if (wire.kind < DSP_PACKET_INIT_PUSH || wire.kind > DSP_PACKET_FETCH ||
        wire.type > (is_of_step ? DSP_Q4 : DSP_F16) ||
        (wire.type == DSP_BINNED && wire.kind != DSP_PACKET_PUSH))
        return false;
    *packet = (struct dsp_packet){
        .kind = wire.kind,
        .stamp = {wire.incarnation, wire.step, wire.attempt, wire.credential},
        .chunk = wire.chunk,
        .type = wire.type,
        .scale = wire.scale,
        .serial = wire.serial,
        .have_version = wire.have_version,
        .shard = wire.shard,
    };
    return true;
}
