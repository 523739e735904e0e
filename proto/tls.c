#include "proto/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#define CIPHER_SUITE "TLS_AES_128_GCM_SHA256"
#define CIPHER_SUITE_ID ((const unsigned char *)"\x13\x01")
#define JOB_IDENTITY "dsparam"
#define INVITATION_IDENTITY JOB_IDENTITY "-%016" PRIx64

#define RECORD_SIZE SSL3_RT_MAX_PLAIN_LENGTH
#define RECORD_OVERHEAD 32

struct dsp_tls {
    SSL *ssl;
    BIO *in, *out;
    struct dsp_key key; /* A server's is the job's, until its client has named one. */
    char identity[32];
    bool is_established;
};

/* The key. */

static void name_key(struct dsp_tls *t, uint64_t invitation)
{
    if (invitation)
        snprintf(t->identity, sizeof t->identity, INVITATION_IDENTITY, invitation);
    else
        snprintf(t->identity, sizeof t->identity, JOB_IDENTITY);
}

static SSL_SESSION *make_session(SSL *ssl, const struct dsp_key *key)
{
    SSL_SESSION *session = SSL_SESSION_new();
    bool made = session && SSL_SESSION_set1_master_key(session, key->bytes, sizeof key->bytes) &&
                SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, CIPHER_SUITE_ID)) &&
                SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
    DSP_ASSERT(made);
    return session;
}

static int offer_key(SSL *ssl, DSP_UNUSED const EVP_MD *hash, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    struct dsp_tls *t = SSL_get_app_data(ssl);
    name_key(t, t->key.invitation);
    *identity = (const unsigned char *)t->identity;
    *size = strlen(t->identity);
    *session = make_session(ssl, &t->key);
    return 1;
}

/* Only the first identity that is ours counts, so the key is derived once and is the one that TLS checks. */
static int find_key(SSL *ssl, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    struct dsp_tls *t = SSL_get_app_data(ssl);
    char given[sizeof t->identity] = "";
    memcpy(given, identity, DSP_MIN(size, sizeof given - 1));
    uint64_t invitation = strtoull(given + sizeof JOB_IDENTITY, NULL, 16);
    bool is_first = !t->identity[0];
    if (is_first) {
        name_key(t, invitation);
        t->key = dsp_key_of_invitation(&t->key, invitation);
    }
    bool is_ours = size == strlen(t->identity) && memcmp(identity, t->identity, size) == 0;
    *session = is_ours ? make_session(ssl, &t->key) : NULL;
    return 1;
}

/* Opening and closing. */

static SSL_CTX *context;

/* OpenSSL must not clean up at exit, when a worker's thread may still be sending heartbeats. The options are
 * set anew, since the system's config may have allowed a key without the ephemeral exchange. */
static void make_context(void)
{
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    context = SSL_CTX_new(TLS_method());
    bool made = context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_ciphersuites(context, CIPHER_SUITE) &&
                SSL_CTX_set1_groups_list(context, "X25519:P-256") && SSL_CTX_set_num_tickets(context, 0);
    DSP_ASSERT(made);
    SSL_CTX_clear_options(context, SSL_CTX_get_options(context));
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
}

struct dsp_tls *dsp_tls_open(bool is_client, const struct dsp_key *key)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_context);
    struct dsp_tls *t = DSP_NEW(struct dsp_tls);
    *t = (struct dsp_tls){SSL_new(context), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()), .key = *key};
    DSP_ASSERT(t->ssl && t->in && t->out);
    SSL_set_bio(t->ssl, t->in, t->out);
    SSL_set_app_data(t->ssl, t);
    SSL_set_verify(t->ssl, is_client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE,
                   NULL); /* It trusts no certificate. */
    (is_client ? SSL_set_connect_state : SSL_set_accept_state)(t->ssl);
    return t;
}

void dsp_tls_close(struct dsp_tls *t)
{
    if (!t)
        return;
    SSL_free(t->ssl);
    OPENSSL_clear_free(t, sizeof *t);
}

bool dsp_tls_is_established(const struct dsp_tls *t)
{
    return t->is_established;
}

uint64_t dsp_tls_invitation(const struct dsp_tls *t)
{
    return t->key.invitation;
}

/* Reading. */

void dsp_tls_feed(struct dsp_tls *t, const uint8_t *bytes, size_t size)
{
    int taken = BIO_write(t->in, bytes, (int)size);
    DSP_ASSERT(taken == (int)size);
}

/* The server finds the wrong key, and its client gets one of two alerts, by the version of OpenSSL. */
static bool is_wrong_key(int reason)
{
    return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
           reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER;
}

/* A record that does not pass its check says nothing of the peer, so another connection may well work. */
static enum dsp_status explain_failure(const struct dsp_tls *t, struct dsp_error *err)
{
    unsigned long fault = ERR_get_error();
    const char *text = fault ? ERR_reason_error_string(fault) : "the peer has closed it";
    ERR_clear_error();
    if (t->is_established)
        return dsp_fail(err, DSP_ERR_LOST, "the connection was damaged or tampered with on the way (TLS: %s)",
                        text ? text : "no reason");
    if (!is_wrong_key(ERR_GET_REASON(fault)))
        return dsp_fail(err, DSP_ERR_LOST,
                        "the handshake was damaged on the way, or is not dsparam's (TLS: %s)",
                        text ? text : "no reason");
    if (t->key.invitation)
        return dsp_fail(err, DSP_ERR_KEY, "wrong invitation: it is for another job, or has been altered");
    return dsp_fail(err, DSP_ERR_KEY,
                    "wrong job key: it must be a copy of job.key in the head's job directory");
}

static enum dsp_status shake_hands(struct dsp_tls *t, struct dsp_error *err)
{
    int result = SSL_do_handshake(t->ssl);
    if (result != 1 && SSL_get_error(t->ssl, result) != SSL_ERROR_WANT_READ)
        return explain_failure(t, err);
    if (result == 1 && !SSL_session_reused(t->ssl))
        return dsp_fail(err, DSP_ERR_KEY, "the peer speaks TLS, but has not used the job's key");
    t->is_established = result == 1;
    return DSP_OK;
}

enum dsp_status dsp_tls_read(struct dsp_tls *t, uint8_t *space, size_t room, size_t *count,
                             struct dsp_error *err)
{
    *count = 0;
    ERR_clear_error(); /* The caller's own use of OpenSSL may have left some. */
    if (!t->is_established)
        DSP_TRY(shake_hands(t, err));
    if (!t->is_established || SSL_read_ex(t->ssl, space, room, count) ||
        SSL_get_error(t->ssl, 0) == SSL_ERROR_WANT_READ)
        return DSP_OK;
    return explain_failure(t, err);
}

/* Writing. */

/* It takes a record at a time, so that OpenSSL's own buffer stays small whatever is sent. */
uint8_t *dsp_tls_seal(struct dsp_tls *t, const uint8_t *bytes, size_t size, size_t *sealed_size)
{
    size_t capacity = 0, done = 0, count = 0;
    uint8_t *sealed =
        dsp_reserve(NULL, &capacity, size + dsp_ceil_div(size, RECORD_SIZE) * RECORD_OVERHEAD, 1);
    *sealed_size = 0;
    do {
        size_t pending = BIO_ctrl_pending(t->out), got = 0;
        sealed = dsp_reserve(sealed, &capacity, *sealed_size + pending, 1);
        BIO_read_ex(t->out, sealed + *sealed_size, pending, &got);
        *sealed_size += got;
        done += count;
    } while (done < size && SSL_write_ex(t->ssl, bytes + done, DSP_MIN(size - done, RECORD_SIZE), &count));
    return sealed;
}
