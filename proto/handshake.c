#include "proto/handshake.h"

#include <ctype.h>
#include <sodium.h>

#include "common/file.h"

#define SHORTEST_SECRET 16

static void need_sodium(void)
{
    int status = sodium_init(); /* Idempotent and thread-safe. */
    DSP_ASSERT(status >= 0);
}

enum dsp_status dsp_key_read(const char *path, struct dsp_key *key, struct dsp_error *err)
{
    DSP_AUTOFREE char *text = NULL;
    size_t start = 0, end;
    need_sodium();
    DSP_TRY(dsp_file_read(path, 4096, &text, &end, err));
    while (end > 0 && isspace((unsigned char)text[end - 1]))
        end--;
    while (start < end && isspace((unsigned char)text[start]))
        start++;
    crypto_generichash(key->bytes, sizeof key->bytes, (uint8_t *)text + start, end - start, NULL, 0);
    sodium_memzero(text, end);
    if (end - start < SHORTEST_SECRET)
        return dsp_fail(err, DSP_ERR_KEY, "%s is too short for a job key: it has %zu bytes and needs %d",
                        path, end - start, SHORTEST_SECRET);
    return DSP_OK;
}

enum dsp_status dsp_key_create(const char *path, struct dsp_error *err)
{
    uint8_t secret[32];
    char line[2 * sizeof secret + 2] = "";
    need_sodium();
    randombytes_buf(secret, sizeof secret);
    sodium_bin2hex(line, sizeof line, secret, sizeof secret);
    line[2 * sizeof secret] = '\n';
    return dsp_file_write(path, 0600, line, err);
}

uint64_t dsp_secret_number(void)
{
    uint64_t number;
    need_sodium();
    randombytes_buf(&number, sizeof number);
    return number | 1;
}

static void make_proof(const struct dsp_handshake *h, bool of_client,
                       uint8_t mac[crypto_auth_hmacsha256_BYTES])
{
    const char *role = of_client ? "dsparam client" : "dsparam server";
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, h->key.bytes, sizeof h->key.bytes);
    crypto_auth_hmacsha256_update(&state, (const uint8_t *)role, strlen(role));
    crypto_auth_hmacsha256_update(&state, (const uint8_t *)h->nonces, sizeof h->nonces);
    crypto_auth_hmacsha256_final(&state, mac);
}

static void send_hello(struct dsp_handshake *h)
{
    Dsp__Hello hello = {DSP_MESSAGE(hello), .version = DSP_PROTOCOL_VERSION,
                        .nonce = {sizeof h->nonces[0], h->nonces[h->is_client]}};
    h->send(h, DSP_FRAME(HELLO, hello, &hello));
}

static void send_proof(struct dsp_handshake *h)
{
    uint8_t mac[crypto_auth_hmacsha256_BYTES];
    make_proof(h, h->is_client, mac);
    Dsp__Proof proof = {DSP_MESSAGE(proof), .mac = {sizeof mac, mac}};
    h->send(h, DSP_FRAME(PROOF, proof, &proof));
}

void dsp_handshake_start(struct dsp_handshake *h)
{
    need_sodium();
    h->state = DSP_AWAIT_HELLO;
    randombytes_buf(h->nonces[h->is_client], sizeof h->nonces[0]);
    if (h->is_client)
        send_hello(h);
}

static enum dsp_status take_hello(struct dsp_handshake *h, const Dsp__Hello *hello, struct dsp_error *err)
{
    uint32_t versions[2];
    versions[h->is_client] = DSP_PROTOCOL_VERSION;
    versions[!h->is_client] = hello->version;
    if (versions[0] != versions[1])
        return dsp_fail(err, DSP_ERR_MISMATCH,
                        "the daemon speaks protocol version %u and its client version %u", versions[0],
                        versions[1]);
    if (hello->nonce.len != sizeof h->nonces[0])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a nonce of %zu bytes, not %zu", hello->nonce.len,
                        sizeof h->nonces[0]);
    memcpy(h->nonces[!h->is_client], hello->nonce.data, hello->nonce.len);
    h->state = DSP_AWAIT_PROOF;
    if (h->is_client)
        send_proof(h);
    else
        send_hello(h);
    return DSP_OK;
}

static enum dsp_status take_proof(struct dsp_handshake *h, const Dsp__Proof *proof, struct dsp_error *err)
{
    uint8_t expected[crypto_auth_hmacsha256_BYTES];
    make_proof(h, !h->is_client, expected);
    if (proof->mac.len != sizeof expected || sodium_memcmp(proof->mac.data, expected, sizeof expected) != 0)
        return dsp_fail(err, DSP_ERR_KEY,
                        "wrong job key: it must be a copy of job.key in the head's job directory");
    h->state = DSP_AUTHENTICATED;
    if (!h->is_client)
        send_proof(h);
    return DSP_OK;
}

enum dsp_status dsp_handshake_receive(struct dsp_handshake *h, const Dsp__Frame *frame, struct dsp_error *err)
{
    if (h->state == DSP_AWAIT_HELLO && frame->body_case == DSP__FRAME__BODY_HELLO)
        return take_hello(h, frame->hello, err);
    if (h->state == DSP_AWAIT_PROOF && frame->body_case == DSP__FRAME__BODY_PROOF)
        return take_proof(h, frame->proof, err);
    return dsp_fail(err, DSP_ERR_PROTOCOL, "a frame that is no part of the handshake");
}
