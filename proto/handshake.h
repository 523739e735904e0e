/* Both sides prove that they have the job key, and neither sends it. No I/O here.
 *
 *     client: Hello(version, nonce)   server: Hello(version, nonce)   client: Proof   server: Proof
 *
 * A proof is an HMAC of the prover's role and both nonces, so it cannot be replayed or reflected. The client
 * proves first, so that a stranger who connects gets nothing against which to try guesses at the key. */
#pragma once

#include "proto/frame.h"

struct dsp_key {
    uint8_t bytes[32];
};

/* A key file contains any secret of 16 bytes or more. White space around it does not count. */
enum dsp_status dsp_key_read(const char *path, struct dsp_key *key, struct dsp_error *err);
enum dsp_status dsp_key_create(const char *path, struct dsp_error *err);

/* Unguessable, and never 0. */
uint64_t dsp_secret_number(void);

struct dsp_handshake {
    enum { DSP_AWAIT_HELLO, DSP_AWAIT_PROOF, DSP_AUTHENTICATED } state;
    bool is_client;
    struct dsp_key key;
    uint8_t nonces[2][32]; /* The server's, then the client's. */
    void (*send)(struct dsp_handshake *h, const Dsp__Frame *frame);
};

/* Set `is_client`, `key` and `send`, then call this once the stream is connected. */
void dsp_handshake_start(struct dsp_handshake *h);

/* Takes the peer's next frame, until `state` is DSP_AUTHENTICATED or this fails. */
enum dsp_status dsp_handshake_receive(struct dsp_handshake *h, const Dsp__Frame *frame,
                                      struct dsp_error *err);
