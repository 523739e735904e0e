/* What goes wrong in a run. A seed picks some kinds of fault, and how many there will be; after the last, the
 * job is left in peace. They are timed by moments rather than seconds, so they fall where things are
 * happening. */
#pragma once

#include <stdbool.h>

void sim_faults_begin(bool none);
