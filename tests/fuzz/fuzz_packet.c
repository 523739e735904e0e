/* The input is the header of a data-plane message. */
#include "proto/packet.h"
#include "tests/fuzz/fuzz.h"

void fuzz(struct fuzz_input in)
{
    struct dsp_packet packet;
    if (!dsp_packet_decode(&packet, in.bytes, in.size))
        return;
    bool is_float = packet.type == DSP_F32 || packet.type == DSP_BF16 || packet.type == DSP_F16;
    bool is_push = packet.kind == DSP_PACKET_PUSH;
    bool is_of_step = is_push || packet.kind == DSP_PACKET_PULL || packet.kind == DSP_PACKET_VALUES;
    DSP_ASSERT(is_float || (packet.type == DSP_BINNED && is_push) ||
               (dsp_dtype_is_quantized(packet.type) && is_of_step));
    DSP_ASSERT(packet.kind >= DSP_PACKET_INIT_PUSH && packet.kind <= DSP_PACKET_FETCH);
    uint8_t again[DSP_PACKET_SIZE];
    dsp_packet_encode(&packet, again);
    DSP_ASSERT(in.size == sizeof again && memcmp(in.bytes, again, sizeof again) == 0);
}
