/* The files that end a job: its last checkpoint, the export and the last status. job.c goes through them in
 * that order, and again for as long as the disk fails one of them. Each pass does only what is missing. */
#pragma once

#include "server/head/job.h"

/* Whether the job has learnt something that no checkpoint has. */
bool dsp_ending_is_unsaved(const struct dsp_head_job *j);

/* Asks the checkpointer for the last step, if there is anything to save. */
void dsp_ending_save(struct dsp_head_job *j);

/* Call it once that try is over. If an export is due, it begins one and returns true. */
bool dsp_ending_export(struct dsp_head_job *j);
void dsp_ending_on_exported(struct dsp_head_job *j, const struct dsp_error *error);

/* Why the last status cannot be written yet, if another try might put that right; or NULL. */
const struct dsp_error *dsp_ending_find_unwritten(const struct dsp_head_job *j);

/* Lets whatever is still missing decide the outcome, and writes the last status. It ends in
 * DSP_HEAD_STATUS_WRITTEN. */
void dsp_ending_write_status(struct dsp_head_job *j);
