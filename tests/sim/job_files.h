/* Checks what the head writes in the job's directory. */
#pragma once

#include <jansson.h>

#include "common/base.h"

void sim_files_begin(void);

/* Takes the head's warning that a file lacks some steps. Only the kill of a head can explain that. */
void sim_files_excuse_gap(const char *warning);
bool sim_files_may_lack_steps(void);

/* Checks a step's record, or its line of steps.jsonl, against the step's last commit. */
void sim_files_check_record(const json_t *record, uint64_t step);

/* The set of samples that a record's metric shows. */
uint64_t sim_files_samples_of(const json_t *record);

/* For a run that has finished: checks the export and steps.jsonl. */
void sim_files_check_run(void);

/* For a job that has trained all that it has: checks eval.jsonl. */
void sim_files_check_scores(void);

/* Call it whenever the head has renamed a file or a directory to `path`, which may be a checkpoint. */
void sim_files_check_renamed(const char *path);

bool sim_files_have_checkpoint(void);

/* Each is 0 if there is none. */
uint64_t sim_files_newest_checkpoint(void);
uint64_t sim_files_last_logged_step(void);
