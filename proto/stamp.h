/* Every message says which moment of which job it belongs to, so that a late one can do no harm. */
#pragma once

#include <stdint.h>

#include "common/bounds.h"

/* In credentials, relays are numbered after the workers, by their daemons. A replica comes last. */
#define DSP_REPLICA_NUMBER (DSP_MAX_WORKERS + DSP_MAX_DAEMONS)

struct dsp_stamp {
    uint64_t incarnation; /* Random, and new each time the shards are given a model. */
    uint64_t step;        /* From 1. As a version of the parameters: how many steps they have been through. */
    uint32_t attempt;     /* At gathering that step's gradient, from 0. */
    uint64_t credential;  /* New each time a worker joins. Only it and the daemons know it. */
};

/* A credential is a secret whose low bits are the worker's number, so that finding its owner takes no search.
 */
static inline uint64_t dsp_credential_make(uint64_t secret, uint16_t worker)
{
    return secret << 16 | worker;
}

static inline uint16_t dsp_credential_worker(uint64_t credential)
{
    return (uint16_t)credential;
}
