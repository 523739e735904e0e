#include "tests/sim/job_files.h"

#include <glob.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/safetensors.h"
#include "proto/locator.h"
#include "server/checkpoint/directory.h"
#include "tests/sim/coverage.h"
#include "tests/sim/oracle.h"
#include "tests/sim/replica.h"
#include "tests/sim/user_state.h"
#include "tests/sim/world/kernel.h"

static void check_export(void)
{
    char *path = dsp_format("%s/" DSP_MODEL_DIR "/model.safetensors", sim_job.directory);
    struct dsp_safetensors file;
    struct dsp_error err;
    float parameters[SIM_MAX_PARAMETERS] = {0};
    SIM_CHECK(dsp_safetensors_open(&file, path, &err) == DSP_OK, "%s", err.text);
    for (const struct sim_tensor *t = sim_job.tensors; t < sim_job.tensors + sim_job.tensor_count; t++) {
        const struct dsp_stored_tensor *stored = dsp_safetensors_find(&file, t->name);
        SIM_CHECK(stored && stored->count == t->count &&
                      dsp_safetensors_read(&file, stored, 0, t->count, parameters + t->offset, &err) ==
                          DSP_OK,
                  "the export lacks tensor %s", t->name);
    }
    uint64_t step = sim_oracle_committed();
    sim_oracle_see_final(step, parameters);
    const struct dsp_stored_tensor *buffer = dsp_safetensors_find(&file, SIM_BUFFER_NAME);
    SIM_CHECK(file.tensor_count == sim_job.tensor_count + (buffer != NULL),
              "the export has more than the model");
    SIM_CHECK(!sim_job.keeps_state || sim_job.update_on_workers ||
                  (buffer && memcmp(buffer->bytes, &step, sizeof(int64_t)) == 0),
              "the export lacks the buffer of the last step");
    dsp_safetensors_close(&file);
    free(path);
}

/* The product writes null for what is not finite. */
static void expect_field(const json_t *line, const char *key, double want)
{
    const json_t *value = json_object_get(line, key);
    bool agrees = isfinite(want)
                      ? json_is_number(value) && fabs(json_number_value(value) - want) <= 1e-9 * want
                      : json_is_null(value);
    SIM_CHECK(agrees, "\"%s\" should be %.15g in %s", key, want, json_dumps(line, 0));
}

uint64_t sim_files_samples_of(const json_t *record)
{
    return (uint64_t)json_number_value(json_object_get(json_object_get(record, "metrics"), SIM_METRIC));
}

void sim_files_check_record(const json_t *record, uint64_t step)
{
    const struct sim_reference *want = sim_oracle_reference(step);
    expect_field(record, "step", (double)step);
    expect_field(record, "weight", want->weight);
    expect_field(record, "loss", want->loss);
    expect_field(record, "grad_norm", want->grad_norm);
    double boundary_s = json_number_value(json_object_get(record, "boundary_seconds"));
    SIM_CHECK(boundary_s >= 0 && boundary_s <= json_number_value(json_object_get(record, "seconds")),
              "the boundary is not a part of the step in %s", json_dumps(record, 0));
    SIM_CHECK(sim_files_samples_of(record) == want->samples, "the metric should be %" PRIu64 " in %s",
              want->samples, json_dumps(record, 0));
    SIM_CHECK(sim_job.update_on_workers
                  ? json_is_null(json_object_get(record, "lr"))
                  : sim_oracle_allows_rate(step, json_number_value(json_object_get(record, "lr"))),
              "\"lr\" should be %g in %s", want->rate, json_dumps(record, 0));
}

static void check_step(const struct sim_reference *want, const json_t *line)
{
    sim_files_check_record(line, want->step);
    /* A stream's line has no ids, nor has one that a survivor has brought. The metric has shown the set. */
    bool lacks_ids = sim_job.streamed || (sim_job.update_on_workers && !json_object_get(line, "sample_ids"));
    uint64_t set = lacks_ids ? want->samples : 0;
    size_t i;
    json_t *id;
    json_array_foreach(json_object_get(line, "sample_ids"), i, id)
        set += UINT64_C(1) << json_integer_value(id);
    SIM_CHECK(set == want->samples && json_is_true(json_object_get(line, "skipped")) == want->skipped,
              "the samples or the verdict are wrong in %s", json_dumps(line, 0));
}

static void check_score(const struct sim_reference *want, const json_t *line)
{
    struct sim_sum sum = {0};
    for (uint32_t sample = 0; sample < SIM_VALIDATION_SAMPLES; sample++)
        sim_job_compute(&sum, sim_oracle_parameters(want->step), want->step, sample);
    expect_field(line, "samples", SIM_VALIDATION_SAMPLES);
    expect_field(line, "weight", sum.weight);
    expect_field(line, "loss", sum.weight > 0 ? sum.loss / sum.weight : NAN);
}

/* The files of lines. */

static struct lines {
    const char *name;
    void (*check)(const struct sim_reference *want, const json_t *line);
    bool may_lack[SIM_MAX_STEPS + 1];
} steps, scores;

void sim_files_begin(void)
{
    steps = (struct lines){DSP_STEPS_FILE, .check = check_step};
    scores = (struct lines){DSP_SCORES_FILE, .check = check_score};
}

static uint64_t number_after(const char *text, const char *words)
{
    return strtoull(strstr(text, words) + strlen(words), NULL, 10);
}

void sim_files_excuse_gap(const char *warning)
{
    SIM_CHECK(sim_coverage.counts[SIM_KILL] + sim_coverage.counts[SIM_KILL_MACHINE] +
                      sim_coverage.counts[SIM_REPLACE_HEAD] + sim_coverage.counts[SIM_VANISH] +
                      sim_coverage.counts[SIM_KILL_ON_CHANGE] + sim_coverage.counts[SIM_STATE_LOST] >
                  0,
              "no head has been killed, and the job has never gone back");
    struct lines *file = strstr(warning, DSP_SCORES_FILE) ? &scores : &steps;
    for (uint64_t step = number_after(warning, "up to step "); step > number_after(warning, "after step ");
         step--)
        file->may_lack[step] = true;
}

bool sim_files_may_lack_steps(void)
{
    return memchr(steps.may_lack, true, sizeof steps.may_lack);
}

/* Checks a line for every so many steps up to `last_step`, and for that one. Returns whether there are more.
 */
static bool check_lines(const struct lines *lines, uint64_t every, uint64_t last_step)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", sim_job.directory, lines->name);
    FILE *file = fopen(path, "re");
    SIM_CHECK(file, "cannot open %s: %m", path);
    json_auto_t *line = NULL;
    for (uint64_t step = 1; step <= last_step; step++) {
        if (step % every != 0 && step != last_step)
            continue;
        line = line ? line : json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL);
        if (json_integer_value(json_object_get(line, "step")) != (json_int_t)step) {
            SIM_CHECK(lines->may_lack[step], "%s lacks step %" PRIu64, lines->name, step);
            continue;
        }
        lines->check(sim_oracle_reference(step), line);
        json_decref(line);
        line = NULL;
    }
    char extra;
    bool goes_on = line || fscanf(file, " %c", &extra) != EOF;
    fclose(file);
    return goes_on;
}

static void check_file(const struct lines *lines, uint64_t every)
{
    SIM_CHECK(!check_lines(lines, every, sim_oracle_committed()), "%s goes on after the last step",
              lines->name);
}

void sim_files_check_run(void)
{
    if (sim_oracle_committed() > 0)
        check_export();
    check_file(&steps, 1);
}

void sim_files_check_scores(void)
{
    if (sim_job.eval_every > 0)
        check_file(&scores, sim_job.eval_every);
}

/* Checkpoints. */

static void check_training_state(const char *checkpoint, uint64_t step)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_VECTORS_FILE, checkpoint);
    FILE *file = fopen(path, "re");
    SIM_CHECK(file, "cannot open %s: %m", path);
    uint8_t bytes[SIM_REPLICA_BYTES];
    struct sim_replica saved;
    sim_replica_decode(&saved, bytes, fread(bytes, 1, sizeof bytes, file));
    fclose(file);
    SIM_CHECK(saved.tag.step == step, "%s has the state of step %" PRIu64, path, saved.tag.step);
    sim_replica_show(&saved, true);
}

/* A job that resumes from a checkpoint never writes the lines before it again. */
void sim_files_check_renamed(const char *path)
{
    const char *name = strrchr(path, '/');
    if (strncmp(name, "/step-", 6) != 0)
        return;
    uint64_t step = strtoull(name + 6, NULL, 10);
    if (sim_job.update_on_workers)
        check_training_state(path, step);
    check_lines(&steps, 1, step);
}

/* Returns -1 if there is none. */
static int64_t find_newest_checkpoint(void)
{
    DSP_AUTOFREE char *pattern = dsp_format("%s/" DSP_CHECKPOINTS_DIR "/step-*", sim_job.directory);
    glob_t found = {0};
    int64_t newest = -1;
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        newest = DSP_MAX(newest, strtoll(strrchr(found.gl_pathv[i], '-') + 1, NULL, 10));
    globfree(&found);
    return newest;
}

bool sim_files_have_checkpoint(void)
{
    return find_newest_checkpoint() >= 0;
}

uint64_t sim_files_newest_checkpoint(void)
{
    int64_t newest = find_newest_checkpoint();
    return newest < 0 ? 0 : (uint64_t)newest;
}

uint64_t sim_files_last_logged_step(void)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_STEPS_FILE, sim_job.directory);
    FILE *file = fopen(path, "re");
    uint64_t step = 0;
    for (json_t *line; file && (line = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL)); json_decref(line))
        step = fgetc(file) == '\n' ? (uint64_t)json_integer_value(json_object_get(line, "step")) : step;
    if (file)
        fclose(file);
    return step;
}
