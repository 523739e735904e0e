/* The simulator's one look inside the product: it sees the ledger's actions as the head takes them, and has
 * each commit checked at the moment when it is made. */
#pragma once

/* For a run that has finished without being stopped: checks that the head was right to end it. */
void sim_commits_check_end(void);
