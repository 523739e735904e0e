#include "tests/sim/user_state.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/locator.h"
#include "tests/sim/job.h"
#include "tests/sim/job_files.h"
#include "tests/sim/world/kernel.h"

enum dsp_status sim_user_state_set(const struct sim_user_state *k, struct dsp_worker *w,
                                   struct dsp_error *err)
{
    const struct dsp_state states[] = {
        {sizeof *states, SIM_BUFFER_NAME, &k->step, sizeof k->step, .type = "I64"},
        {sizeof *states, "shared", &k->step, sizeof k->step, .own = false},
        {sizeof *states, "own", &k->own, sizeof k->own, .own = true},
    };
    /* With the update on the workers, a buffer belongs in the training state. */
    for (size_t i = sim_job.update_on_workers; i < DSP_COUNT_OF(states); i++)
        DSP_TRY(dsp_worker_set_state(w, &states[i], err));
    int64_t large[DSP_POSITION_BLOB_BYTES / sizeof(int64_t)] = {k->step};
    struct dsp_state state = {sizeof state, "large", large, sizeof large, .own = false};
    return sim_job.has_large_blob ? dsp_worker_set_state(w, &state, err) : DSP_OK;
}

static void get(struct dsp_worker *w, const char *name, void *value, size_t size)
{
    size_t found_size;
    const void *found = dsp_worker_get_state(w, name, &found_size);
    SIM_CHECK(found && found_size == size, "the state '%s' is gone", name);
    memcpy(value, found, size);
}

void sim_user_state_load(struct sim_user_state *k, struct dsp_worker *w)
{
    int64_t shared;
    get(w, sim_job.update_on_workers ? "shared" : SIM_BUFFER_NAME, &k->step, sizeof k->step);
    get(w, "shared", &shared, sizeof shared);
    get(w, "own", &k->own, sizeof k->own);
    sim_trace("loads the state after step %" PRId64 ", with %u samples of its own", k->step, k->own.samples);

    /* A worker that has just taken over the main role has its predecessor's blobs, which may be newer. */
    struct dsp_standing standing = {.size = sizeof standing};
    bool is_main = dsp_worker_standing(w, &standing, &(struct dsp_error){0}) == DSP_OK && standing.main;
    SIM_CHECK(shared == k->step || (is_main && shared > k->step),
              "the shared blob is of step %" PRId64 ", and the buffer of step %" PRId64, shared, k->step);
}

void sim_user_state_check_final(struct dsp_worker *w, uint64_t last_step)
{
    struct sim_user_state k;
    sim_user_state_load(&k, w);
    int64_t shared;
    get(w, "shared", &shared, sizeof shared);
    SIM_CHECK(shared == k.step, "at the end, the shared blob is of step %" PRId64, shared);
    SIM_CHECK((uint64_t)k.step == last_step, "the state is of step %" PRId64 ", not %" PRIu64, k.step,
              last_step);
    if (sim_files_may_lack_steps())
        return;
    char *path = dsp_format("%s/" DSP_STEPS_FILE, sim_job.directory);
    FILE *file = fopen(path, "re");
    SIM_CHECK(file, "cannot open %s: %m", path);
    int64_t steps = 0, batches = 0;
    for (json_t *line; (uint64_t)steps < last_step && (line = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL));
         json_decref(line)) {
        steps++;
        batches += json_integer_value(json_object_get(json_object_get(line, "workers"), dsp_worker_name(w)));
    }
    fclose(file);
    free(path);
    SIM_CHECK((uint64_t)steps == last_step, DSP_STEPS_FILE " lacks step %" PRIu64, last_step);
    SIM_CHECK(k.own.batches == batches, "its own blob counts %u micro-batches, and the job %" PRId64 " of %s",
              k.own.batches, batches, dsp_worker_name(w));
}
