/* The requests that the operator and the workers send to the head: their text, what each one's reply must
 * say, and what it obliges or allows the job to do afterwards. */
#pragma once

#include "common/base.h"

#define SIM_REQUEST_SIZE 400

enum sim_command {
    SIM_STATUS,
    SIM_CHECKPOINT,
    SIM_SET,
    SIM_STOP,
    SIM_DRAIN,
    SIM_PAUSE,
    SIM_RESUME,
    SIM_WAIT,
    SIM_UNKNOWN,
};

struct sim_request {
    enum sim_command command;
    bool by_worker;
    unsigned rate;    /* To set. */
    unsigned worker;  /* To drain: its number, */
    const char *name; /* and its name in the job. */
    uint64_t step;    /* The sender knows that this one is committed. */
    bool too_late;    /* It is behind a request that waits for the job's end. */

    /* sim_request_send() sets these. */
    unsigned serial;
    double sent_s;
};

void sim_requests_begin(void);

/* `resumes` is false if there is no checkpoint, so that the head begins a new job. */
void sim_requests_on_head_started(bool resumes);

/* Writes the request's text, without a newline. A pause, a resume, a stop or an operator's set must not be
 * under way on two of the operator's connections at once, or their order would be unknown. */
void sim_request_send(struct sim_request *r, char text[SIM_REQUEST_SIZE]);

/* Checks that `text` is the reply to this request. Returns false if it is a refusal, and otherwise updates
 * `step`. */
bool sim_request_on_reply(struct sim_request *r, const char *text);

bool sim_job_must_be_paused(uint64_t step); /* So that it cannot commit that one. */
/* A head that has been replaced goes on for a moment, and hears of no pause that its successor has taken. */
void sim_requests_on_commit_by_old_head(uint64_t step);
bool sim_job_may_be_paused(void);
bool sim_head_may_be_stopped(void);
bool sim_head_may_be_stopped_by_worker(void);
bool sim_worker_may_be_drained(unsigned worker, double since_s);
