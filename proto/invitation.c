#include "proto/invitation.h"

#include <sodium.h>

#include "common/file.h"

#define PREFIX "dsparam-guest-"
#define BASE64 sodium_base64_VARIANT_URLSAFE_NO_PADDING
#define SPACE " \t\r\n"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Its size is a multiple of three, so every character of its base64 counts. */
struct __attribute__((packed)) secret {
    uint64_t number;
    uint8_t key[32], checksum[5];
};

static struct secret make_secret(const struct dsp_key *key, const char *address)
{
    struct secret s = {.number = key->invitation};
    uint8_t hash[crypto_generichash_BYTES];
    memcpy(s.key, key->bytes, sizeof s.key);
    crypto_generichash(hash, sizeof hash, (const uint8_t *)address, strlen(address), (const uint8_t *)&s,
                       offsetof(struct secret, checksum));
    memcpy(s.checksum, hash, sizeof s.checksum);
    return s;
}

char *dsp_invitation_format(const struct dsp_key *key, const char *address)
{
    struct secret s = make_secret(key, address);
    char text[sodium_base64_ENCODED_LEN(sizeof s, BASE64)];
    return dsp_format(PREFIX "%s@%s", sodium_bin2base64(text, sizeof text, (uint8_t *)&s, sizeof s, BASE64),
                      address);
}

static bool decode(const char *text, size_t size, struct dsp_invitation *out)
{
    const char *at = memchr(text, '@', size);
    struct secret s;
    size_t decoded;
    if (!at ||
        sodium_base642bin((uint8_t *)&s, sizeof s, text, (size_t)(at - text), NULL, &decoded, NULL, BASE64) !=
            0 ||
        decoded != sizeof s)
        return false;
    out->key.invitation = s.number;
    memcpy(out->key.bytes, s.key, sizeof s.key);
    snprintf(out->address, sizeof out->address, "%.*s", (int)(text + size - at - 1), at + 1);
    struct secret whole = make_secret(&out->key, out->address);
    return s.number != 0 && memcmp(&s, &whole, sizeof s) == 0;
}

enum dsp_status dsp_invitation_parse(const char *text, struct dsp_invitation *out, struct dsp_error *err)
{
    text += strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? strlen(BYTE_ORDER_MARK) : 0;
    text += strspn(text, SPACE);
    size_t size = strcspn(text, SPACE);
    if (strncmp(text, PREFIX, strlen(PREFIX)) != 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "that is no invitation: one is the line of plain text that dsctl invite prints, and "
                        "begins with " PREFIX);
    if (size > DSP_INVITATION_LIMIT || !decode(text + strlen(PREFIX), size - strlen(PREFIX), out))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "the invitation has been cut short or altered; copy the whole line again, and for "
                        "another address give dsctl invite --address");
    if (text[size + strspn(text + size, SPACE)])
        return dsp_fail(err, DSP_ERR_INPUT, "there is more text after the invitation; keep only its line");
    return DSP_OK;
}

enum dsp_status dsp_invitation_read(const char *path, char **text, struct dsp_error *err)
{
    if (strstr(path, PREFIX) && strchr(path, '@'))
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "that is the invitation itself, which other users can see in a command line; put it in a "
            "file, or in " DSP_INVITATION_VARIABLE);
    DSP_TRY(dsp_file_read(path, 16 * (size_t)DSP_INVITATION_LIMIT, text, NULL, err));
    if (dsp_invitation_parse(*text, &(struct dsp_invitation){0}, err) == DSP_OK)
        return DSP_OK;
    free(*text);
    *text = NULL;
    return dsp_wrap(err, "%s", path);
}
