/* Fingerprints of data, by which workers know that they have the same data. */
#pragma once

#include <sodium.h>

#include "common/base.h"

static inline void dsp_digest_start(crypto_generichash_state *d)
{
    int started = sodium_init(); /* Picks the fast implementation. */
    DSP_ASSERT(started >= 0);
    crypto_generichash_init(d, NULL, 0, crypto_generichash_BYTES_MIN);
}

static inline void dsp_digest_add(crypto_generichash_state *d, const void *bytes, size_t size)
{
    crypto_generichash_update(d, bytes, size);
}

static inline uint64_t dsp_digest_end(crypto_generichash_state *d)
{
    unsigned char hash[crypto_generichash_BYTES_MIN];
    uint64_t fingerprint;
    crypto_generichash_final(d, hash, sizeof hash);
    memcpy(&fingerprint, hash, sizeof fingerprint);
    return fingerprint;
}
