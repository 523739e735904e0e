/* The operator, who writes requests to the head's control socket. Several go in one write, and each must get
 * one reply, in order. The operator also resumes a job that it may have paused. */
#pragma once

#include "tests/sim/requests.h"

struct sim_script {
    enum sim_command command; /* It is sent among a few random others. */
    unsigned worker;          /* To drain. */
    double resume_s;          /* When to resume, if any of them pauses the job. */
    bool kills;               /* The head is killed as it acknowledges a change. */
};

void sim_operator_begin(void);

/* Each does nothing if no head is listening. */
void sim_operator_run(struct sim_script script);
void sim_operator_ask_status(void);
