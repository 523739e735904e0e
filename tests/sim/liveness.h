/* Checks that a step is committed within a bounded time whenever the daemons and a healthy worker are there.
 */
#pragma once

#include <stdbool.h>

void sim_liveness_begin(void);

/* Starts the bound afresh at `until_s`. Call it for a commit, and for whatever may rightly stop all commits:
 * a fault that may hit a daemon or the last healthy worker, or a wait that a program or an operator has
 * chosen. */
void sim_liveness_excuse(double until_s);

/* Says whether the ledger is waiting for its quorum, which is the operator's choice. */
void sim_liveness_note_quorum(bool awaited);

/* Call it after every event. */
void sim_liveness_check(void);
