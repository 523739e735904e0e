/* TLS 1.3 under a key that both ends have, with no certificates. No I/O here.
 *
 * Each connection also has an ephemeral key exchange, so a key that leaks later opens no recording. A client
 * names its key as the PSK's identity, and a server takes the job's key or any invitation's that derives from
 * it. Whether that invitation still holds is for the server's owner to check. */
#pragma once

#include "proto/key.h"

struct dsp_tls;

struct dsp_tls *dsp_tls_open(bool is_client, const struct dsp_key *key);
void dsp_tls_close(struct dsp_tls *t); /* Takes NULL. */

/* Whether a peer whose first byte is this one speaks TLS. */
static inline bool dsp_tls_may_begin_with(uint8_t byte)
{
    enum { ALERT = 21, HANDSHAKE = 22 };
    return byte == ALERT || byte == HANDSHAKE;
}

/* Takes bytes from the peer. Read all that they hold before feeding more. */
void dsp_tls_feed(struct dsp_tls *t, const uint8_t *bytes, size_t size);

/* Goes on with the handshake, and then decrypts up to `room` bytes. `*count` is 0 if it needs more from the
 * peer. It fails with DSP_ERR_KEY if the two ends have different keys, and after any failure it can only be
 * asked for its last words and closed. */
enum dsp_status dsp_tls_read(struct dsp_tls *t, uint8_t *space, size_t room, size_t *count,
                             struct dsp_error *err);

/* Whether the peer has proved that it has the key, and then which invitation's that is. */
bool dsp_tls_is_established(const struct dsp_tls *t);
uint64_t dsp_tls_invitation(const struct dsp_tls *t);

/* Returns what is to be sent to the peer: all that TLS itself has to say after a read, and then these bytes,
 * encrypted. There may be none, and must be until it is established. Release the result with free(). */
uint8_t *dsp_tls_seal(struct dsp_tls *t, const uint8_t *bytes, size_t size, size_t *sealed_size);
