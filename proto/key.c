#include "proto/key.h"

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
    key->invitation = 0;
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

struct dsp_key dsp_key_of_invitation(const struct dsp_key *job, uint64_t invitation)
{
    struct dsp_key key = *job;
    key.invitation = invitation;
    if (invitation)
        crypto_kdf_derive_from_key(key.bytes, sizeof key.bytes, invitation, "invitees", job->bytes);
    return key;
}

uint64_t dsp_secret_number(void)
{
    uint64_t number;
    need_sodium();
    randombytes_buf(&number, sizeof number);
    return number | 1;
}
