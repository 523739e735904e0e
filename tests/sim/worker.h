/* A simulated program's handle on libdsparam. Its calls check the promises of dsparam.h that hold whatever
 * the program is doing, and keep its session up to date for the checks of each commit. */
#pragma once

#include "dsparam.h"
#include "tests/sim/job.h"
#include "tests/sim/replica.h"
#include "tests/sim/requests.h"
#include "tests/sim/sessions.h"

struct sim_worker {
    struct dsp_worker *handle;
    unsigned number;
    bool watches, follows;
    uint64_t epoch_limit;
    struct sim_session *session;          /* NULL until it has joined. */
    bool in_batch;                        /* It owes a report. */
    float parameters[SIM_MAX_PARAMETERS]; /* As the last call that may change them left them. */
    struct sim_replica replica;           /* In their place, with the update on the workers. */

    bool knows_layout;
    uint64_t layout;
    float *gradients[SIM_MAX_TENSORS]; /* It looks them up only when a batch has a new layout. */
};

/* After a call that may have joined the job, or joined it again. */
void sim_worker_note_session(struct sim_worker *w);

bool sim_worker_is_main(const struct sim_worker *w);

/* Also notes whether it is the main worker. */
struct dsp_standing sim_worker_standing(struct sim_worker *w);

/* After a call that may change the parameters; and before the next such call, which finds them unchanged. */
void sim_worker_read_parameters(struct sim_worker *w);
void sim_worker_check_parameters(const struct sim_worker *w);

const float *sim_worker_parameters(const struct sim_worker *w);

/* For a batch that may use the gradient buffers; and one of those, which must exist. */
void sim_worker_note_layout(struct sim_worker *w, const struct dsp_batch *batch);
float *sim_worker_gradient(const struct sim_worker *w, size_t tensor);

/* Shows the oracle that they are those after `step`. */
void sim_worker_show_parameters(const struct sim_worker *w, uint64_t step);

void sim_worker_enter_epoch(struct sim_worker *w, uint64_t epoch);

/* Holds the job for a while. For this and a request, it is no failure if the head is lost. */
enum dsp_status sim_worker_hold(struct sim_worker *w, struct dsp_error *err);

enum dsp_status sim_worker_request(struct sim_worker *w, struct sim_request r, struct dsp_error *err);
