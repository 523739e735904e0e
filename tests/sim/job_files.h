/* Checks what the head writes in the job's directory. */
#pragma once

#include <jansson.h>

#include "common/base.h"

/* Checks a step's record, or its line of steps.jsonl, against the step's last commit. */
void sim_files_check_record(const json_t *record, uint64_t step);

/* For a run that has finished: checks the export and steps.jsonl. */
void sim_files_check_run(void);

/* For a job that has trained all that it has: checks eval.jsonl. */
void sim_files_check_scores(void);

bool sim_files_have_checkpoint(void);
