/* The simulator's one look inside the product: it sees the ledger's actions as the head takes them, and has
 * each commit checked at the moment when it is made. */
#pragma once

#include <stdbool.h>

/* For a run that has finished without being stopped: checks that the head was right to end it. */
void sim_commits_check_end(void);

/* Whether the last ledger has been ending; and whether that was for a failure or for a worker's stop. */
bool sim_commits_have_ended(void);
bool sim_commits_were_cut_short(void);
