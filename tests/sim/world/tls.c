/* proto/tls.h, with its three flights and its check of the key, but no encryption: real handshakes would take
 * more time than all the rest of a run. Each flight is a record's first byte and the sender's key. */
#include "proto/tls.h"

#define FLIGHT_SIZE (1 + sizeof(struct dsp_key))
#define HANDSHAKE_RECORD 22

struct dsp_tls {
    struct dsp_key key;
    unsigned flights_due; /* From the peer. */
    bool owes_flight;
    uint8_t *in;
    size_t in_size, in_capacity;
    bool is_client;
};

struct dsp_tls *dsp_tls_open(bool is_client, const struct dsp_key *key)
{
    struct dsp_tls t = {*key, is_client ? 1 : 2, .owes_flight = is_client, .is_client = is_client};
    return dsp_duplicate(&t, sizeof t);
}

void dsp_tls_close(struct dsp_tls *t)
{
    if (t)
        free(t->in);
    free(t);
}

bool dsp_tls_is_established(const struct dsp_tls *t)
{
    return t->flights_due == 0;
}

uint64_t dsp_tls_invitation(DSP_UNUSED const struct dsp_tls *t)
{
    return 0;
}

void dsp_tls_feed(struct dsp_tls *t, const uint8_t *bytes, size_t size)
{
    t->in = dsp_reserve(t->in, &t->in_capacity, t->in_size + size, 1);
    memcpy(t->in + t->in_size, bytes, size);
    t->in_size += size;
}

static void take(struct dsp_tls *t, uint8_t *to, size_t size)
{
    memcpy(to, t->in, size);
    memmove(t->in, t->in + size, t->in_size -= size);
}

enum dsp_status dsp_tls_read(struct dsp_tls *t, uint8_t *space, size_t room, size_t *count,
                             struct dsp_error *err)
{
    *count = 0;
    if (t->flights_due > 0 && t->in_size >= FLIGHT_SIZE) {
        uint8_t flight[FLIGHT_SIZE];
        take(t, flight, sizeof flight);
        t->owes_flight = --t->flights_due > 0 || t->is_client;
        if (memcmp(flight + 1, &t->key, sizeof t->key) != 0)
            return dsp_fail(err, DSP_ERR_KEY, "wrong job key");
    }
    if (t->flights_due == 0 && (*count = DSP_MIN(room, t->in_size)) > 0)
        take(t, space, *count);
    return DSP_OK;
}

uint8_t *dsp_tls_seal(struct dsp_tls *t, const uint8_t *bytes, size_t size, size_t *sealed_size)
{
    size_t flight_size = t->owes_flight ? FLIGHT_SIZE : 0;
    uint8_t *sealed = dsp_alloc(FLIGHT_SIZE + size, 1);
    sealed[0] = HANDSHAKE_RECORD;
    memcpy(sealed + 1, &t->key, sizeof t->key);
    if (size > 0)
        memcpy(sealed + flight_size, bytes, size);
    *sealed_size = flight_size + size;
    t->owes_flight = false;
    return sealed;
}
