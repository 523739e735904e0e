#include "tests/sim/replica.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/random.h"
#include "proto/layout.h"
#include "tests/sim/oracle.h"
#include "tests/sim/world/kernel.h"

#define HEADER_BYTES_PER_TENSOR 64
#define ROUNDING 1e-4 /* Of the momentum, over a whole job. */

void sim_replica_begin(struct sim_replica *r)
{
    *r = (struct sim_replica){0};
    memcpy(r->parameters, sim_job.initial, sizeof r->parameters);
}

void sim_replica_apply(struct sim_replica *r, const float *gradient, const bool *used)
{
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        const struct sim_tensor *tensor = &sim_job.tensors[t];
        for (size_t i = tensor->offset; used[t] && i < tensor->offset + tensor->count; i++) {
            r->momentum[i] =
                (float)(SIM_MOMENTUM * r->momentum[i] + gradient[i] + SIM_DECAY * r->parameters[i]);
            r->parameters[i] -= (float)SIM_RATE * r->momentum[i];
        }
    }
}

uint64_t sim_replica_digest(const struct sim_replica *r)
{
    return dsp_random_fork(dsp_random_fork(r->tag.step, r->tag.version), r->tag.drift);
}

void sim_replica_show(const struct sim_replica *r, bool current)
{
    const struct sim_reference *want =
        sim_oracle_see_version(r->tag.step, r->tag.version, r->parameters, current);
    for (size_t i = 0; i < sim_job.parameter_count; i++)
        SIM_CHECK(fabs(r->momentum[i] - want->moment1[i]) <= ROUNDING,
                  "after step %" PRIu64 ", the momentum of parameter %zu is %.9g, not %.9g", r->tag.step, i,
                  r->momentum[i], want->moment1[i]);
}

/* The file has the model's tensors, and one more with the tag, the momentum and some filling. */

static size_t data_offset(void)
{
    return sizeof(uint64_t) + HEADER_BYTES_PER_TENSOR * (sim_job.tensor_count + 1);
}

static size_t vector_size(void)
{
    return sim_job.parameter_count * sizeof(float);
}

size_t sim_replica_least_size(void)
{
    return data_offset() + 2 * vector_size() + sizeof(struct sim_replica_tag);
}

static size_t size_after(uint64_t step)
{
    uint64_t chance = dsp_random_fork(sim_job.order_seed, step);
    size_t size = sim_replica_least_size() + chance / 4 % (2 * DSP_PIECE_SIZE);
    return chance % 4 == 0 ? dsp_round_up(size, DSP_PIECE_SIZE) : size;
}

static size_t describe(char *text, const char *name, const char *type, size_t count, size_t from, size_t to)
{
    return (size_t)snprintf(text, HEADER_BYTES_PER_TENSOR,
                            "\"%s\":{\"dtype\":\"%s\",\"shape\":[%zu],\"data_offsets\":[%zu,%zu]},", name,
                            type, count, from, to);
}

size_t sim_replica_encode(const struct sim_replica *r, uint8_t bytes[SIM_REPLICA_BYTES])
{
    size_t size = size_after(r->tag.step), data_size = size - data_offset();
    uint64_t header_size = data_offset() - sizeof header_size;
    DSP_ASSERT(size <= SIM_REPLICA_BYTES);
    memset(bytes, ' ', size);
    memcpy(bytes, &header_size, sizeof header_size);
    char *text = (char *)bytes + sizeof header_size;
    *text++ = '{';
    for (const struct sim_tensor *t = sim_job.tensors; t < sim_job.tensors + sim_job.tensor_count; t++)
        text += describe(text, t->name, "F32", t->count, t->offset * sizeof(float),
                         (t->offset + t->count) * sizeof(float));
    text += describe(text, "@", "U8", data_size - vector_size(), vector_size(), data_size);
    text[-1] = '}';
    text[0] = ' ';

    uint8_t *at = mempcpy(bytes + data_offset(), r->parameters, vector_size());
    at = mempcpy(at, &r->tag, sizeof r->tag);
    memcpy(at, r->momentum, vector_size());
    return size;
}

size_t sim_replica_size_of(const uint8_t *bytes)
{
    struct sim_replica_tag tag;
    memcpy(&tag, bytes + data_offset() + vector_size(), sizeof tag);
    return size_after(tag.step);
}

void sim_replica_decode(struct sim_replica *r, const uint8_t *bytes, size_t size)
{
    SIM_CHECK(size >= sim_replica_least_size(), "a training state has only %zu bytes", size);
    const uint8_t *data = bytes + data_offset();
    *r = (struct sim_replica){0};
    memcpy(r->parameters, data, vector_size());
    memcpy(&r->tag, data + vector_size(), sizeof r->tag);
    memcpy(r->momentum, data + vector_size() + sizeof r->tag, vector_size());
    uint8_t again[SIM_REPLICA_BYTES];
    SIM_CHECK(sim_replica_encode(r, again) == size && memcmp(bytes, again, size) == 0,
              "a training state of %zu bytes is none that a worker has saved", size);
}
