/* An invitation as its guest gets it: one line with a key, and the address of the head.
 *
 *     dsparam-guest-SECRET@HOST:PORT
 *
 * SECRET is base64 of the invitation's number, its key, and a checksum of both and of the address. So a line
 * that was cut or mistyped is refused before it is sent anywhere. No error quotes it. */
#pragma once

#include "proto/key.h"

#define DSP_INVITATION_VARIABLE "DSPARAM_INVITATION"
#define DSP_INVITATION_LIMIT 512 /* Of its line, in bytes. */

struct dsp_invitation {
    struct dsp_key key;
    char address[DSP_INVITATION_LIMIT];
};

/* Release it with free(). */
char *dsp_invitation_format(const struct dsp_key *key, const char *address);

/* White space around it does not count. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_invitation_parse(const char *text, struct dsp_invitation *out, struct dsp_error *err);

/* Gives the text of a file that holds an invitation, and fails unless it does. Release it with free(). */
enum dsp_status dsp_invitation_read(const char *path, char **text, struct dsp_error *err);
