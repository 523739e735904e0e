/* Terms keep a head that has been replaced out of the job directory. Only a job with replicas has them.
 *
 * Each head has the next number, and a directory term-N that only one head can make. It reaches every file by
 * a path through that directory, as in JOB/term-7/../steps.jsonl. Its successor removes the directory, so
 * whatever it then tries to make, rename or remove is refused by the file system. No check comes before the
 * write, so it does not matter where the old head was frozen.
 *
 * A head that has its lock may be replaced only while it keeps a file in its term's directory. It removes
 * that file before it commits a step that no other daemon would have, and a successor removes it first of
 * all. So only one of the two goes on. Every call does disk I/O. */
#pragma once

#include "common/error.h"

/* 0 if the job has had none. */
uint64_t dsp_term_latest(const char *job_dir);

/* Ends the term of a head that may be running, if it can be replaced. */
enum dsp_status dsp_term_end(const char *job_dir, uint64_t term, struct dsp_error *err);

/* Fails if another head has begun that term or a later one. The new head can be replaced. */
enum dsp_status dsp_term_begin(const char *job_dir, uint64_t term, struct dsp_error *err);

/* The path through the term's directory. Release it with free(). */
char *dsp_term_root(const char *job_dir, uint64_t term);

/* These two take turns. The second is DSP_ERR_LOST if a successor has come first. */
enum dsp_status dsp_term_allow_successor(const char *job_dir, uint64_t term, struct dsp_error *err);
enum dsp_status dsp_term_forbid_successor(const char *job_dir, uint64_t term, struct dsp_error *err);

/* A head that is at work gives a sign of life every second. The second call returns a number that changes
 * with each. Whoever would replace a head goes by that, since it may be its own network that has failed. */
void dsp_term_show_life(const char *job_dir, uint64_t term);
uint64_t dsp_term_last_sign(const char *job_dir, uint64_t term);
