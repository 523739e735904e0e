/* How clients find a job: through its directory, by an address and a copy of its key, or as guests by an
 * invitation.
 *
 * Each look in a job directory first revalidates it, since it may be on NFS. */
#pragma once

#include <jansson.h>

#include "proto/address.h"
#include "proto/invitation.h"

/* The files of a job directory. */
#define DSP_ENDPOINT_FILE "endpoint"
#define DSP_KEY_FILE "job.key"
#define DSP_INVITATIONS_FILE "invitations.json"
#define DSP_LOCK_FILE "head.lock"
#define DSP_IN_SYNC_FILE "in-sync.json" /* With replicas: the copies that have every step. */
#define DSP_CONTROL_FILE "control.sock"
#define DSP_RUN_FILE "run" /* The name that dsrun --run gave to the latest run. */
#define DSP_STEPS_FILE "steps.jsonl"
#define DSP_SCORES_FILE "eval.jsonl"
#define DSP_CHANGES_FILE "changes.jsonl"
#define DSP_STATUS_FILE "status.json" /* The last status; there only once the job has ended. */
#define DSP_CHECKPOINTS_DIR "checkpoints"
#define DSP_MODEL_DIR "model"
#define DSP_TENSORBOARD_DIR "tensorboard"
#define DSP_STORE_DIR "worker-store"           /* Python workers write it. It lasts as long as the job. */
#define DSP_RUN_STORE_DIR DSP_STORE_DIR "/run" /* This part lasts only as long as a head. */

/* The strings are borrowed. */
struct dsp_locator {
    const char *job_dir, *server, *key_file, *invitation;
};

/* Whether neither it nor the environment names any job. */
bool dsp_locator_is_empty(const struct dsp_locator *l);

/* Fills in from the environment what is not given, and checks that the result names one job. */
enum dsp_status dsp_locator_complete(struct dsp_locator *l, struct dsp_error *err);

/* The number of the invitation of a locator that is complete, or 0 if it has none. */
uint64_t dsp_locator_invitation(const struct dsp_locator *l);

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

#define DSP_TAKE_OVER_S 15 /* Beyond worker_timeout_s: by then dsrun has replaced a head that is cut off. */
#define DSP_CONNECT_TIMEOUT_S 300
#define DSP_LONGEST_RETRY_S 0.5

/* Whether a head that was missed or lost for this reason is worth another try. */
static inline bool dsp_is_transient(enum dsp_status code)
{
    return code == DSP_ERR_LOST || code == DSP_ERR_TIMEOUT;
}

/* One search for a head, by a worker or a shard server: tries with growing pauses between them, until a
 * deadline. */
struct dsp_search {
    const struct dsp_locator *locator;
    double timeout_s;
    bool took_part; /* The searcher has been in this job. */
    double start_s;
    double pause_s; /* Before the next try. */
    struct dsp_error last_miss;
};

/* Finds where to make the next try. It returns DSP_DONE if the job directory says that the job has ended, and
 * DSP_ERR_TRAINING if it says that a job which the searcher took part in has failed. */
enum dsp_status dsp_search_locate(const struct dsp_search *s, union dsp_address *address, struct dsp_key *key,
                                  struct dsp_error *err);

/* Takes the reason why a try failed, and returns whether to try again after `pause_s`. If so, `why` becomes a
 * line to log, which is empty if there is no news. If not, it becomes the reason for giving up. */
bool dsp_search_retry(struct dsp_search *s, struct dsp_error *why);
