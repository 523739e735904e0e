/* The secrets by which a job's processes know each other: the job's key, and those of its invitations. */
#pragma once

#include "common/error.h"

struct dsp_key {
    uint8_t bytes[32];
    uint64_t invitation; /* Its number, which is no secret. It is 0 for the job's own key. */
};

/* A key file contains any secret of 16 bytes or more. White space around it does not count. */
enum dsp_status dsp_key_read(const char *path, struct dsp_key *key, struct dsp_error *err);
enum dsp_status dsp_key_create(const char *path, struct dsp_error *err);

/* The key of that invitation, or with 0 the job's own. It is derived from the job's, so no file has to keep
 * it, and it gives away neither that key nor another invitation's. */
struct dsp_key dsp_key_of_invitation(const struct dsp_key *job, uint64_t invitation);

/* Unguessable, and never 0. */
uint64_t dsp_secret_number(void);
