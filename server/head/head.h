/* The head: the daemon that runs a job. It turns what happens on its sockets, timers and disk into the
 * ledger's events, and the ledger's actions into messages to workers and shards. docs/architecture.md lists
 * its files in the order in which they call each other. */
#pragma once

#include "server/head/setup.h"

/* Runs the job to its end, and returns how that went. DSP_ERR_LOST means that a signal ended it, and that it
 * should be run again. */
enum dsp_status dsp_head_run(const struct dsp_head_setup *setup, struct dsp_error *err);
