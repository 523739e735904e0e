/* How clients find a job: through its directory, or by an address and a copy of its key. */
#pragma once

#include <jansson.h>

#include "proto/address.h"
#include "proto/handshake.h"

/* What a job directory holds. */
#define DSP_ENDPOINT_FILE "endpoint"
#define DSP_KEY_FILE "job.key"
#define DSP_LOCK_FILE "head.lock"
#define DSP_CONTROL_FILE "control.sock"
#define DSP_STEPS_FILE "steps.jsonl"
#define DSP_SCORES_FILE "eval.jsonl"
#define DSP_CHANGES_FILE "changes.jsonl"
#define DSP_STATUS_FILE "status.json" /* The last status; there only once the job has ended. */
#define DSP_CHECKPOINTS_DIR "checkpoints"
#define DSP_MODEL_DIR "model"

/* The strings are borrowed. */
struct dsp_locator {
    const char *job_dir, *server, *key_file;
};

/* Fills in from the environment what is not given, and checks that the result names one job. */
enum dsp_status dsp_locator_complete(struct dsp_locator *l, struct dsp_error *err);

/* Reads the head's address and the key afresh. DSP_ERR_LOST means that waiting may help. */
enum dsp_status dsp_locator_read(const struct dsp_locator *l, union dsp_address *address, struct dsp_key *key,
                                 struct dsp_error *err);

/* The last status of a job that has ended, or NULL. The caller owns the reference. */
json_t *dsp_locator_last_status(const struct dsp_locator *l);

/* Whether a head has said in the job directory where it listens. It takes that back when it exits. */
bool dsp_locator_has_endpoint(const struct dsp_locator *l);

/* A job that has ended may be run again, so a client that was started together with a new head gives that
 * this long to take the last status away. */
#define DSP_RESTART_GRACE_S 1

/* For a worker or a shard that has been looking for the head for `waited_s`. Returns DSP_DONE if the job has
 * ended, DSP_ERR_TRAINING if it has failed and the caller `took_part`, DSP_ERR_LOST if its last run has ended
 * and another may come, and otherwise DSP_OK. */
enum dsp_status dsp_locator_check_end(const struct dsp_locator *l, double waited_s, bool took_part,
                                      struct dsp_error *err);

/* How they wait. */
#define DSP_CONNECT_TIMEOUT_S 300
#define DSP_FIRST_RETRY_S 0.01
#define DSP_LONGEST_RETRY_S 0.5

/* Whether a head that was missed or lost for this reason is worth another try. */
static inline bool dsp_is_transient(enum dsp_status code)
{
    return code == DSP_ERR_LOST || code == DSP_ERR_TIMEOUT;
}
