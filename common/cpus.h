/* How many CPUs this process can keep busy, from which every default number of threads follows. */
#pragma once

#include "common/base.h"

/* The CPUs that it may run on, or its cgroups' quota rounded up if that is less. From 1 to DSP_MAX_THREADS.
 */
unsigned dsp_cpus_usable(void);

/* The least quota, in CPUs, of a process's cgroups and those above them, or INFINITY if there is none.
 * `process` is its directory in /proc. */
double dsp_cpus_quota(const char *process);
